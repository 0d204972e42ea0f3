#include "tests/actors/ledger.h"

#include <doctest/doctest.h>

namespace embank::testing {

void Observation::add(const std::string& table, std::span<const Id> ids,
                      std::span<const float> rows) {
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const auto row = rows.subspan(i * kMostPushes, kMostPushes);
    cells[{table, ids[i]}].assign(row.begin(), row.end());
  }
}

void observe(SimulatedCluster& cluster, Ledger& ledger, NodeNumber node, Stamp seen,
             const std::function<void()>& on_rows) {
  constexpr std::uint64_t kBeatsForNode = 4;
  std::vector<Id> own;
  for (Id id = 0; id < Id{kIds}; ++id) {
    if (shard_of(id, cluster.size()) == node) own.push_back(id);
  }
  Read read;
  for (const char* table : kTables) read.parts.push_back({{table}, Array<const Id>::copy_of(own)});
  cluster.send<Read>(node, read, seen, kBeatsForNode, [=, &ledger](const Call<Read>& call) {
    if (call.error()) return;
    REQUIRE(call.reply.stamp.version >= seen.version);
    Observation& rows = ledger.observations.emplace_back(Observation{call.reply.stamp});
    for (std::size_t t = 0; t < kTables.size(); ++t) {
      rows.add(kTables.at(t), own, call.reply.parts[t].rows.rows);
    }
    if (on_rows) on_rows();
  });
  cluster.send<ReadDense>(node, {}, seen, kBeatsForNode, [&ledger](const Call<ReadDense>& call) {
    if (call.error()) return;
    Observation& dense = ledger.observations.emplace_back(Observation{call.reply.stamp});
    for (const Tensor& tensor : call.reply.tensors) dense.add(tensor.name, {{0}}, tensor.values);
  });
}

}  // namespace embank::testing
