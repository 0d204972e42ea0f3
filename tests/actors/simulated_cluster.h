// The real coordinators, shards, logs and checkpointers of a cluster in one thread, on a clock and
// files of their own. Each mailbox keeps its order, and all else is up to a seed.
#pragma once

#include <random>

#include "tests/support/memory_files.h"
#include "tests/support/queued_node.h"

namespace embank::testing {

inline constexpr const char* kCheckpointFolder = "/checkpoints";

struct Seeds {
  std::uint64_t first = 0;
  std::uint64_t count = 0;
};
// EMBANK_FIRST_SEED is the first. EMBANK_SEEDS, divided by `divisor`, is how many.
Seeds seeds_to_run(std::uint64_t divisor = 1);

class SimulatedCluster {
 public:
  using Actor = QueuedNode::Actor;

  struct Weather {
    // The percentages of messages between processes that meet each fault.
    unsigned dropped = 0;
    unsigned repeated = 0;
    unsigned delayed = 0;
    // Actors of this kind mostly pass their turn, so that their work arrives long after it was
    // asked for.
    Actor sluggish = Actor::none;
  };

  // The settings' cluster is made here, and each node's data_dir gets the node's number added. No
  // node runs until start().
  SimulatedCluster(std::uint64_t seed, StoreSettings settings, NodeNumber nodes,
                   NodeNumber lead = 0);
  ~SimulatedCluster();

  NodeNumber size() const { return static_cast<NodeNumber>(processes_.size()); }
  const ClusterMap& map() const { return settings_.cluster; }
  const TrainingSettings& training() const { return settings_.training; }
  NodeNumber lead() const { return map().lead(); }
  std::uint64_t draw(std::uint64_t below) { return random_() % below; }
  bool chance(unsigned percent) { return draw(100) < percent; }
  std::uint64_t beats() const { return beats_; }
  const std::shared_ptr<MemoryFiles>& files() const { return files_; }

  Weather weather;
  Actor stalled = Actor::none;  // Actors of this kind handle no messages.

  // If set, these are told of each epoch that the lead opens, each decision that a node hands to
  // its log, and each message between nodes. They must not act on the cluster.
  std::function<void(const History&)> on_epoch;
  std::function<void(NodeNumber, const Decision&)> on_decision;
  std::function<void(NodeNumber from, const std::string&)> on_message;

  // Handles one message. False if none is due.
  bool step();
  // Moves the clock on by one heartbeat.
  void beat();

  bool is_running(NodeNumber node) const { return processes_[node] != nullptr; }
  MemoryStatus memory_of(NodeNumber node) const;
  struct Start {
    std::string data_dir;
    bool accept_loss = false;
  };
  void start(NodeNumber node, const Start& how);
  void start(NodeNumber node) { start(node, {usual_data_dir(node)}); }
  std::string usual_data_dir(NodeNumber node) const;
  // Called for a node that would not start, or has ended by itself. By default that fails the test.
  std::function<void(NodeNumber, const Error&)> on_refusal;
  void kill(NodeNumber node);
  void freeze(NodeNumber node, std::uint64_t beats);
  // All nodes are killed, and lose what they had not synced.
  void lose_power();

  // Sends a call through the network, and returns how many copies of it are on their way.
  // `answered` may run any number of times, or never. `complete` sets what else the call carries.
  template <class Request>
  int send(NodeNumber node, const Request& request, Stamp seen, std::uint64_t beats,
           std::function<void(const Call<Request>&)> answered,
           std::function<void(CallState&)> complete = {}) {
    return carry(node, true, [=, this] {
      const auto call = std::make_shared<Call<Request>>();
      call->request = request;
      call->seen = seen;
      if (complete) complete(*call);
      call->deadline = now() + beats * kHeartbeat;
      call->on_done = [=, this, weak = std::weak_ptr(call)] {
        carry(std::nullopt, false, [=, done = weak.lock()] { answered(*done); });
      };
      submit(node, call);
    });
  }

 private:
  class Process;

  struct Packet {
    std::uint64_t due = 0;
    std::optional<NodeNumber> to;  // Empty for a client.
    std::uint64_t process = 0;     // If not 0, only the process of that number takes it.
    std::function<void()> arrive;
  };

  Clock::time_point now() const {
    return Clock::time_point(std::chrono::hours(1)) + beats_ * kHeartbeat;
  }
  int carry(std::optional<NodeNumber> to, bool same_process, const std::function<void()>& arrive);
  void submit(NodeNumber node, const AnyCall& call);
  bool is_awake(NodeNumber node) const;
  StoreSettings settings_of(NodeNumber node) const;

  std::mt19937_64 random_;
  StoreSettings settings_;
  std::shared_ptr<MemoryFiles> files_ = std::make_shared<MemoryFiles>();
  std::vector<std::unique_ptr<Process>> processes_;
  std::uint64_t started_ = 0;
  std::vector<Packet> packets_;
  std::uint64_t beats_ = 0;
};

}  // namespace embank::testing
