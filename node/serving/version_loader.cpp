#include "node/serving/version_loader.h"

#include "actors/recovery/store_state.h"
#include "actors/recovery/table_layout.h"
#include "core/specs/spec_json.h"
#include "node/serving/table_update.h"
#include "storage/fs/damage.h"

namespace embank {
namespace {

TableSpec row_spec_of(const TableSpec& spec) {
  return {.name = spec.name,
          .dim = spec.dim,
          .initializer = spec.initializer,
          .seed = spec.seed,
          .dtype = spec.dtype};
}

ServedTable new_table(const NodeContext& context, TableId id, const LayoutChooser::Layout& layout) {
  ServedTable table{TableInfo{id, layout.spec}, row_spec_of(layout.spec),
                    static_cast<std::uint32_t>(context.draw())};
  for (std::uint32_t shard = 0; shard < layout.spec.shards; ++shard) {
    const Device device = layout.devices[(id + shard) % layout.devices.size()];
    table.shards.push_back({context.make_rows(table.row_spec, device)});
  }
  return table;
}

// `before` is the served table of that name, or null.
UpdateKind update_kind(const ServedTable* before, const StoredTable& stored,
                       std::span<const StoredCheckpoint> links) {
  if (before == nullptr) return UpdateKind::fill;
  // Even another table of that name can take over the stores, and so needs no second copy.
  const bool keeps_stores = to_text(before->row_spec) == to_text(row_spec_of(stored.spec));
  const bool is_change = links.front().manifest.parent && before->info.id == stored.id;
  if (is_change && !keeps_stores) {
    throw damaged(links.back().directory / kManifestName, "has another spec for table ",
                  quote(stored.spec.name), " than its parent");
  }
  return is_change ? UpdateKind::change : keeps_stores ? UpdateKind::compare : UpdateKind::fill;
}

std::vector<Tensor> load_dense(const StoredDense& dense, Loading& loading) {
  for (const auto& [name, shape] : dense.parameters)
    loading.memory.take(element_count(name, shape) * sizeof(float));
  std::vector<Tensor> tensors;
  loading.reader.read_dense({}, 0, [&](Tensor tensor, const Array<float>& /*slots*/) {
    loading.progress.advance(tensors.emplace_back(std::move(tensor)).values.size_bytes());
  });
  return tensors;
}

}  // namespace

std::shared_ptr<ServedVersion> load_version(const NodeContext& context, const ServedVersion* served,
                                            ChainReader& reader, FairMutex& reads,
                                            Progress& progress) {
  const std::span<const StoredCheckpoint> links = reader.links();
  const bool are_increments = links.front().manifest.parent.has_value();
  EMBANK_ASSERT(served != nullptr ? !served->has_overlays() : !are_increments);
  const LayoutChooser layouts(context, {context.settings.tables, true});
  Loading loading{reader, reads, progress,
                  MemoryTally(context.settings.memory, served != nullptr ? served->memory : 0)};
  const Manifest& manifest = links.back().manifest;
  auto next = std::make_shared<ServedVersion>();
  next->name = links.back().directory.filename();
  next->directory = links.back().directory;
  next->id = manifest.id;
  next->serial = manifest.serial;
  next->store = manifest.store;
  next->created = manifest.created;
  next->lineage = {manifest.history, manifest.version};
  for (const StoredTable& stored : manifest.tables) {
    next->table_numbers[stored.spec.name] = next->tables.size();
    const ServedTable* const before = served != nullptr ? served->find(stored.spec.name) : nullptr;
    const UpdateKind kind = update_kind(before, stored, links);
    ServedTable& table = next->tables.emplace_back(
        kind == UpdateKind::fill ? new_table(context, stored.id, layouts.choose(stored)) : *before);
    TableInfo info = stored.info();
    info.spec.shards = table.info.spec.shards;
    info.spec.device = table.info.spec.device;
    table.info = std::move(info);
    update_table(table, stored, kind, loading);
  }
  next->contents = manifest.contents();
  if (manifest.dense) {
    const bool is_unchanged =
        are_increments && reader.dense_link() == nullptr && served->dense_changed_at;
    next->dense_changed_at = manifest.dense->changed_at;
    next->dense_values = is_unchanged ? served->dense_values : load_dense(*manifest.dense, loading);
  }
  next->memory = loading.memory.total();
  return next;
}

}  // namespace embank
