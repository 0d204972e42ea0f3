#pragma once

#include "actors/node_state.h"
#include "actors/runtime.h"

namespace embank {

// Why a call must wait before it begins.
enum class Pause : std::uint8_t {
  none,
  restore,      // The store is being replaced by a checkpoint.
  forming,      // The lead waits for its members.
  joining,      // A member waits to be let in.
  replication,  // A member is too many decisions behind.
  rewrite,      // The shards are preparing an alter, and no other change may come between.
  checkpoint,   // An alter waits for the running checkpoint.
  absentees,    // An alter waits for a member.
  disk,         // Too much is queued for a disk.
  log,          // The log is full until a checkpoint has cut it.
  parts,        // Prepared parts take all the memory that they may.
  version,      // The node has not reached the version that the call needs.
};

// What a node does because it leads its cluster, or because it does not: LeaderRole and MemberRole.
// The coordinator calls these, and none of them calls the coordinator.
class Role {
 public:
  virtual ~Role() = default;

  // The node has been started or reloaded, and goes on from that state.
  virtual void open_epoch(StoreState& state) = 0;

  // Why a call must wait. `commit` is its change if it would take a version, and else null.
  virtual Pause pause(const Change* commit) const = 0;
  // The cause of a pause that this role gave, for a call that ran out of time.
  virtual std::string explain(Pause pause) const = 0;
  // The error for a client that has seen a history other than this node's.
  virtual std::optional<Error> check_history(Stamp seen) const = 0;
  // Whether a restore has been recorded or ordered, so that the log must be left alone.
  virtual bool is_replacing_store() const = 0;
  // Empty unless the latest checkpoint failed.
  virtual std::string checkpoint_error() const = 0;
  // Adds what the role knows of checkpoints and of the other nodes.
  virtual void describe(Description& description) const = 0;

  virtual void submit(const CallPtr<JobRequest>& call) = 0;
  virtual void on_peer(const PeerEvent& event) = 0;
  virtual void on_news(const JobNews& news) = 0;
  virtual void on_logged(bool log_was_lost) = 0;
  virtual void tick(Clock::time_point now) = 0;
  virtual Clock::time_point next_deadline() const { return Clock::time_point::max(); }
  // Once for each kHeartbeat, unless the node is alone.
  virtual void beat() = 0;

  // After every event, the role settles what that event has changed. Then the calls whose wait is
  // over begin, and then the role may start new work.
  virtual void settle() = 0;
  virtual void start_work() {}

 protected:
  // Gives nothing for a message that cannot be read, such as one of a later release, and warns.
  template <class Decode>
  auto read_message(const NodeState& node, const PeerEvent& event, Decode decode) {
    std::optional<decltype(decode(*event.message))> message;
    const std::optional<Error> error = failure_of([&] { message = decode(*event.message); });
    if (error && std::exchange(last_unreadable_, error->what()) != error->what()) {
      node.context.warn(concat(node.settings.cluster.describe(event.node),
                               " sends messages that are ignored: ", error->what()));
    }
    return message;
  }

 private:
  std::string last_unreadable_;
};

}  // namespace embank
