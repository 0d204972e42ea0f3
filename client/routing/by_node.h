// Splits requests among the nodes of a cluster, and joins their replies. These throw Error for
// sizes that make no sense.
#pragma once

#include "core/model/requests.h"
#include "core/model/routing.h"

namespace embank {

// Each names all the tables of the change, and keeps the order of its ids.
struct PartOnNode {
  NodeNumber node = 0;
  Change change;
};

// One for each node that owns some of its ids or dense parameters.
std::vector<PartOnNode> parts_of(const Change& change, const ClusterMap& cluster);

class ReadByNode {
 public:
  struct Leg {
    NodeNumber node = 0;
    Read request;
    ReadReply reply;  // For the caller to fill.
  };

  // The read must outlive this.
  ReadByNode(const Read& read, const ClusterMap& cluster);

  // At least one.
  std::vector<Leg>& legs() { return legs_; }
  // Without its stamp and versions.
  ReadReply join() const;

 private:
  ReadResult join(std::size_t part) const;

  const Read& read_;
  std::vector<std::vector<RoutedIds>> routed_;  // By part, and by node.
  std::vector<Leg> legs_;
};

}  // namespace embank
