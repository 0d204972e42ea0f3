#include "storage/checkpoint/checkpoint_builder.h"

#include <utility>

#include "base/wall_time.h"
#include "core/kernels/hash.h"
#include "core/model/errors.h"
#include "core/specs/spec_rules.h"
#include "storage/checkpoint/checkpoint_folder.h"

namespace embank {
namespace {

constexpr std::uint64_t kLargestCount = std::uint64_t{1} << 62;

std::uint64_t new_id() {
  return random_bits() | 1;
}

void widen_vocabulary(std::optional<std::uint64_t>& least, std::span<const Id> ids) {
  const auto [lowest, highest] = std::ranges::minmax(ids);
  if (lowest < 0) least.reset();
  if (least) least = std::max(*least, static_cast<std::uint64_t>(highest) + 1);
}

}  // namespace

CheckpointBuilder::CheckpointBuilder(std::shared_ptr<FileSystem> files, const Path& folder,
                                     Version version)
    : files_(std::move(files)) {
  if (version > kLargestCount) throw invalid_argument("version must be at most 2^62");
  const Path location = normal_path(folder);
  const std::vector<std::string> names = files_->list(location);
  if (has_name(names, kManifestName) || has_name(names, "lock") || has_name(names, ".lock") ||
      CheckpointFolder(*files_, location).last_serial() > 0) {
    throw invalid_argument(printable(location.string()),
                           " already holds a checkpoint or a store: import into a new folder");
  }
  manifest_.id = new_id();
  manifest_.serial = 1;
  manifest_.store = new_id();
  manifest_.version = std::max<Version>(version, 1);
  manifest_.history.open({new_id()});
  manifest_.created = time_now();
  directory_ = location / CheckpointFolder::directory_name(manifest_.serial, manifest_.version);

  std::error_code unknown;
  for (Path each = location; each.has_relative_path() && !std::filesystem::exists(each, unknown);
       each = each.parent_path()) {
    made_folders_.push_back(each);
  }
  files_->make_directories(location);
  if (!files_->make_directory(partial())) {
    throw invalid_argument(printable(partial().string()),
                           " is another import's. If none is running, delete it");
  }
  is_open_ = true;
}

void CheckpointBuilder::check_state(bool in_table) const {
  if (!is_open_) throw invalid_argument("the checkpoint was already published or abandoned");
  if (in_table != writer_.has_value()) {
    throw invalid_argument(in_table ? "no table has been begun" : "a table has not been ended");
  }
}

void CheckpointBuilder::begin_table(TableSpec spec) {
  check_state(false);
  for (const StoredTable& table : manifest_.tables) {
    if (table.spec.name == spec.name) throw table_error(spec.name, "two tables have this name");
  }
  spec.shards = 1;
  spec.imported = Imported{0};
  spec.follows_trainer = true;
  const Mark mark = initial_mark(spec);
  manifest_.tables.push_back(
      {.id = ++manifest_.last_table_id, .spec = std::move(spec), .mark = mark});
  writer_.emplace(*files_, partial(), manifest_, manifest_.tables.back(), ClusterMap(), 0, 0, 0);
}

void CheckpointBuilder::add_rows(std::span<const Id> ids, std::span<const float> rows,
                                 const std::vector<SlotValues>& slots) {
  check_state(true);
  TableSpec& spec = manifest_.tables.back().spec;
  check_matrix(spec, "rows", rows.size(), ids.size(), spec.dim);
  check_vocabulary(spec, ids);
  Columns<const float> in{rows.data()};
  for (const SlotValues& slot : slots) {
    in.slots.at(check_slot(spec, slot, ids.size())) = slot.values.data();
  }
  if (ids.empty()) return;
  check_assigned(spec, {ids}, in);
  widen_vocabulary(spec.imported.value().least_vocabulary, ids);
  Mark& mark = manifest_.tables.back().mark;
  mark = mark_after(mark, digest_of_rows(ids, rows));

  const std::unique_ptr<RowStore> untrained = make_host_row_store(spec);
  const std::size_t most = rows_per_chunk(spec);
  for (std::size_t first = 0; first < ids.size(); first += most) {
    const std::size_t count = std::min(most, ids.size() - first);
    Rows chunk = allocate_rows(spec, count, true);
    chunk.ids = Array<Id>::copy_of(ids.subspan(first, count));
    if (slots.size() < chunk.slots.size()) untrained->read({{chunk.ids}}, columns_of(chunk));
    std::copy_n(in.rows + first * spec.dim, count * spec.dim, chunk.rows.data());
    for (std::size_t slot = 0; slot < chunk.slots.size(); ++slot) {
      const std::size_t width = chunk.slots[slot].width;
      if (const float* const given = in.slots.at(slot)) {
        std::copy_n(given + first * width, count * width, chunk.slots[slot].values.data());
      }
    }
    writer_.value().add(chunk);
  }
}

void CheckpointBuilder::end_table(std::uint64_t steps) {
  check_state(true);
  StoredTable& table = manifest_.tables.back();
  if (steps > kLargestCount) throw table_error(table.spec.name, "steps must be at most 2^62");
  table.steps = table.clock = steps;
  table.origin = table.id;
  table.changed_at = manifest_.version;
  table.shards = {writer_.value().finish()};
  writer_.reset();
}

void CheckpointBuilder::set_dense(std::vector<DenseValues> parameters) {
  check_state(false);
  if (manifest_.dense) throw invalid_argument("the dense parameters were already set");
  if (parameters.empty()) return;
  std::ranges::sort(parameters, {}, &DenseValues::name);
  StoredDense dense{.optimizer = Optimizer(), .changed_at = manifest_.version, .imported = true};
  for (const DenseValues& parameter : parameters) {
    check_name("dense parameter", parameter.name);
    check_tensor_size(parameter.name, parameter.shape, parameter.values.size());
    check_finite_tensor(parameter.name, parameter.values);
    dense.parameters.push_back({parameter.name, parameter.shape});
  }
  manifest_.dense = std::move(dense);
  manifest_.dense->files = {
      write_dense(*files_, partial(), manifest_, parameters, ClusterMap(), 0)};
}

Path CheckpointBuilder::publish(const Extra& extra) {
  check_state(false);
  add_extra(*files_, partial(), manifest_, extra);
  for (const FileRecord& file : manifest_.files()) files_->reopen(partial() / file.name)->sync();
  publish_checkpoint(*files_, directory_, manifest_);
  is_open_ = false;
  return directory_;
}

void CheckpointBuilder::abandon() {
  if (!std::exchange(is_open_, false)) return;
  writer_.reset();
  failure_of([&] {
    files_->remove_directory(partial());
    for (const Path& folder : made_folders_) files_->remove(folder);
  });
}

}  // namespace embank
