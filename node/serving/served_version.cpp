#include "node/serving/served_version.h"

#include "core/model/errors.h"

namespace embank {

const ServedTable* ServedVersion::find(const std::string& table) const {
  const auto found = table_numbers.find(table);
  return found != table_numbers.end() ? &tables[found->second] : nullptr;
}

const ServedTable& ServedVersion::table(const std::string& table, TableId id) const {
  const ServedTable* const found = find(table);
  if (found == nullptr) {
    throw Error(ErrorKind::not_found, concat("table ", quote(table), " is not in checkpoint ",
                                             printable(name), ", which this follower serves"));
  }
  if (id != 0 && id != found->info.id) {
    throw Error(ErrorKind::not_found,
                concat("table ", quote(table), " was dropped; another now has its name"));
  }
  return *found;
}

std::vector<std::shared_ptr<Overlay>> ServedVersion::overlays() const {
  std::vector<std::shared_ptr<Overlay>> all;
  for (const ServedTable& table : tables) {
    for (const ServedShard& shard : table.shards) {
      if (shard.overlay) all.push_back(shard.overlay);
    }
  }
  return all;
}

std::shared_ptr<ServedVersion> ServedVersion::folded(FairMutex& reads, Progress& progress) const {
  auto plain = std::make_shared<ServedVersion>(*this);
  plain->memory = 0;
  for (const Tensor& tensor : dense_values) plain->memory += tensor.values.size_bytes();
  for (ServedTable& table : plain->tables) {
    for (ServedShard& shard : table.shards) {
      if (shard.overlay) shard.overlay->fold_into(*shard.rows, reads, progress);
      shard.overlay = nullptr;
      const std::lock_guard lock(reads);
      shard.rows->usage(shard.usage);
      finish_work(*shard.rows);
      plain->memory += shard.rows->footprint({}).held;
    }
  }
  return plain;
}

}  // namespace embank
