#pragma once

#include "actors/durability/wal_client.h"

namespace embank {

// The coordinator's end of the Checkpointer. It does the two things that the lead and a member do
// alike: beginning this node's files of a checkpoint, and having the store loaded anew.
class CheckpointerClient {
 public:
  CheckpointerClient(const NodeState& node, const Sequencer& sequencer, ShardSet& shards,
                     WalClient& wal)
      : node_(node), sequencer_(sequencer), shards_(shards), wal_(wal) {}

  void open(MailboxPtr<CheckpointerTask> checkpointer) { checkpointer_ = std::move(checkpointer); }
  void send(CheckpointerTask task) { checkpointer_->send(std::move(task)); }

  // A checkpoint of the present version, for the caller to complete and then to begin().
  BeginTask describe_checkpoint(std::uint64_t id, bool full,
                                std::shared_ptr<Progress> progress) const;
  // Queues the marker to every shard and to the log between the same two commits, which is what
  // makes the checkpoint exact.
  void begin(BeginTask task);

  // Closes the log, frees the shards, and loads what the folder of checkpoints now says. The news
  // `reloaded` follows.
  void reload(std::shared_ptr<Progress> progress);
  void on_log_closed();

 private:
  const NodeState& node_;
  const Sequencer& sequencer_;
  ShardSet& shards_;
  WalClient& wal_;
  MailboxPtr<CheckpointerTask> checkpointer_;
  std::shared_ptr<Progress> reload_progress_;
};

}  // namespace embank
