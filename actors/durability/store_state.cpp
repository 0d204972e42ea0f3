#include "actors/durability/store_state.h"

#include "gpu/gpus.h"

namespace embank {

std::unique_ptr<RowStore> NodeContext::make_rows(const TableSpec& spec, Device device) const {
  reply_sizes.widest_row =
      std::max(reply_sizes.widest_row.load(), reply_bytes_per_id(ReadKind::retrieve, spec));
  reply_sizes.widest_pulled_row =
      std::max(reply_sizes.widest_pulled_row.load(), reply_bytes_per_id(ReadKind::pull, spec));
  auto rows = device == kCpu ? make_host_row_store(spec) : gpu::make_row_store(spec, device);
  if (spec.has_retention()) rows = with_retention(spec, std::move(rows));
  if (settings.storage.has_checkpoints()) rows->set_generation(Shard::kLoadedGeneration);
  return rows;
}

std::shared_ptr<Shard> NodeContext::make_shard(const TableSpec& spec,
                                               std::unique_ptr<RowStore> rows) const {
  return std::make_shared<Shard>(spec, std::move(rows), settings.storage.has_checkpoints(), memory);
}

ShardTask NodeContext::make_succession(const TableInfo& table, std::size_t shard) const {
  return std::make_shared<const SucceedTask>(
      SucceedTask{table.spec, make_rows(table.spec, table.devices.at(shard)), table.clock()});
}

// So that a restore reads at most about three times the rows, and opens few files.
Base Base::of(const CheckpointChain& chain) {
  constexpr std::size_t kMostIncrements = 16;
  std::uint64_t added = 0;
  for (const StoredCheckpoint& link : std::span(chain.links()).subspan(1)) {
    added += link.manifest.row_count();
  }
  const bool outgrown = added > 0 && added >= chain.links().front().manifest.row_count();
  return {chain.newest().directory, chain.newest().manifest.version,
          outgrown || chain.links().size() > kMostIncrements, chain.newest().manifest.created};
}

}  // namespace embank
