#include "node/serving/version_loader.h"

#include "actors/durability/store_state.h"
#include "core/model/spec_json.h"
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

}  // namespace

VersionLoader::VersionLoader(const NodeContext& context, ReadableFiles& files,
                             const ServedVersion* served, std::span<const StoredCheckpoint> links,
                             FairMutex& reads, Progress& progress)
    : context_(context),
      layouts_(context, {context.settings.tables, true}),
      reader_(files, links),
      served_(served),
      links_(links),
      reads_(reads),
      progress_(progress),
      memory_(context.settings.memory, served != nullptr ? served->memory : 0) {}

std::shared_ptr<ServedVersion> VersionLoader::load() {
  EMBANK_ASSERT(served_ != nullptr ? !served_->has_overlays() : !links_.front().manifest.parent);
  const Manifest& manifest = links_.back().manifest;
  auto next = std::make_shared<ServedVersion>();
  next->name = links_.back().directory.filename();
  next->id = manifest.id;
  next->serial = manifest.serial;
  next->store = manifest.store;
  next->created = manifest.created;
  next->lineage = {manifest.history, manifest.version};
  for (const StoredTable& stored : manifest.tables) {
    next->table_numbers[stored.spec.name] = next->tables.size();
    next->tables.push_back(load_table(stored));
  }
  next->contents = manifest.contents();
  if (manifest.dense) next->dense_changed_at = manifest.dense->changed_at;
  if (manifest.dense) next->dense_values = load_dense(*manifest.dense);
  next->memory = memory_.total();
  return next;
}

ServedTable VersionLoader::load_table(const StoredTable& stored) {
  using Kind = TableUpdate::Kind;
  const ServedTable* const before = served_ != nullptr ? served_->find(stored.spec.name) : nullptr;
  // Even another table of that name can take over the stores, and so needs no second copy.
  const bool keeps_stores =
      before != nullptr && to_text(before->row_spec) == to_text(row_spec_of(stored.spec));
  const bool is_change =
      links_.front().manifest.parent && before != nullptr && before->info.id == stored.id;
  if (is_change && !keeps_stores) {
    throw damaged(links_.back().directory / kManifestName, "has another spec for table ",
                  quote(stored.spec.name), " than its parent");
  }
  ServedTable table = keeps_stores ? *before : new_table(stored);
  TableSpec spec = stored.spec;
  spec.shards = table.info.spec.shards;
  spec.device = table.info.spec.device;
  table.info = {stored.id, spec, stored.steps};

  const Kind kind = is_change ? Kind::change : keeps_stores ? Kind::compare : Kind::fill;
  TableUpdate update(table, kind, reads_, memory_, progress_);
  if (kind == Kind::fill) update.expect(least_rows(stored.id));
  update.read(reader_, stored);
  update.finish();
  return table;
}

ServedTable VersionLoader::new_table(const StoredTable& stored) const {
  const auto [spec, devices, shards_asked] = layouts_.choose(stored);
  ServedTable table{TableInfo{stored.id, spec}, row_spec_of(spec),
                    static_cast<std::uint32_t>(context_.draw())};
  for (std::uint32_t shard = 0; shard < spec.shards; ++shard) {
    const Device device = devices[(stored.id + shard) % devices.size()];
    table.shards.push_back({context_.make_rows(table.row_spec, device)});
  }
  return table;
}

std::uint64_t VersionLoader::least_rows(TableId table) const {
  std::uint64_t least = 0;
  for (const StoredCheckpoint& link : links_) {
    const StoredTable* const own = link.manifest.find_table(table);
    if (own == nullptr) continue;
    for (const StoredShard& shard : own->shards) least -= std::min(least, shard.removed);
    least = std::max(least, own->rows());
  }
  return least;
}

std::vector<Tensor> VersionLoader::load_dense(const StoredDense& dense) {
  const bool is_unchanged = reader_.dense_link() == nullptr && links_.front().manifest.parent;
  if (is_unchanged && served_->dense_changed_at) return served_->dense_values;
  for (const auto& [name, shape] : dense.parameters)
    memory_.take(element_count(name, shape) * sizeof(float));
  std::vector<Tensor> tensors;
  reader_.read_dense({}, 0, [&](Tensor tensor, const Array<float>& /*slots*/) {
    progress_.advance(tensors.emplace_back(std::move(tensor)).values.size_bytes());
  });
  return tensors;
}

}  // namespace embank
