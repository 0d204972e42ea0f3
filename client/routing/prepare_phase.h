#pragma once

#include <set>

#include "client/routing/fan_out.h"
#include "client/transport/transport.h"

namespace embank {

// Gets each part of one change prepared on its node, however long the slowest takes.
//
// A node holds a part on a short lease, and has limited room for parts. While some are still on
// their way, this renews the leases of the others. If other changes wait for a part's room, the
// part is given back and prepared again later, in two cases: a node that is waited for is silent,
// or it comes earlier in the cluster's order. So room is taken in the order of the nodes, and two
// changes cannot deadlock, each holding the room that the other needs.
class PreparePhase {
 public:
  enum class Lease : std::uint8_t { renewed, wanted_by_others, lost };

  // The calls to the nodes. Parts are numbered in the order of their nodes. Safe for many threads.
  class Nodes {
   public:
    virtual ~Nodes() = default;
    virtual PartTicket prepare(std::size_t part, const Deadline& deadline) = 0;
    virtual Lease renew(const PartTicket& ticket, const Deadline& deadline) = 0;
    virtual bool is_silent(std::size_t part, const Deadline& deadline) = 0;
    // It does not wait.
    virtual void give_back(std::vector<PartTicket> tickets) = 0;
  };

  PreparePhase(Nodes& nodes, std::size_t parts) : nodes_(nodes), tickets_(parts) {}

  // Gives a ticket for each part. If it throws, it has given back those that it had.
  // Where the nodes are crowded, the first part goes ahead alone. Changes then queue at its node,
  // instead of sending the other nodes parts that they would only give back.
  std::vector<PartTicket> run(bool is_crowded, ThreadPool& waiters, const Deadline& deadline);

 private:
  std::vector<std::size_t> missing_parts();
  void prepare(const std::vector<std::size_t>& parts, ThreadPool& waiters,
               const Deadline& deadline);
  void keep_leases(const Deadline& deadline);
  void renew_all(const Deadline& deadline);

  Nodes& nodes_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<PartTicket> tickets_;  // The number is 0 for a part that is not prepared.
  std::set<std::size_t> on_their_way_;
};

}  // namespace embank
