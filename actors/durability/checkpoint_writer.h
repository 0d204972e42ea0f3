#pragma once

#include "actors/cluster/peer_messages.h"
#include "actors/shard/tasks.h"

namespace embank {

// Starts a checkpoint. Every source (a shard, the dense parameters or the log) was already sent
// the marker that fixes its state at the checkpoint's version.
struct BeginTask {
  struct Source {
    enum class Kind : std::uint8_t { shard, dense, log };

    Kind kind = Kind::shard;
    std::size_t table = 0;  // For Manifest::table_at().
    std::uint32_t shard = 0;
    Version applied = 0;  // The version of the last change that the source was sent.
    // These keep a shard alive, even if its table is dropped. The log has neither.
    std::function<void(DrainTask)> drain;
    std::function<void(SettleTask)> settle;
  };

  std::shared_ptr<Snapshot> snapshot;
  Manifest manifest;  // The writer adds the serial, the parent and the files.
  Extra extra;
  std::vector<Source> sources;
  std::shared_ptr<Progress> progress;
  std::optional<Version> parent_version;  // Set on a member, which does not open the parent.
  bool was_asked_to_be_full = false;      // A user may then replace a folder that has gone away.
  bool is_last = false;                   // The store is stopping, so no change will follow.
  std::optional<std::string> tag;
};

// Writes one checkpoint, or a member's files for one. It asks a few sources at a time for their
// rows, which bounds its memory. Any method may throw, and the checkpoint has then failed.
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

  // Once complete, the lead syncs the files, writes the manifest, and gives the directory its name.
  StoredCheckpoint publish(const Extra& carried);
  // Once complete, a member syncs its files, and lists them for the lead.
  NodeFiles finish_share();

  // Tells the sources that the checkpoint is over. If it failed, their rows stay dirty.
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
