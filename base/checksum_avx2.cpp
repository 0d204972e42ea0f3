// Include nothing with inline functions of C++ here: the linker might keep their AVX2 form for all.
#include "base/checksum_avx2.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace embank {

void update_checksum_with_avx2(void* state, const void* bytes, std::size_t size) {
  XXH3_64bits_update(static_cast<XXH3_state_t*>(state), bytes, size);
}

}  // namespace embank
