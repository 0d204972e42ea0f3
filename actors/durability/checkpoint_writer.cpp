#include "actors/durability/checkpoint_writer.h"

#include "base/assert.h"
#include "base/wall_time.h"
#include "storage/checkpoint/checkpoint_folder.h"

namespace embank {
namespace {

using SourceKind = BeginTask::Source::Kind;

constexpr std::size_t kSourcesAtOnce = 2;
constexpr std::size_t kPiecesAhead = 2;

}  // namespace

CheckpointWriter::CheckpointWriter(FileSystem& files, const StoreSettings& settings, BeginTask task,
                                   std::uint64_t serial, const StoredCheckpoint* parent)
    : files_(files),
      settings_(settings),
      folder_(settings.storage.checkpoint_dir),
      task_(std::move(task)) {
  Manifest& manifest = task_.manifest;
  manifest.serial = serial;
  manifest.created = time_now();
  if (parent != nullptr) {
    manifest.parent = {parent->manifest.id, parent->directory.filename()};
    task_.parent_version = parent->manifest.version;
  }
  dense_changed_ = manifest.dense && manifest.dense->changed_at > task_.parent_version;
  files_.make_directories(folder_);
  if (settings_.leads()) {
    directory_ = folder_ / CheckpointFolder::directory_name(serial, manifest.version);
    partial_ = directory_.string() + kPartial;
    CheckpointFolder::clear_partial(files_, folder_, manifest.id);
  } else {
    partial_ = folder_ / CheckpointFolder::member_directory_name(manifest.id, manifest.version,
                                                                 settings_.node);
  }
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
  const BeginTask::Source& source = task_.sources.at(piece.source);
  Manifest& manifest = task_.manifest;
  if (piece.applied != source.applied) {
    throw Error(ErrorKind::unavailable,
                concat("the shards disagree about version ", manifest.version, ": one had applied ",
                       piece.applied, " and not ", source.applied, ", so nothing was published"));
  }
  // The next piece is requested first, so that the source copies it while this one is written.
  if (piece.kind == SnapshotPiece::Kind::drained) source.drain({task_.snapshot});
  if (piece.kind == SnapshotPiece::Kind::last) {
    ++finished_;
    if (source.drain) drain_next_source();
  }
  if (source.kind == SourceKind::shard) add_rows(piece);
  if (source.kind == SourceKind::log) manifest.log_segment = piece.log_segment;
  if (source.kind == SourceKind::dense && manifest.dense && dense_changed_) {
    manifest.dense->files = {
        write_dense(files_, partial_, manifest, piece.dense, settings_.cluster, settings_.node)};
  }
  task_.progress->advance(std::max<std::size_t>(piece.bytes, 1));
}

void CheckpointWriter::add_rows(const SnapshotPiece& piece) {
  const BeginTask::Source& source = task_.sources[piece.source];
  StoredTable& table = task_.manifest.table_at(source.table);
  constexpr std::size_t kLikelyChangedOneIn = 16;
  const std::size_t chunks = piece.row_index_end / rows_per_chunk(table.spec) /
                             (task_.snapshot->full ? 1 : kLikelyChangedOneIn);
  RowFileWriter& writer = shards_
                              .try_emplace(piece.source, files_, partial_, task_.manifest, table,
                                           settings_.cluster, settings_.node, source.shard, chunks)
                              .first->second;
  for (const Array<const Id>& ids : piece.removed) writer.add_removed(ids);
  if (piece.ages) {
    writer.add_removed(piece.ages->expired);
    writer.add_pending(piece.ages->pending);
    writer.add(piece.rows, piece.ages->last_steps);
  } else {
    writer.add(piece.rows);
  }
  if (piece.kind != SnapshotPiece::Kind::last) return;
  table.shards.at(source.shard) = writer.finish();
  shards_.erase(piece.source);
}

void CheckpointWriter::add(const NodeFiles& share) {
  if (!share.failure.empty()) {
    throw Error(share.disk_full ? ErrorKind::out_of_capacity : ErrorKind::unavailable,
                share.failure);
  }
  shares_.emplace(share.node, share);
}

void CheckpointWriter::sync_own_files() {
  for (const FileRecord& file : task_.manifest.files()) {
    files_.reopen(partial_ / file.name)->sync();
    task_.progress->advance(1);
  }
}

NodeFiles CheckpointWriter::finish_share() {
  EMBANK_ASSERT(is_complete() && !settings_.leads());
  sync_own_files();
  const Manifest& manifest = task_.manifest;
  NodeFiles share{manifest.id, settings_.node};
  for (std::size_t t = 0; t < manifest.table_count(); ++t)
    share.tables.push_back(manifest.table_at(t).shards);
  if (manifest.dense) share.dense = manifest.dense->files;
  return share;
}

// The lead moves a member's files in, so that a late member cannot touch a published checkpoint.
void CheckpointWriter::take_in(const NodeFiles& share) {
  Manifest& manifest = task_.manifest;
  const Path from =
      folder_ / CheckpointFolder::member_directory_name(manifest.id, manifest.version, share.node);
  const auto move_in = [&](const std::vector<FileRecord>& files) {
    for (const FileRecord& file : files) {
      if (!is_plain_name(file.name)) throw invalid_argument("a share names a file elsewhere");
      try {
        files_.rename(from / file.name, partial_ / file.name);
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::not_found) throw;
        throw Error(error.kind(),
                    concat(error.what(), ". Is [checkpoint] dir shared by all nodes?"));
      }
    }
  };
  for (std::size_t t = 0; t < manifest.table_count(); ++t) {
    for (const StoredShard& shard : share.tables.at(t)) {
      move_in(manifest.table_at(t).shards.emplace_back(shard).files);
    }
  }
  if (!manifest.dense || !dense_changed_) return;
  move_in(share.dense);
  manifest.dense->files.push_back(share.dense.at(0));
}

StoredCheckpoint CheckpointWriter::publish(const Extra& carried) {
  EMBANK_ASSERT(is_complete() && settings_.leads());
  Manifest& manifest = task_.manifest;
  task_.extra.insert(carried.begin(), carried.end());
  add_extra(files_, partial_, manifest, task_.extra);
  sync_own_files();
  for (const auto& each : shares_) take_in(each.second);
  for (std::size_t t = 0; t < manifest.table_count(); ++t) {
    StoredTable& table = manifest.table_at(t);
    // A table with more shards than partitions has empty shards, which a manifest leaves out.
    std::erase_if(table.shards, [](const StoredShard& shard) {
      return shard.first_partition == shard.end_partition;
    });
    // The lead's own shards came first, whichever partitions it holds.
    std::ranges::sort(table.shards, {}, &StoredShard::first_partition);
  }
  return publish_checkpoint(files_, directory_, manifest);
}

}  // namespace embank
