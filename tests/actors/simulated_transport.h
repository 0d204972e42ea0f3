#pragma once

#include "client/routing/router.h"
#include "tests/actors/simulated_cluster.h"
#include "tests/actors/simulated_threads.h"

namespace embank::testing {

// What the transports of one client process share.
struct ClientHost {
  SimulatedCluster& cluster;
  SimulatedThreads& threads;
  bool is_dead = false;            // Nothing is sent any more.
  std::uint64_t latest_epoch = 0;  // Of the reply that a transport returned last.
  // The client's address. It stands for all its connections.
  std::shared_ptr<const ClientLink> connection = std::make_shared<ClientLink>("somewhere");

  void die() {
    is_dead = true;
    connection = nullptr;
  }
};

// The client library deals with these errors itself, and must never hand them on.
inline bool is_for_the_library_alone(ErrorKind kind) {
  return kind == ErrorKind::unknown_client || kind == ErrorKind::outcome_unknown ||
         kind == ErrorKind::outdated || kind == ErrorKind::busy || kind == ErrorKind::postponed;
}

// Takes the place of the RPC transport to one node. Its calls are for the host's threads.
class SimulatedTransport final : public UniformTransport<SimulatedTransport> {
 public:
  SimulatedTransport(ClientHost& host, NodeNumber node) : host_(host), node_(node) {}

  bool is_in_process() const override { return false; }

  template <class Request>
  typename Request::Reply attempt(const Request& request, const CallContext& context) {
    SimulatedCluster& cluster = host_.cluster;
    if (host_.is_dead || !cluster.is_running(node_)) {
      throw NoAnswer(ErrorKind::unavailable, "the connection was refused", false);
    }
    struct Answer {
      std::optional<Error> error;
      typename Request::Reply reply;
    };
    const auto answer = std::make_shared<std::optional<Answer>>();
    const int copies = cluster.send<Request>(
        node_, request, context.seen, context.deadline.time_for_node() / kHeartbeat,
        [answer](const Call<Request>& call) {
          if (!*answer) *answer = {call.error(), call.reply};
        },
        [context, connection = std::weak_ptr(host_.connection)](CallState& call) {
          call.node_rank = context.node_rank;
          call.connection = connection;
          call.author = context.author;
        });
    wait(context.deadline, [&] { return answer->has_value(); });
    if (const std::optional<Error>& error = (*answer)->error) {
      // TCP repeats nothing, so the other copy stands for an attempt whose answer never came.
      if (copies > 1) throw broken_connection();
      if (error->kind() != ErrorKind::busy) throw Error(*error);
      throw NoAnswer(ErrorKind::unavailable, error->what(), false);
    }
    host_.latest_epoch = (*answer)->reply.stamp.epoch;
    return std::move((*answer)->reply);
  }

 private:
  // A connection that stays silent for a few beats breaks, whatever has become of the request.
  void wait(const Deadline& deadline, const std::function<bool()>& is_answered) {
    const auto beats = static_cast<int>(1 + host_.cluster.draw(6));
    const Deadline patience = deadline.within(beats * kHeartbeat);
    while (!host_.threads.wait_for(patience.slice(), is_answered)) {
      if (deadline.passed()) throw NoAnswer(ErrorKind::timeout, "the node did not answer", true);
      if (patience.passed()) throw broken_connection();
      deadline.check_interrupt();
    }
  }

  static NoAnswer broken_connection() {
    return {ErrorKind::unavailable, "the connection broke", true};
  }

  ClientHost& host_;
  NodeNumber node_;
};

// It first asks any one of the nodes.
inline std::shared_ptr<Transport> make_simulated_router(ClientHost& host) {
  const auto connect = [&host](const NodeAddress& node) {
    return std::make_shared<SimulatedTransport>(host, std::stoul(node.name));
  };
  return make_router(
      std::make_shared<SimulatedTransport>(host, host.cluster.draw(host.cluster.size())), connect);
}

}  // namespace embank::testing
