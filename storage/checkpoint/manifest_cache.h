#pragma once

#include <map>

#include "storage/checkpoint/manifest.h"

namespace embank {

// Spares a store that looks at its folder with every checkpoint from parsing each manifest again.
// The file is still read, so that damage is noticed. For one thread.
class ManifestCache {
 public:
  // As parse_manifest, but without the recent steps and the clients, which are most of it. So it
  // serves to find, check and prune checkpoints, and not to load one.
  const Manifest& summary(const Path& file, const std::string& text);

  // Drops those that were not asked for since the last call.
  void forget_unused();

 private:
  struct Entry {
    Manifest summary;
    bool is_used = true;
  };

  std::map<std::uint64_t, Entry> by_checksum_;
};

}  // namespace embank
