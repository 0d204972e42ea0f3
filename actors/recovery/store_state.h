#pragma once

#include "actors/cluster/replication_buffer.h"
#include "actors/durability/wal_writer.h"
#include "actors/shard/shard_set.h"
#include "storage/checkpoint/own_folder.h"

namespace embank {

// The checkpoint that the next one can be an increment of.
struct Base {
  Path directory;
  Version version = 0;
  bool chain_is_long = false;
  std::string created;

  static Base of(const CheckpointChain& chain) {
    const StoredCheckpoint& newest = chain.newest();
    return {newest.directory, newest.manifest.version, chain.is_long(), newest.manifest.created};
  }
};

// A whole store as it was loaded, before it is handed to a coordinator.
struct StoreState {
  std::uint64_t store = 0;  // Its identity. 0 on a member that has never been let in.
  History history;
  Sequencer sequencer;
  ShardSet shards;
  std::uint64_t incarnation = 0;
  std::optional<Base> base;
  Extra carried;                      // What an import kept. It goes into every checkpoint.
  std::shared_ptr<OwnFolder> folder;  // Null for a member, and without checkpoints.
  std::uint64_t folder_id = 0;        // The same on nodes that share their folder of checkpoints.

  std::shared_ptr<WalWriter> log;  // Null without a data directory.
  std::uint64_t log_id = 0;
  std::uint64_t log_bytes = 0;  // Since the base.
  bool log_is_missing = false;
  ReplicationBuffer decisions;          // Those in the lead's log, for members that are behind.
  std::vector<LoggedChange> undecided;  // A member's parts that its log has no decision on.
};

}  // namespace embank
