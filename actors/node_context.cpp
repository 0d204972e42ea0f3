#include "actors/node_context.h"

#include "gpu/gpus.h"

namespace embank {

Placement NodeContext::place(const TableSpec& spec) const {
  Placement placement = devices.placement(spec.device);
  if (!placement.devices.empty()) return placement;
  warn(concat("table ", quote(spec.name), " goes to the node's own devices, because its ",
              placement.why_none));
  return devices.placement("auto");
}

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

}  // namespace embank
