#pragma once

#include <map>

#include "storage/checkpoint/manifest.h"

namespace embank {

// A store rereads its folder for each checkpoint that it writes, and this spares it from parsing
// each manifest again. The file is still read, so that damage is noticed. For one thread.
class ManifestCache {
 public:
  // Like parse_manifest, but without the recent steps and the clients, which are most of a
  // manifest. The result serves to find, check and prune a checkpoint, but not to load one.
  const Manifest& summary(const Path& file, const std::string& text);

  // Drops the manifests that were not asked for since the last call.
  void forget_unused();

 private:
  struct Entry {
    Manifest summary;
    bool is_used = true;
  };

  std::map<std::uint64_t, Entry> by_checksum_;
};

}  // namespace embank
