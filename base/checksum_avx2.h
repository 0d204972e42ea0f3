#pragma once

#include <cstddef>

namespace embank {

// XXH3_64bits_update, for a CPU that has AVX2. xxHash picks its instructions when it is compiled,
// so this has a file with flags of its own.
void update_checksum_with_avx2(void* state, const void* bytes, std::size_t size);

}  // namespace embank
