#include "tests/actors/ledger.h"

#include <doctest/doctest.h>

#include <numeric>

namespace embank::testing {

void Observation::add(const std::string& table, std::span<const Id> ids,
                      std::span<const float> rows) {
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const auto row = rows.subspan(i * kMostPushes, kMostPushes);
    cells[{table, ids[i]}].assign(row.begin(), row.end());
  }
}

namespace {

constexpr std::uint64_t kBeatsForNode = 4;

// Which ids a node holds depends on the table's spec.
Read read_of_own_rows(const std::vector<TableInfo>& tables, const ClusterMap& map,
                      NodeNumber node) {
  std::array<Id, kIds> ids{};
  std::iota(ids.begin(), ids.end(), 0);
  Read read;
  for (const TableInfo& table : tables) {
    const auto by_node =
        map.route_to_nodes(Array<const Id>::copy_of(ids), partition_bits(table.spec));
    read.parts.push_back({table.ref(), by_node.at(node).ids});
  }
  return read;
}

}  // namespace

void observe(SimulatedCluster& cluster, Ledger& ledger, NodeNumber node, Stamp seen,
             const std::function<void()>& on_rows) {
  const auto note_rows = [=, &ledger](const Call<Read>& call) {
    if (call.error()) return;
    REQUIRE(call.reply.stamp.version >= seen.version);
    Observation& rows = ledger.observations.emplace_back(Observation{call.reply.stamp});
    for (std::size_t t = 0; t < kTables.size(); ++t) {
      rows.add(kTables.at(t), call.request.parts[t].ids, call.reply.parts[t].rows.rows);
    }
    if (on_rows) on_rows();
  };
  const Describe both{{kTables.begin(), kTables.end()}};
  cluster.send<Describe>(
      node, both, seen, kBeatsForNode, [=, &cluster](const Call<Describe>& call) {
        if (call.error()) return;
        cluster.send<Read>(node, read_of_own_rows(call.reply.tables, cluster.map(), node), seen,
                           kBeatsForNode, note_rows);
      });
  cluster.send<ReadDense>(node, {}, seen, kBeatsForNode, [&ledger](const Call<ReadDense>& call) {
    if (call.error()) return;
    Observation& dense = ledger.observations.emplace_back(Observation{call.reply.stamp});
    for (const Tensor& tensor : call.reply.tensors) dense.add(tensor.name, {{0}}, tensor.values);
  });
}

}  // namespace embank::testing
