#pragma once

#include "actors/durability/checkpointer_client.h"

namespace embank {

// A member's side of a checkpoint. When it reaches the version of the lead's marker it writes its
// own files, and it keeps them until the lead says whether the checkpoint was published.
class MemberCheckpoints {
 public:
  MemberCheckpoints(const NodeState& node, Runtime& runtime, ShardSet& shards, WalClient& wal,
                    CheckpointerClient& checkpointer)
      : node_(node), runtime_(runtime), shards_(shards), wal_(wal), checkpointer_(checkpointer) {}

  void open_epoch(const std::optional<Base>& base);

  // Ends the checkpoint in progress, if the append shows that it is over.
  void on_append(const Append& append);
  // Call it at each version that the member reaches.
  void on_marker(const Marker& marker);
  // False if the files are of a checkpoint that is over.
  bool on_written(const NodeFiles& files);
  void end(bool published, bool keeps_log);
  void watch_disk();

  bool is_running() const { return running_.has_value(); }
  // The version of the newest checkpoint that is known to be published.
  std::optional<Version> newest() const { return newest_; }
  // The newest version that a checkpoint may have. The lead may have stopped between publishing
  // one and saying so.
  Version maybe_saved() const;
  const std::string& error() const { return error_; }
  const std::shared_ptr<Progress>& progress() const { return progress_; }
  void inform(Heartbeat& heartbeat) const;

 private:
  struct Running {
    std::uint64_t id = 0;
    Version version = 0;
    std::optional<NodeFiles> files;  // Once they are written, or have failed.
  };

  void fail(const std::string& why);

  const NodeState& node_;
  Runtime& runtime_;
  ShardSet& shards_;
  WalClient& wal_;
  CheckpointerClient& checkpointer_;
  std::optional<Running> running_;
  std::optional<Version> newest_;
  std::uint64_t published_ = 0;  // The id of the lead's latest checkpoint, as it last said.
  std::string error_;            // Of that one.
  std::shared_ptr<Progress> progress_ = std::make_shared<Progress>();  // Of all files and reloads.
};

}  // namespace embank
