#include "actors/commit/catalog_limits.h"

#include "core/model/errors.h"

namespace embank {
namespace {

constexpr std::uint64_t kShardsForEachTable = 16;
constexpr std::size_t kMostDenseParameters = 65536;

template <class... Pieces>
Error no_room(const Pieces&... pieces) {
  return {ErrorKind::out_of_capacity, concat(pieces...)};
}

std::optional<Error> too_many_tables(const TableSpec& spec, const Catalog& catalog,
                                     std::uint64_t max_tables) {
  if (catalog.find(spec.name) != nullptr) return std::nullopt;
  const char* const remedy = ": drop a table, or raise max_tables under [limits]";
  if (catalog.table_count() >= max_tables) {
    return no_room("table ", quote(spec.name), ": the store has ", catalog.table_count(),
                   " tables, and max_tables is ", max_tables, remedy);
  }
  // Shards are limited too, because each is an actor even while it has no rows.
  const std::uint64_t shards = catalog.shard_count() + spec.shards.value_or(1);
  const std::uint64_t most = std::max<std::uint64_t>(kShardsForEachTable * max_tables, kMaxShards);
  if (shards <= most) return std::nullopt;
  return no_room("table ", quote(spec.name), ": a node would have ", shards,
                 " shards, and max_tables allows ", most, remedy);
}

std::optional<Error> too_much_dense(const Proposal& proposal, const Catalog& catalog,
                                    const StoreSettings& settings) {
  const Catalog::Dense none;
  const auto& stored = (catalog.has_dense() ? catalog.dense() : none).shapes;
  std::size_t count = 0;
  double numbers = 0;
  const auto add = [&](const std::string& name, const Shape& shape) {
    ++count;
    numbers += static_cast<double>(element_count(name, shape));
  };
  for (const auto& [name, shape] : proposal.dense) {
    if (!stored.contains(name)) add(name, shape);
  }
  if (count == 0) return std::nullopt;
  for (const auto& [name, shape] : stored) add(name, shape);
  if (count > kMostDenseParameters) {
    return no_room("a store has at most ", kMostDenseParameters, " dense parameters");
  }
  if (numbers * sizeof(float) / settings.cluster.size() <= static_cast<double>(settings.memory)) {
    return std::nullopt;
  }
  return no_room("the dense parameters would be larger than the node's memory of ",
                 format_bytes(settings.memory));
}

}  // namespace

std::optional<Error> exceeded_limit(const Proposal& proposal, const Catalog& catalog,
                                    const StoreSettings& settings) {
  if (proposal.kind == ChangeKind::create_table) {
    return too_many_tables(proposal.spec, catalog, settings.max_tables);
  }
  const bool adds_dense = proposal.kind == ChangeKind::assign_dense ||
                          (proposal.kind == ChangeKind::init_dense && !catalog.has_dense());
  return adds_dense ? too_much_dense(proposal, catalog, settings) : std::nullopt;
}

}  // namespace embank
