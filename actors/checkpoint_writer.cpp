#include "actors/checkpoint_writer.h"

#include <ctime>

#include "core/hash.h"
#include "storage/checkpoint_folder.h"

namespace embank {
namespace {

using SourceKind = BeginTask::Source::Kind;

constexpr std::size_t kSourcesAtOnce = 2;
constexpr std::size_t kPiecesAhead = 2;

std::string time_now() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%FT%TZ", gmtime_r(&now, &parts));
  return text.data();
}

// Many small removals would otherwise be as many tensors.
Array<const Id> joined(const std::vector<Array<const Id>>& lists) {
  std::size_t total = 0;
  for (const auto& list : lists) total += list.size();
  const auto all = Array<Id>::uninitialized(total);
  Id* end = all.data();
  for (const auto& list : lists) end = std::copy(list.begin(), list.end(), end);
  return all;
}

}  // namespace

CheckpointWriter::CheckpointWriter(FileSystem& files, Path folder, BeginTask task,
                                   std::uint64_t serial, const StoredCheckpoint* parent)
    : files_(files), folder_(std::move(folder)), task_(std::move(task)) {
  Manifest& manifest = task_.manifest;
  manifest.id = random_bits();
  manifest.serial = serial;
  manifest.created = time_now();
  if (parent != nullptr) {
    manifest.parent = {parent->manifest.id, parent->directory.filename()};
    dense_changed_ = manifest.dense && manifest.dense->changed_at > parent->manifest.version;
  }
  directory_ = folder_ / CheckpointFolder::directory_name(serial, manifest.version);
  partial_ = directory_.string() + ".partial";
  files_.make_directories(folder_);
  CheckpointFolder::clear_partial(files_, folder_);
  files_.make_directory(partial_);
  for (std::size_t i = 0; i < kSourcesAtOnce; ++i) drain_next_source();
}

void CheckpointWriter::settle(const BeginTask& task, bool published) {
  for (const BeginTask::Source& source : task.sources) {
    if (source.settle) source.settle({published});
  }
}

void CheckpointWriter::drain_next_source() {
  while (next_source_ < task_.sources.size()) {
    const BeginTask::Source& source = task_.sources[next_source_++];
    if (!source.drain) continue;
    for (std::size_t i = 0; i < kPiecesAhead; ++i) source.drain({task_.snapshot});
    return;
  }
}

void CheckpointWriter::add(const SnapshotPiece& piece) {
  if (piece.failure) throw Error(*piece.failure);
  if (piece.on_written) return;
  const BeginTask::Source& source = task_.sources.at(piece.source);
  Manifest& manifest = task_.manifest;
  if (piece.applied != source.applied) {
    throw Error(ErrorKind::unavailable,
                concat("the shards disagree about version ", manifest.version, ": one had applied ",
                       piece.applied, " and not ", source.applied, ", so nothing was published"));
  }
  // Before the write, so that the source works meanwhile.
  if (piece.kind == SnapshotPiece::Kind::drained) source.drain({task_.snapshot});
  if (piece.kind == SnapshotPiece::Kind::last) {
    ++finished_;
    if (source.drain) drain_next_source();
  }
  if (source.kind == SourceKind::shard) add_rows(piece);
  if (source.kind == SourceKind::log) manifest.log_segment = piece.log_segment;
  if (source.kind == SourceKind::dense && manifest.dense && dense_changed_) {
    manifest.dense->file = write_dense(files_, partial_, manifest, piece.dense);
  }
  task_.progress->advance(std::max<std::size_t>(piece.bytes, 1));
}

void CheckpointWriter::add_rows(const SnapshotPiece& piece) {
  const BeginTask::Source& source = task_.sources[piece.source];
  StoredTable& table = task_.manifest.tables.at(source.table);
  constexpr std::size_t kLikelyChangedOneIn = 16;
  const std::size_t chunks =
      piece.places / rows_per_chunk(table.spec) / (task_.snapshot->full ? 1 : kLikelyChangedOneIn);
  RowFileWriter& writer =
      shards_
          .try_emplace(piece.source, files_, partial_, task_.manifest, table, source.shard, chunks)
          .first->second;
  writer.add_removed(joined(piece.removed));
  writer.add(piece.rows);
  if (piece.kind != SnapshotPiece::Kind::last) return;
  table.shards.at(source.shard) = writer.finish();
  shards_.erase(piece.source);
}

StoredCheckpoint CheckpointWriter::publish() {
  Manifest& manifest = task_.manifest;
  for (const auto& each : task_.extra) manifest.extra_names.push_back(each.first);
  if (!task_.extra.empty())
    manifest.extra_file = write_extra(files_, partial_, manifest, task_.extra);
  for (const FileRecord& file : manifest.files()) {
    files_.reopen(partial_ / file.name)->sync();
    task_.progress->advance(1);
  }
  const std::string text = to_file_text(manifest);
  // What a reader would refuse, such as partitions that are not covered once, is not published.
  parse_manifest(partial_ / kManifestName, text);
  const Bytes bytes = bytes_of(text);
  const auto file = files_.create(partial_ / kManifestName);
  file->write(0, {&bytes, 1});
  file->sync();
  files_.sync_directory(partial_);
  files_.rename(partial_, directory_);
  files_.sync_directory(folder_);
  return {directory_, manifest, text.size()};
}

}  // namespace embank
