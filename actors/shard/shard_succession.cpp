// A shard's part in an alter, a rename or a publish. A rewrite waits even for a GPU: it is rare,
// and no later task could run before it ends.
#include "actors/shard/shard.h"

namespace embank {

void Shard::free_expired_rows() {
  constexpr std::size_t kAtOnce = std::size_t{1} << 16;
  Retention* const retention = rows_->retention();
  if (retention == nullptr) return;
  while (retention->sweep(kAtOnce)) {
  }
  reservations_.report(*rows_);
}

Shard::Answer Shard::run(const RewriteTask& task) {
  return Prepared{task.ticket, failure_of([&] {
                    check_intact();
                    free_expired_rows();
                    task.work(rows_);
                  })};
}

Shard::Answer Shard::run(const LendTask& task) {
  return Prepared{task.ticket, failure_of([&] {
                    check_intact();
                    free_expired_rows();
                    task.loan->rows = rows_;
                    task.loan->charge = reservations_.charge();
                    task.loan->generation = generation_;
                    loan_ = task.loan;
                  })};
}

Shard::Answer Shard::dispatch_while_lent(const ShardTask& task) {
  const std::shared_ptr<Loan> loan = loan_;
  const std::lock_guard lock(loan->mutex);
  if (loan->is_taken) {
    // The draft is gone, and only tasks that were sent before that are left. They find no rows.
    loan_ = nullptr;
    abandon_drain();
    rows_ = make_host_row_store(spec_);
    if (spec_.has_retention()) rows_ = with_retention(spec_, make_host_row_store(spec_));
    reservations_.disown_charge();
  } else if (std::holds_alternative<LendTask>(task) || std::holds_alternative<SucceedTask>(task)) {
    // The merge that the rows were lent for was given up.
    loan_ = nullptr;
    loan->rows = nullptr;
    loan->charge = nullptr;
  }
  return dispatch(task);
}

void Shard::run(const SucceedTask& task) {
  spec_ = *task.spec;
  prepared_.clear();
  published_generation_ = 0;
  if (drain_) {
    drain_->is_of_predecessor = true;
  } else {
    removed_ = RemovedIds();
  }
  if (task.rewrite) {
    abandon_drain();
    generation_ = std::max(generation_, task.generation);
    break_on(failure_of([&] {
      check_intact();
      task.rewrite(rows_);
      if (has_checkpoints_) rows_->set_generation(generation_);
    }));
    listen_to_rows();
  }
  reservations_.release_all(*rows_);
}

}  // namespace embank
