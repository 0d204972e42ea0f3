#include "storage/checkpoint/row_files.h"

#include <utility>

#include "core/kernels/row_kernels.h"
#include "storage/fs/damage.h"

namespace embank {
namespace {

constexpr std::size_t kLeastChunkShare = 16;
constexpr std::size_t kMostGroupsPerFile = 1024;
constexpr std::size_t kMostIds = kChunkBytes / sizeof(Id);

const char* dtype_name(DType dtype) {
  return dtype == DType::float32 ? "F32" : dtype == DType::float16 ? "F16" : "BF16";
}

Bytes as_bytes(const auto& array) {
  return std::as_bytes(std::span(array.data(), array.size()));
}

template <class T>
void append_all(std::vector<T>& to, const auto& more) {
  to.insert(to.end(), more.begin(), more.end());
}

}  // namespace

std::size_t rows_per_chunk(const TableSpec& spec) {
  return kChunkBytes / (sizeof(Id) + reply_bytes_per_id(ReadKind::retrieve, spec));
}

std::string file_prefix(const ClusterMap& cluster, NodeNumber node) {
  return cluster.is_single() ? "" : concat("node", node, "-");
}

RowFileWriter::RowFileWriter(FileSystem& files, Path directory, const Manifest& manifest,
                             const StoredTable& table, const ClusterMap& cluster, NodeNumber node,
                             std::uint32_t shard, std::size_t expected_chunks)
    : files_(files),
      directory_(std::move(directory)),
      labels_(manifest.labels()),
      spec_(table.spec),
      stem_(concat(file_prefix(cluster, node), "table", table.id, "-shard", shard, "-part")),
      groups_per_file_(std::min(2 * expected_chunks + 2, kMostGroupsPerFile)) {
  const PartitionRange own = cluster.partitions_of(node, spec_, shard);
  shard_.first_partition = own.first;
  shard_.end_partition = own.end;
}

void RowFileWriter::add(const Rows& rows, std::span<const std::uint64_t> last_steps) {
  const std::size_t least = rows_per_chunk(spec_) / kLeastChunkShare;
  if (rows.ids.empty()) return;
  if (rows.ids.size() >= least) return write_chunk(rows, last_steps);
  gathered_.push_back(rows);
  append_all(gathered_steps_, last_steps);
  gathered_rows_ += rows.ids.size();
  if (gathered_rows_ >= least) write_gathered();
}

void RowFileWriter::write_gathered() {
  const Rows all = join_rows(spec_, std::exchange(gathered_, {}));
  gathered_rows_ = 0;
  if (!all.ids.empty()) write_chunk(all, std::exchange(gathered_steps_, {}));
}

void RowFileWriter::write_chunk(const Rows& rows, std::span<const std::uint64_t> last_steps) {
  const std::uint64_t count = rows.ids.size();
  std::vector<TensorFileWriter::Tensor> tensors{{"ids", "I64", {count}, as_bytes(rows.ids)}};
  if (!last_steps.empty()) tensors.push_back({"last_steps", "U64", {count}, as_bytes(last_steps)});
  for (const Slot& slot : rows.slots) {
    tensors.push_back({"slots." + slot.name, "F32", {count, slot.width}, as_bytes(slot.values)});
  }
  Array<std::uint16_t> narrow;
  if (spec_.dtype != DType::float32) {
    narrow = Array<std::uint16_t>::uninitialized(rows.rows.size());
    narrow_numbers(spec_.dtype, rows.rows, narrow.data());
  }
  tensors.push_back({"rows", dtype_name(spec_.dtype), Shape{count, spec_.dim},
                     narrow.empty() ? as_bytes(rows.rows) : as_bytes(narrow)});
  write_group(std::move(tensors));
  shard_.rows += count;
}

void RowFileWriter::add_pending(const PendingIds& more) {
  append_all(pending_.ids, more.ids);
  append_all(pending_.since, more.since);
  append_all(pending_.counts, more.counts);
  if (pending_.ids.size() >= kMostIds / 4) write_pending();
}

void RowFileWriter::write_pending() {
  const PendingIds all = std::exchange(pending_, {});
  const Shape shape{all.ids.size()};
  if (all.ids.empty()) return;
  write_group({{"pending", "I64", shape, as_bytes(all.ids)},
               {"since", "U64", shape, as_bytes(all.since)},
               {"counts", "U32", shape, as_bytes(all.counts)}});
  shard_.pending += all.ids.size();
}

void RowFileWriter::add_removed(std::span<const Id> ids) {
  while (!ids.empty()) {
    const auto some = ids.first(std::min(kMostIds - removed_.size(), ids.size()));
    append_all(removed_, some);
    ids = ids.subspan(some.size());
    if (removed_.size() == kMostIds) write_removed();
  }
}

void RowFileWriter::write_removed() {
  if (removed_.empty()) return;
  write_group({{"removed", "I64", {removed_.size()}, as_bytes(removed_)}});
  shard_.removed += removed_.size();
  removed_.clear();
}

void RowFileWriter::write_group(std::vector<TensorFileWriter::Tensor> tensors) {
  if (file_ && file_->is_full()) {
    shard_.files.push_back(file_->finish());
    file_.reset();
    groups_per_file_ = std::min(4 * groups_per_file_, kMostGroupsPerFile);
  }
  if (!file_) {
    file_.emplace(files_, directory_ / concat(stem_, shard_.files.size(), ".safetensors"), labels_,
                  groups_per_file_,
                  (spec_.has_retention() ? 3 : 2) + slot_names(spec_.optimizer).size(), 2);
    next_group_ = 0;
  }
  for (auto& tensor : tensors) tensor.name = concat(next_group_, ".", tensor.name);
  ++next_group_;
  file_->add(tensors);
}

StoredShard RowFileWriter::finish() {
  write_gathered();
  write_pending();
  write_removed();
  if (file_) shard_.files.push_back(file_->finish());
  return shard_;
}

RowFile::RowFile(ReadableFiles& files, const Path& directory, const Manifest& manifest,
                 TableSpec spec, const FileRecord& record)
    : file_(files, directory, record, manifest.labels()), spec_(std::move(spec)) {
  const std::size_t row_bytes = sizeof(Id) + row_format(spec_).record_bytes;
  std::vector<std::pair<std::uint64_t, Chunk>> by_offset;
  for (const auto& [name, entry] : file_.entries()) {
    const std::size_t rows = (entry.end - entry.begin) / sizeof(Id);
    const Chunk chunk{name.substr(0, name.find('.') + 1), rows, rows * row_bytes};
    if (name == chunk.prefix + "ids") by_offset.emplace_back(entry.begin, chunk);
    if (name == chunk.prefix + "removed") removals_.push_back(chunk);
    if (name == chunk.prefix + "pending") pendings_.push_back(chunk);
    if (chunk.prefix == "padding.") file_.read(name);  // So that no byte goes unchecked.
  }
  // Chunks are listed in the file's order, which suits the kernel's read-ahead.
  std::ranges::sort(by_offset, {}, [](const auto& each) { return each.first; });
  for (const auto& each : by_offset) chunks_.push_back(each.second);
}

Array<const Id> RowFile::removed(const Chunk& removal) const {
  return file_.read<Id>(removal.prefix + "removed", "I64", {removal.rows});
}

Array<const Id> RowFile::ids(const Chunk& chunk) const {
  return file_.read<Id>(chunk.prefix + "ids", "I64", {chunk.rows});
}

PendingIds RowFile::pending(const Chunk& pending) const {
  PendingIds all;
  const Shape shape{pending.rows};
  append_all(all.ids, file_.read<Id>(pending.prefix + "pending", "I64", shape));
  append_all(all.since, file_.read<std::uint64_t>(pending.prefix + "since", "U64", shape));
  append_all(all.counts, file_.read<std::uint32_t>(pending.prefix + "counts", "U32", shape));
  const auto fits = [&](std::uint32_t count) { return count > 0 && count < spec_.admit_after; };
  if (!std::ranges::all_of(all.counts, fits)) {
    throw damaged(file_.path(), "has a count that does not fit the table's admit_after");
  }
  return all;
}

Array<const std::uint64_t> RowFile::last_steps(const Chunk& chunk) const {
  const std::string name = chunk.prefix + "last_steps";
  if (!file_.entries().contains(name)) return {};
  return file_.read<std::uint64_t>(name, "U64", {chunk.rows});
}

Rows RowFile::rows(const Chunk& chunk, bool with_slots) const {
  Rows rows{.dim = spec_.dim};
  const auto width = static_cast<std::uint32_t>(slot_width(spec_.optimizer, spec_.dim));
  for (const std::string& name : slot_names(spec_.optimizer)) {
    if (!with_slots) break;
    const auto values =
        file_.read<float>(chunk.prefix + "slots." + name, "F32", {chunk.rows, width});
    rows.slots.push_back({name, width, values});
  }
  const Shape shape{chunk.rows, spec_.dim};
  if (spec_.dtype == DType::float32) {
    rows.rows = file_.read<float>(chunk.prefix + "rows", "F32", shape);
    return rows;
  }
  const auto narrow =
      file_.read<std::uint16_t>(chunk.prefix + "rows", dtype_name(spec_.dtype), shape);
  rows.rows = Array<float>::uninitialized(narrow.size());
  widen_numbers(spec_.dtype, narrow, rows.rows.data());
  return rows;
}

}  // namespace embank
