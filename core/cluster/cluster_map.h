#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/cluster/routing.h"

namespace embank {

// A node's position in the map, from 0.
using NodeNumber = std::uint32_t;

inline constexpr NodeNumber kMaxNodes = 256;

// A node's number and its cluster's size. A call says which node it is meant for, and a log which
// node wrote it, so that neither is accepted under another map.
struct NodeRank {
  NodeNumber node = 0;
  NodeNumber nodes = 1;

  bool is_alone() const { return nodes == 1; }
  bool operator==(const NodeRank&) const = default;
};

struct NodeAddress {
  std::string name;
  std::string address;  // Where clients reach it.

  bool operator==(const NodeAddress&) const = default;
};

// From `first` up to, and not including, `end`.
struct PartitionRange {
  std::uint32_t first = 0;
  std::uint32_t end = 0;

  bool overlaps(PartitionRange other) const { return first < other.end && other.first < end; }
};

// The one thing that knows which node leads, and which node holds a row or a dense parameter. A
// node has it from its configuration, and a client from any node.
//
// Every table's partitions are cut into equal ranges, one for each node in order, and a node cuts
// its range among its shards. Released clients work this out for themselves, so it cannot change.
class ClusterMap {
 public:
  // A cluster of one node, which needs no address.
  ClusterMap() = default;
  // Throws invalid_argument if the lead is not among the nodes.
  explicit ClusterMap(std::vector<NodeAddress> nodes, NodeNumber lead = 0);

  NodeNumber size() const { return is_single() ? 1 : static_cast<NodeNumber>(nodes_.size()); }
  bool is_single() const { return nodes_.empty(); }
  NodeNumber lead() const { return lead_; }
  // Empty for a cluster of one.
  const std::vector<NodeAddress>& nodes() const { return nodes_; }
  NodeRank rank_of(NodeNumber node) const { return {node, size()}; }

  // Such as "node 'b' (10.0.0.2:7400)", or "the store" in a cluster of one.
  std::string describe(NodeNumber node) const;

  // A dense parameter lives whole on one node.
  NodeNumber holder_of_dense(std::string_view name) const;

  PartitionRange partitions_of(NodeNumber node, const TableSpec& spec) const;
  PartitionRange partitions_of(NodeNumber node, const TableSpec& spec, std::uint32_t shard) const;

  // The ids of each node, for a table with 2^bits partitions.
  std::vector<RoutedIds> route_to_nodes(const Array<const Id>& ids, std::uint32_t bits) const;

  // The ids of each shard on that node. Ids of other nodes are an invalid_argument, or left out.
  enum class ForeignIds : std::uint8_t { refuse, skip };
  std::vector<RoutedIds> route_to_shards(NodeNumber node, const Array<const Id>& ids,
                                         const TableSpec& spec,
                                         ForeignIds foreign = ForeignIds::refuse) const;

  bool operator==(const ClusterMap&) const = default;

 private:
  std::vector<NodeAddress> nodes_;
  NodeNumber lead_ = 0;
};

}  // namespace embank
