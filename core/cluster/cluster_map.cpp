#include "core/cluster/cluster_map.h"

#include "base/checksum.h"
#include "core/model/errors.h"

namespace embank {
namespace {

// Where range number `index` of `count` equal ranges begins. A table with few partition bits can
// be cut only between its runs of partitions.
std::uint32_t first_partition(const TableSpec& spec, std::uint32_t index, std::uint32_t count) {
  const std::uint32_t bits = partition_bits(spec);
  return ((index << bits) + count - 1) / count << (kPartitionBits - bits);
}

}  // namespace

ClusterMap::ClusterMap(std::vector<NodeAddress> nodes, NodeNumber lead)
    : nodes_(std::move(nodes)), lead_(lead) {
  if (lead_ >= size()) throw invalid_argument("the lead is none of the cluster's nodes");
}

std::string ClusterMap::describe(NodeNumber node) const {
  if (is_single()) return "the store";
  const NodeAddress& each = nodes_.at(node);
  return concat("node ", quote(each.name), " (", printable(each.address), ")");
}

NodeNumber ClusterMap::holder_of_dense(std::string_view name) const {
  return static_cast<NodeNumber>(checksum(bytes_of(name)) % size());
}

PartitionRange ClusterMap::partitions_of(NodeNumber node, const TableSpec& spec) const {
  return {first_partition(spec, node, size()), first_partition(spec, node + 1, size())};
}

PartitionRange ClusterMap::partitions_of(NodeNumber node, const TableSpec& spec,
                                         std::uint32_t shard) const {
  const std::uint32_t shards = spec.shards.value();
  const std::uint32_t index = node * shards + shard;
  return {first_partition(spec, index, size() * shards),
          first_partition(spec, index + 1, size() * shards)};
}

std::vector<RoutedIds> ClusterMap::route_to_nodes(const Array<const Id>& ids,
                                                  std::uint32_t bits) const {
  return route(ids, size(), bits);
}

std::vector<RoutedIds> ClusterMap::route_to_shards(NodeNumber node, const Array<const Id>& ids,
                                                   const TableSpec& spec,
                                                   ForeignIds foreign) const {
  const std::uint32_t shards = spec.shards.value();
  if (is_single()) return route(ids, shards, partition_bits(spec));
  std::vector<RoutedIds> routed =
      route_some(ids, size() * shards, node * shards, shards, partition_bits(spec));
  if (foreign == ForeignIds::refuse && !routed.back().ids.empty()) {
    throw invalid_argument("id ", routed.back().ids[0], " belongs to another node");
  }
  routed.pop_back();
  return routed;
}

}  // namespace embank
