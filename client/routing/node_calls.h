#pragma once

#include "base/assert.h"
#include "base/thread_pool.h"
#include "client/transport/transport.h"
#include "core/model/errors.h"

namespace embank {

using FanLeg = std::function<void(std::size_t, const CallContext&)>;

// Runs leg(i, its context) for each i below `count`, all at once, and returns when all have ended.
// Leg 0 runs on the calling thread. If one throws, the others are interrupted, and the most severe
// error is thrown.
void fan_out(ThreadPool& threads, std::size_t count, const CallContext& context, const FanLeg& leg);

// Calls to the nodes of one cluster. Its errors name the node that is silent. Thread-safe.
class NodeCalls {
 public:
  // How long a node is waited for if the call can do without it, and if it is probed for life.
  static constexpr auto kShortWait = std::chrono::milliseconds(500);
  static constexpr auto kProbeWait = std::chrono::milliseconds(1500);

  NodeCalls(const ClusterMap& map, std::vector<std::shared_ptr<Transport>> transports)
      : map(map), transports(std::move(transports)) {
    EMBANK_ASSERT(this->transports.size() == map.nodes().size());
  }

  template <class Request>
  typename Request::Reply ask_once(NodeNumber node, const Request& request, CallContext context) {
    context.node_rank = map.rank_of(node);
    try {
      return transports[node]->call(request, context);
    } catch (const NoAnswer& silence) {
      throw NoAnswer(
          silence.kind(),
          concat("node ", quote(map.nodes()[node].name), " is out of reach: ", silence.what()),
          silence.maybe_delivered());
    }
  }

  // Tries until the deadline. It is for requests that decide nothing, so none counts as delivered.
  template <class Request>
  typename Request::Reply ask(NodeNumber node, const Request& request, const CallContext& context) {
    bool ignored = false;
    try {
      return until_answered(context.deadline, ignored,
                            [&] { return ask_once(node, request, context); });
    } catch (const NoAnswer& silence) {
      throw silence.undelivered();
    }
  }

  // The lead's stamp, or nothing if it does not answer soon. Only the lead knows of a rollback, so
  // this is also how a call that a member finds outdated comes to throw rolled_back.
  std::optional<Stamp> probe_lead(const CallContext& context) {
    try {
      return ask_once(map.lead(), Describe(), context.briefly(kShortWait)).stamp;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::unavailable && error.kind() != ErrorKind::timeout) throw;
      return std::nullopt;
    }
  }

  void fan_out(std::size_t count, const CallContext& context, const FanLeg& leg) {
    embank::fan_out(threads, count, context, leg);
  }

  // The same, for legs that each begin by asking one node. This thread sends all those requests and
  // waits for them. Only the legs that are overdue, or have to try again, get threads.
  struct FirstRequest {
    NodeNumber node = 0;
    AnyRequest request;
  };
  void fan_out(const std::vector<FirstRequest>& requests, const CallContext& context,
               const FanLeg& leg);

  const ClusterMap& map;
  const std::vector<std::shared_ptr<Transport>> transports;  // One for each node of the map.
  ThreadPool threads;
};

}  // namespace embank
