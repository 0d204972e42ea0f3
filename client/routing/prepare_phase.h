#pragma once

#include <atomic>
#include <set>

#include "client/routing/by_node.h"
#include "client/routing/node_calls.h"

namespace embank {

// The first phase of a change: gets each part prepared on its node, however long the slowest takes.
//
// A node holds a part on a short lease, and has limited room for parts. While some are still in
// flight, this renews the leases of the others. If other changes wait for a part's room, the part
// is released and prepared again later, in two cases: a node that is waited for is silent, or it
// comes earlier in the cluster's order. So room is taken in the order of the nodes, and two changes
// cannot deadlock, each holding the room that the other needs.
class PreparePhase {
 public:
  // The arguments must outlive this. `parts` are in the order of their nodes. All changes share
  // `crowded_until`, which is put off whenever a node says that parts wait for room.
  PreparePhase(NodeCalls& nodes, std::atomic<Clock::time_point>& crowded_until,
               const std::vector<PartOnNode>& parts, const Change& commit_request,
               const CallContext& context)
      : nodes_(nodes),
        crowded_until_(crowded_until),
        parts_(parts),
        commit_request_(commit_request),
        context_(context) {}

  // Returns a ticket for each part. If it throws, it has released those that it had.
  std::vector<PartTicket> run();

 private:
  enum class Lease : std::uint8_t { renewed, wanted_by_others, lost };

  std::vector<std::size_t> missing_parts() const;
  void prepare_all(const std::vector<std::size_t>& parts);
  PartTicket prepare_one(const PartOnNode& part, const CallContext& context);
  void keep_leases();
  void renew_all(const Deadline& deadline);
  Lease renew(const PartTicket& ticket, const Deadline& deadline);
  void release(std::vector<PartTicket> tickets);

  NodeCalls& nodes_;
  std::atomic<Clock::time_point>& crowded_until_;
  const std::vector<PartOnNode>& parts_;
  const Change& commit_request_;
  const CallContext& context_;
  Scheduler& scheduler_ = context_.deadline.scheduler();
  std::mutex mutex_;
  std::condition_variable changed_;
  // The number is 0 for a part that is not prepared.
  std::vector<PartTicket> tickets_ = std::vector<PartTicket>(parts_.size());
  std::set<std::size_t> in_flight_;
  bool keeps_leases_ = false;  // Whether a thread is in keep_leases().
};

}  // namespace embank
