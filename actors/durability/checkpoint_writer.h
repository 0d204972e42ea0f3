#pragma once

#include "actors/cluster/peer_messages.h"
#include "actors/shard/tasks.h"

namespace embank {

// The marker has been sent to every source.
struct BeginTask {
  struct Source {
    enum class Kind : std::uint8_t { shard, dense, log };

    Kind kind = Kind::shard;
    std::size_t table = 0;  // Among the manifest's.
    std::uint32_t shard = 0;
    Version applied = 0;  // The last change that the coordinator sent it.
    // These keep a shard alive, even if its table is dropped. The log has neither.
    std::function<void(DrainTask)> drain;
    std::function<void(SettleTask)> settle;
  };

  std::shared_ptr<Snapshot> snapshot;
  Manifest manifest;  // Without its serial, parent and files.
  Extra extra;
  std::vector<Source> sources;
  std::shared_ptr<Progress> progress;
  std::optional<Version> parent_version;  // For a member, which does not look at the parent.
  bool was_asked_to_be_full = false;      // Which is how a user gives the store a new folder.
  bool is_last = false;                   // No change will come after it.
};

// Writes one checkpoint, or a member's share of one. It drains a few sources at a time, so that few
// rows are in memory. Any method may throw, and the checkpoint has then failed.
class CheckpointWriter {
 public:
  CheckpointWriter(FileSystem& files, const StoreSettings& settings, BeginTask task,
                   std::uint64_t serial, const StoredCheckpoint* parent);

  const BeginTask& task() const { return task_; }
  void add(const SnapshotPiece& piece);
  void add(const NodeFiles& share);
  bool is_complete() const {
    return finished_ == task_.sources.size() &&
           (!settings_.leads() || shares_.size() + 1 == settings_.cluster.size());
  }

  // Syncs the files, writes the manifest, and gives the directory its name.
  StoredCheckpoint publish(const Extra& carried);
  // What a member does instead.
  NodeFiles finish_share();

  static void settle(const BeginTask& task, bool published);

 private:
  void drain_next_source();
  void sync_own_files();
  void take_in(const NodeFiles& share);
  void add_rows(const SnapshotPiece& piece);

  FileSystem& files_;
  const StoreSettings& settings_;
  Path folder_;
  BeginTask task_;
  Path directory_;
  Path partial_;
  bool dense_changed_ = true;
  std::map<std::size_t, RowFileWriter> shards_;
  std::map<NodeNumber, NodeFiles> shares_;
  std::size_t next_source_ = 0;
  std::size_t finished_ = 0;
};

}  // namespace embank
