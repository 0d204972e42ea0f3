// What pulls and pushes share: the features of a call, checked and grouped by table.
#pragma once

#include "client/session/known_tables.h"
#include "core/kernels/distinct.h"
#include "core/kernels/matrix_kernels.h"

namespace embank {

struct FeatureGroup {
  KnownTable table;
  std::vector<std::size_t> members;  // Positions among the call's features.
  std::vector<const Feature*> features;
  std::vector<std::span<const Id>> ids;

  const TableSpec& spec() const { return table.info->spec; }
  // The number of its shards, in a store of that many nodes.
  std::uint32_t shards(NodeNumber nodes) const { return spec().shards.value_or(1) * nodes; }
  // Sorts the distinct ids by shard, for a store of that many nodes.
  Distinct by_shard(Distinct distinct, NodeNumber nodes) const;
};

struct GroupedFeatures {
  std::vector<FeatureGroup> groups;      // In order of first appearance.
  std::vector<FeatureGroup> on_devices;  // Those whose arrays lie on a GPU.
  std::size_t row_bytes = 0;             // One row for every id on the host: a measure of the work.
};

// Throws for bad offsets or weights, or an id outside the vocabulary. On a GPU, only for wrong
// sizes.
void check_feature(const Feature& feature, const TableSpec& spec);

// Checks each feature, and throws for an unknown table.
GroupedFeatures group_by_table(const std::vector<const Feature*>& features, KnownTables& tables,
                               const CallContext& context);

// The feature must have offsets.
BagLayout bag_layout(const Feature& feature, Combiner by_default);

}  // namespace embank
