// What a coordinator needs from whatever runs it: CAF in a node, and a plain queue in the tests.
#pragma once

#include "actors/durability/checkpointer.h"

namespace embank {

// From another node of the cluster.
struct PeerEvent {
  NodeNumber node = 0;
  std::optional<std::string> message;  // Empty as the link comes up, and none as it breaks.
};

// The actor, if any, that has more in its mailbox than should wait for a disk.
enum class FullQueue : std::uint8_t { none, log, checkpoint };

class Runtime {
 public:
  virtual ~Runtime() = default;

  // What these actors answer goes to the coordinator's on_prepared(), on_logged() and on_news().
  virtual MailboxPtr<ShardTask> spawn(std::shared_ptr<Shard> shard) = 0;
  virtual MailboxPtr<DenseTask> spawn(std::shared_ptr<DenseShard> shard) = 0;
  virtual MailboxPtr<LogTask> spawn(std::shared_ptr<WalWriter> log) = 0;
  virtual MailboxPtr<CheckpointerTask> spawn(std::shared_ptr<Checkpointer> checkpointer) = 0;

  // The defaults of these three are those of a disk that always keeps up. When a full queue has
  // room again, the coordinator's tick() must be called.
  virtual FullQueue full_queue() { return FullQueue::none; }
  // Describes the stall, if the log has made no progress for a moment.
  virtual std::optional<std::string> stalled_log() { return std::nullopt; }
  // Describes the hang, if an operation on any file has taken too long to be waited for.
  virtual std::optional<std::string> hung_disk() { return std::nullopt; }

  // The last three are never called in a cluster of one. A message may be lost.
  virtual void send(NodeNumber /*to*/, std::string /*message*/) {}
  // The node has joined the others, or found them away. This may be called many times.
  virtual void ready() {}
  // This node can never serve as it was started.
  virtual void stop(const Error& /*reason*/) {}
};

}  // namespace embank
