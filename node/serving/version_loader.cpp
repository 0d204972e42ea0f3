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
      files_(files),
      served_(served),
      links_(links),
      reads_(reads),
      progress_(progress),
      memory_(context.settings.memory, served != nullptr ? served->memory : 0),
      in_hand_(&links.back()) {}

std::shared_ptr<ServedVersion> VersionLoader::load() {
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
  next->dense = manifest.dense;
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
  for (std::size_t link = links_.size(); link-- > 0;) {
    in_hand_ = &links_[link];
    const bool is_oldest = link == 0 || links_[link - 1].manifest.find_table(stored.id) == nullptr;
    update.read(open_files(links_[link], stored), is_oldest);
  }
  in_hand_ = &links_.back();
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
    std::uint64_t rows = 0;
    for (const StoredShard& shard : own->shards) {
      least -= std::min(least, shard.removed);
      rows += shard.rows;
    }
    least = std::max(least, rows);
  }
  return least;
}

std::vector<RowFile> VersionLoader::open_files(const StoredCheckpoint& link,
                                               const StoredTable& table) const {
  std::vector<RowFile> files;
  const StoredTable* const own = link.manifest.find_table(table.id);
  if (own == nullptr) return files;
  for (const StoredShard& shard : own->shards) {
    for (const FileRecord& record : shard.files) {
      files.emplace_back(files_, link.directory, link.manifest, table.spec, record);
    }
  }
  return files;
}

std::vector<Tensor> VersionLoader::load_dense(const StoredDense& dense) {
  const auto link = std::find_if(links_.rbegin(), links_.rend(), [](const StoredCheckpoint& each) {
    return each.manifest.dense && !each.manifest.dense->files.empty();
  });
  if (link == links_.rend()) {
    if (links_.front().manifest.parent && served_->dense) return served_->dense_values;
    throw damaged(in_hand_->directory / kManifestName, "has dense parameters, but no file of them");
  }
  in_hand_ = &*link;
  std::vector<TensorFile> files;
  for (const FileRecord& record : link->manifest.dense->files) {
    files.emplace_back(files_, link->directory, record, link->manifest.labels());
  }
  std::vector<Tensor> tensors;
  for (const auto& [name, shape] : dense.parameters) {
    const std::string prefix = concat(tensors.size(), ".");
    // If no file has it, the last one says so.
    const TensorFile& file = *std::find_if(files.begin(), files.end() - 1, [&](const auto& each) {
      return each.entries().contains(prefix + "values");
    });
    memory_.take(element_count(name, shape) * sizeof(float));
    file.read(prefix + "slots");  // Only to be checked.
    tensors.push_back({name, shape, file.read<float>(prefix + "values", "F32", shape)});
    progress_.advance(tensors.back().values.size_bytes());
  }
  return tensors;
}

}  // namespace embank
