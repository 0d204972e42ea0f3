// How the shard of an imported table goes on as the table that create_table asked for.
#include "actors/shard/shard.h"
#include "storage/checkpoint/row_files.h"

namespace embank {
namespace {

void copy_rows(RowStore& from, const TableSpec& from_spec, RowStore& to, const TableSpec& to_spec) {
  ShardUsage usage;
  from.usage(usage);
  finish_work(from);
  to.reserve(usage.rows);
  const std::size_t page = rows_per_chunk(to_spec);
  const auto ids = Array<Id>::uninitialized(page);
  const Rows rows = allocate_rows(from_spec, page, true);
  for (std::size_t first = 0; first < from.row_index_end(); first += page) {
    std::size_t found = 0;
    from.scan(first, std::min(page, from.row_index_end() - first), {},
              {ids.data(), columns_of(rows), &found});
    finish_work(from);
    if (found == 0) continue;
    // Within a kind of optimizer, further slots come last.
    load_rows(to, {{ids.data(), found}}, rows, nullptr);
    finish_work(to);
  }
}

}  // namespace

// This waits even for a GPU. It happens once, and no later task could run before it ends.
void Shard::run(const std::shared_ptr<const SucceedTask>& task) {
  if (has_checkpoints_) task->rows->set_generation(generation_);
  const std::optional<Error> failure = failure_of([&] {
    check_intact();
    copy_rows(*rows_, spec_, *task->rows, task->spec);
    if (Retention* const retention = task->rows->retention()) {
      retention->resume(task->clock);
      retention->finish();
    }
  });
  break_on(failure);
  spec_ = task->spec;
  rows_ = task->rows;
  prepared_.clear();
  listen_to_rows();
  reservations_.release_all(*rows_);
  applied_ = 0;
}

}  // namespace embank
