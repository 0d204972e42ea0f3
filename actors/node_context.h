#pragma once

#include "actors/reply_sizes.h"
#include "actors/shard/node_devices.h"
#include "actors/shard/shard.h"
#include "storage/wal/log_segment.h"

namespace embank {

// What a store is given by the node that it runs on: settings, devices, files and memory. Safe for
// many threads.
struct NodeContext {
  StoreSettings settings;
  NodeDevices devices;
  std::shared_ptr<FileSystem> files;
  std::function<void(const std::string&)> warn;
  std::function<std::uint64_t()> draw = random_bits;  // Tests make ids repeatable with this.
  mutable ReplySizes reply_sizes;
  std::shared_ptr<MemoryBudget> memory = std::make_shared<MemoryBudget>(settings.memory);

  Path checkpoints() const { return settings.storage.checkpoint_dir; }
  LogFolder log() const { return {*files, Path(settings.storage.data_dir) / "log"}; }

  // The devices for a table that exists already, and so cannot be refused. If the node lacks the
  // one that it asks for, it gets the node's own, with a warning.
  Placement place(const TableSpec& spec) const;

  std::unique_ptr<RowStore> make_rows(const TableSpec& spec, Device device) const;
  std::shared_ptr<Shard> make_shard(const TableSpec& spec, std::unique_ptr<RowStore> rows) const;
};

}  // namespace embank
