// Which node of a cluster owns what.
#pragma once

#include <string>
#include <string_view>

#include "base/checksum.h"
#include "core/kernels/hash.h"

namespace embank {

using NodeNumber = std::uint32_t;

inline constexpr NodeNumber kMaxNodes = 256;

// The one place that says who leads: the first node of the configuration.
inline constexpr NodeNumber kLeadNode = 0;

// A node's place among all. Each owns one range of every table's partitions, and splits that among
// its own shards.
struct NodeRank {
  NodeNumber node = 0;
  NodeNumber nodes = 1;

  bool is_alone() const { return nodes == 1; }
  bool leads() const { return node == kLeadNode; }
  bool operator==(const NodeRank&) const = default;
};

// A dense parameter lives whole on one node.
inline NodeNumber node_of_dense(std::string_view name, NodeNumber nodes) {
  return static_cast<NodeNumber>(checksum(bytes_of(name)) % nodes);
}

}  // namespace embank
