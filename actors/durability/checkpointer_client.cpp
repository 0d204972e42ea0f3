#include "actors/durability/checkpointer_client.h"

namespace embank {

BeginTask CheckpointerClient::describe_checkpoint(std::uint64_t id, bool full,
                                                  std::shared_ptr<Progress> progress) const {
  BeginTask task{std::make_shared<Snapshot>(), sequencer_.manifest(), {}, {}, std::move(progress)};
  task.snapshot->full = full;
  task.snapshot->send = [to = checkpointer_](SnapshotPiece piece) { to->post(std::move(piece)); };
  task.manifest.id = id;
  task.manifest.store = node_.identity.store;
  task.manifest.history = node_.identity.history;
  return task;
}

void CheckpointerClient::begin(BeginTask task) {
  using Source = BeginTask::Source;
  const auto mark = [&](Source source, ShardName shard) {
    shards_.mark(shard, {task.snapshot, task.sources.size()}, source);
    task.sources.push_back(std::move(source));
  };
  mark({Source::Kind::dense}, {kDenseTable, 0});
  for (std::size_t t = 0; t < task.manifest.table_count(); ++t) {
    const StoredTable& table = task.manifest.table_at(t);
    for (std::uint32_t shard = 0; shard < table.shards.size(); ++shard) {
      mark({Source::Kind::shard, t, shard}, {table.id, shard});
    }
  }
  const CutTask cut{node_.version(), MarkTask{task.snapshot, task.sources.size()},
                    task.manifest.id};
  if (wal_.is_open()) task.sources.push_back({Source::Kind::log});
  // The log answers its cut unasked, so the checkpointer must have the task first.
  send(std::move(task));
  if (wal_.is_open()) wal_.cut(cut);
}

// The reload may read the log, so it waits for the last write.
void CheckpointerClient::reload(std::shared_ptr<Progress> progress) {
  reload_progress_ = std::move(progress);
  wal_.is_open() ? wal_.close() : on_log_closed();
}

void CheckpointerClient::on_log_closed() {
  ReloadTask task{{node_.settings.tables}, std::move(reload_progress_)};
  for (const TableInfo* table : node_.catalog.tables()) task.layouts.tables.push_back(table->spec);
  shards_.clear();
  send(std::move(task));
}

}  // namespace embank
