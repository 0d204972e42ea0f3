#include "storage/checkpoint/manifest_cache.h"

namespace embank {

const Manifest& ManifestCache::summary(const Path& file, const std::string& text) {
  const std::uint64_t key = checksum(bytes_of(text));
  auto entry = by_checksum_.find(key);
  if (entry == by_checksum_.end()) {
    Manifest manifest = parse_manifest(file, text);
    for (StoredTable& table : manifest.tables) table.recent_steps = {};
    if (manifest.dense) manifest.dense->recent_steps = {};
    manifest.clients = std::vector<StoredClient>();
    entry = by_checksum_.emplace(key, Entry{std::move(manifest)}).first;
  }
  entry->second.is_used = true;
  return entry->second.summary;
}

void ManifestCache::forget_unused() {
  std::erase_if(by_checksum_, [](const auto& each) { return !each.second.is_used; });
  for (auto& each : by_checksum_) each.second.is_used = false;
}

}  // namespace embank
