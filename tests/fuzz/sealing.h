// Checksums for files that were changed, as docs/checkpoint-format.md defines them.
#pragma once

#include "tests/fuzz/archive.h"

namespace embank::fuzz {

// Of a manifest or history.json.
void reseal_json(std::string& text);

// Its manifest gets its size and checksum too. It loses its epoch and version, so that it still
// belongs to a manifest in which these change.
void reseal_tensor_file(Archive& archive, const std::string& path);

}  // namespace embank::fuzz
