#pragma once

#include "actors/cluster/replication_buffer.h"
#include "actors/commit/sequencer.h"
#include "actors/durability/wal_writer.h"
#include "actors/reply_sizes.h"
#include "actors/shard/dense_shard.h"
#include "actors/shard/node_devices.h"
#include "actors/shard/shard.h"
#include "storage/checkpoint/own_folder.h"

namespace embank {

// Where a store lives. Safe for many threads.
struct NodeContext {
  StoreSettings settings;
  NodeDevices devices;
  std::shared_ptr<FileSystem> files;
  std::function<void(const std::string&)> warn;
  std::function<std::uint64_t()> draw = random_bits;
  mutable ReplySizes reply_sizes;
  std::shared_ptr<MemoryBudget> memory = std::make_shared<MemoryBudget>(settings.memory);

  Path checkpoints() const { return settings.storage.checkpoint_dir; }
  LogFolder log() const { return {*files, Path(settings.storage.data_dir) / "log"}; }

  std::unique_ptr<RowStore> make_rows(const TableSpec& spec, Device device) const;
  std::shared_ptr<Shard> make_shard(const TableSpec& spec, std::unique_ptr<RowStore> rows) const;
  // For the shard that is to become this one of the table's.
  ShardTask make_succession(const TableInfo& table, std::size_t shard) const;
};

// The checkpoint that the next one can be an increment of.
struct Base {
  Path directory;
  Version version = 0;
  bool chain_is_long = false;
  std::string created;

  static Base of(const CheckpointChain& chain);
};

// A whole store, before it is handed to its actors.
struct StoreState {
  std::uint64_t store = 0;
  History history;
  Sequencer lead;
  std::map<TableId, std::vector<std::shared_ptr<Shard>>> shards;
  std::shared_ptr<DenseShard> dense;
  std::shared_ptr<WalWriter> log;  // Null without a data directory.
  std::uint64_t log_id = 0;
  std::optional<Error> log_blocked;   // As in Logged.
  std::shared_ptr<OwnFolder> folder;  // Null for a member, and without checkpoints.
  std::optional<Base> base;
  std::uint64_t log_bytes = 0;  // Since the base.
  std::uint64_t incarnation = 0;
  Extra carried;  // What an import kept. It goes into every checkpoint.

  // In a cluster.
  bool log_is_missing = false;
  std::uint64_t folder_id = 0;          // The same on nodes that share their folder of checkpoints.
  ReplicationBuffer backlog;            // The lead's.
  std::vector<LoggedChange> undecided;  // A member's parts.
};

}  // namespace embank
