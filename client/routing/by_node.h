// Splits requests among the nodes of a cluster, and joins their replies. These throw Error for
// sizes that make no sense.
#pragma once

#include "core/cluster/routing.h"
#include "core/requests/requests.h"

namespace embank {

// One node's part of a change. It names all the change's tables, and keeps the order of the ids.
struct PartOnNode {
  NodeNumber node = 0;
  Change change;
};

// What a table's part has for some of its ids, whose positions must be given and must ascend.
TablePart part_for(const TablePart& whole, const RoutedIds& some);

// A part for each node that holds some of the change's ids or dense parameters, in node order.
std::vector<PartOnNode> parts_of(const Change& change, const ClusterMap& cluster);

// A read as one request, called a leg, for each node that holds some of its ids.
class ReadByNode {
 public:
  struct Leg {
    NodeNumber node = 0;
    Read request;
    ReadReply reply;  // For the caller to fill.
  };

  // The read must outlive this.
  ReadByNode(const Read& read, const ClusterMap& cluster);

  // A read of no ids has one leg, for the lead.
  std::vector<Leg>& legs() { return legs_; }
  // Joins the legs' rows. The caller fills in the stamp and the oldest version.
  ReadReply join() const;

 private:
  ReadResult join(std::size_t part) const;

  const Read& read_;
  std::vector<std::vector<RoutedIds>> routed_;  // By part, and by node.
  std::vector<Leg> legs_;
};

}  // namespace embank
