#pragma once

#include <atomic>

#include "base/text.h"
#include "client/routing/by_node.h"
#include "client/routing/fan_out.h"
#include "client/transport/transport.h"

namespace embank {

// Each request as calls to the nodes of one cluster, made all at once. A node that is out of reach
// is tried until the deadline. Safe for many threads.
//
// These throw as a Transport does, and also `outdated`: nothing has changed, and the caller is to
// try again.
class ClusterCalls {
 public:
  // One transport for each of the settings' nodes.
  ClusterCalls(StoreSettings settings, std::vector<std::shared_ptr<Transport>> nodes)
      : settings_(std::move(settings)), nodes_(std::move(nodes)) {}

  const StoreSettings& settings() const { return settings_; }

  Description call(const Describe& request, const CallContext& context);
  ReadReply call(const Read& request, const CallContext& context);
  ScanReply call(const Scan& request, const CallContext& context);
  DenseReply call(const ReadDense& request, const CallContext& context);
  ChangeReply call(const Change& request, const CallContext& context);

  // All others are for the lead alone.
  template <class Request>
  typename Request::Reply call(const Request& request, const CallContext& context) {
    return ask_once(lead(), request, context);
  }

  // The lead's stamp. Nothing if it does not answer soon.
  std::optional<Stamp> glance_at_lead(const CallContext& context);

 private:
  class PartCalls;

  const ClusterMap& map() const { return settings_.cluster; }
  NodeNumber size() const { return map().size(); }
  NodeNumber lead() const { return map().lead(); }

  template <class Request>
  typename Request::Reply ask_once(NodeNumber node, const Request& request, CallContext context) {
    context.node_rank = map().rank_of(node);
    try {
      return nodes_[node]->call(request, context);
    } catch (const NoAnswer& silence) {
      throw NoAnswer(silence.kind(),
                     concat("node ", quote(settings_.cluster.nodes()[node].name),
                            " is out of reach: ", silence.what()),
                     silence.maybe_delivered());
    }
  }

  // For what is safe to repeat. It never counts as delivered.
  template <class Request>
  typename Request::Reply ask(NodeNumber node, const Request& request, const CallContext& context);
  template <class Work>
  auto with_fresh_catalog(const CallContext& context, Work work);
  template <class Request>
  typename Request::Reply ask_anywhere(const Request& request, const CallContext& context);

  Description status(const Describe& request, const CallContext& context);
  std::vector<TableInfo> look_up(std::vector<std::string> names, CallContext& context);
  ReadReply read(const Read& request, const CallContext& context);
  Change prepare(const Change& request, const CallContext& context);
  void prepare(const Change& change, Change& commit_request, const CallContext& context);
  ChangeReply commit(const Change& commit_request, const CallContext& context);

  const StoreSettings settings_;
  const std::vector<std::shared_ptr<Transport>> nodes_;
  ThreadPool threads_;
  // For a while after a node has said that parts wait for room.
  std::atomic<Clock::time_point> crowded_until_{};
};

}  // namespace embank
