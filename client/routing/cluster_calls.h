#pragma once

#include <atomic>

#include "client/routing/node_calls.h"

namespace embank {

// Turns each request into calls to the nodes of one cluster, makes them all at once, and joins the
// replies. For a change, this is the client's side of the two-phase commit. A node that is out of
// reach is tried until the deadline. Thread-safe.
//
// The calls throw as a Transport does, and also `outdated`: nothing has changed, and the caller is
// to try again.
class ClusterCalls {
 public:
  // There is one transport for each node of the settings' cluster.
  ClusterCalls(StoreSettings settings, std::vector<std::shared_ptr<Transport>> transports)
      : settings_(std::move(settings)), nodes_(settings_.cluster, std::move(transports)) {}

  const ClusterMap& map() const { return settings_.cluster; }
  NodeCalls& nodes() { return nodes_; }

  Description call(const Describe& request, const CallContext& context);
  ReadReply call(const Read& request, const CallContext& context);
  ScanReply call(const Scan& request, const CallContext& context);
  DenseReply call(const ReadDense& request, const CallContext& context);
  ChangeReply call(const Change& request, const CallContext& context);

  // All other requests are for the lead alone.
  template <class Request>
  typename Request::Reply call(const Request& request, const CallContext& context) {
    return nodes_.ask_once(lead(), request, context);
  }

 private:
  NodeNumber size() const { return map().size(); }
  NodeNumber lead() const { return map().lead(); }

  template <class Work>
  auto with_fresh_catalog(const CallContext& context, Work work);
  template <class Request>
  typename Request::Reply ask_anywhere(const Request& request, const CallContext& context);

  Description status(const Describe& request, const CallContext& context);
  template <class Parts>
  std::vector<TableInfo> look_up(Parts& parts, CallContext& context);
  std::vector<TableInfo> look_up_draft_or_table(std::vector<TablePart>& parts,
                                                CallContext& context);
  template <class Parts>
  bool was_altered_since(const Parts& given, const Parts& sent, CallContext& context);
  ReadReply read(const Read& request, const CallContext& context);
  Change make_commit_request(const Change& request, const CallContext& context);
  std::vector<PartTicket> prepare_parts(const Change& change, const Change& commit_request,
                                        const CallContext& context);
  ChangeReply commit(const Change& commit_request, const CallContext& context);

  const StoreSettings settings_;
  NodeCalls nodes_;
  std::atomic<Clock::time_point> crowded_until_{};  // See PreparePhase.
};

}  // namespace embank
