#include "actors/shard/shard_set.h"

#include "actors/runtime.h"

namespace embank {

template <class Machine, class Task>
void ShardSet::spawn(Entry<Machine, Task>& entry) {
  if (runtime_ == nullptr) return;
  entry.applied = entry.machine->applied();
  entry.mailbox = runtime_->spawn(std::exchange(entry.machine, nullptr));
}

void ShardSet::add_table(TableId table, std::vector<std::shared_ptr<Shard>> shards) {
  for (std::shared_ptr<Shard>& shard : shards) {
    auto& entry = tables_[table].emplace_back();
    entry.machine = std::move(shard);
    spawn(entry);
  }
}

void ShardSet::start(Runtime& runtime) {
  runtime_ = &runtime;
  for (auto& table : tables_) {
    for (auto& entry : table.second) spawn(entry);
  }
  spawn(dense_);
}

void ShardSet::clear() {
  rewriter_.reset();
  tables_.clear();
  dense_ = {};
}

void ShardSet::prepare(ChangePlan plan) {
  for (ChangePlan::ShardPart& part : plan.shard_parts) {
    tables_.at(part.table).at(part.shard).send(std::move(part.task));
  }
  if (plan.dense_part) dense_.send(std::move(*plan.dense_part));
}

void ShardSet::prepare(const RewriteOrder& order) {
  rewriter_.emplace(*context_, order);
  advance_rewriter();
}

bool ShardSet::on_prepared(const Prepared& prepared) {
  if (!rewriter_ || !rewriter_->on_prepared(prepared)) return false;
  advance_rewriter();
  return true;
}

void ShardSet::advance_rewriter() {
  for (auto tasks = rewriter_->next_tasks(); !tasks.empty(); tasks = rewriter_->next_tasks()) {
    for (auto& [table, shard, task] : tasks) {
      if (const auto answer = tables_.at(table).at(shard).hand(std::move(task)))
        rewriter_->on_prepared(*answer);
    }
  }
}

const std::optional<RewriteVote>& ShardSet::rewrite_vote() const {
  static constinit const std::optional<RewriteVote> none;
  return rewriter_ ? rewriter_->vote() : none;
}

void ShardSet::apply(const Commit& commit, TicketsByShard prepared) {
  if (changes_tables(commit.kind)) return change_tables(commit);
  if (commit.dense_optimizer) {
    // Imported parameters keep their values, so those that the change brought are not used.
    for (const Ticket ticket : prepared[{kDenseTable, 0}]) dense_.send(DiscardTask{ticket});
    dense_.applied = commit.version;
    return dense_.send(SetOptimizerTask{*commit.dense_optimizer, commit.version});
  }
  // Rows that can expire grow older with each step, even on a shard that has no part in it.
  for (const auto& [table, clock] : commit.clocks) {
    for (std::uint32_t shard = 0; shard < clock.shards_to_tell; ++shard) {
      prepared.try_emplace({table, shard});
    }
  }
  for (auto& [shard, tickets] : prepared) {
    ApplyTask task = commit.task_for(shard.first, std::move(tickets));
    const auto apply_on = [&](auto& entry) {
      entry.applied = commit.version;
      entry.send(std::move(task));
    };
    shard.first == kDenseTable ? apply_on(dense_)
                               : apply_on(tables_.at(shard.first).at(shard.second));
  }
}

void ShardSet::change_tables(const Commit& commit) {
  // These go first, so that a merge finds the memory free that its draft needed besides rows.
  for (const TableId table : commit.dropped) tables_.erase(table);
  for (const Succession& succession : commit.successions) succeed(succession);
  rewriter_.reset();
  if (!commit.created) return;
  const TableInfo& table = *commit.created;
  for (const Device device : table.devices) {
    add_table(table.id,
              {context_->make_shard(table.spec, context_->make_rows(table.spec, device))});
  }
}

void ShardSet::succeed(const Succession& succession) {
  const auto spec = std::make_shared<const TableSpec>(succession.table->spec);
  auto heirs = std::move(tables_.extract(succession.predecessor).mapped());
  for (std::uint32_t shard = 0; shard < heirs.size(); ++shard) {
    SucceedTask task{spec};
    if (succession.is_rewrite) rewriter_.value().hand_over(succession.predecessor, shard, task);
    heirs[shard].send(std::move(task));
  }
  tables_[succession.table->id] = std::move(heirs);
}

void ShardSet::send_for(CallState& call, TableId table, std::uint32_t shard, ShardTask task) {
  call.add_parts(1);
  try {
    send({table, shard}, std::move(task));
  } catch (...) {
    call.finish_part();
    throw;
  }
}

void ShardSet::send_for(CallState& call, DenseTask task) {
  call.add_parts(1);
  dense_.send(std::move(task));
}

void ShardSet::discard(ShardName shard, Ticket ticket) {
  if (shard.first == kDenseTable) return dense_.send(DiscardTask{ticket});
  if (tables_.contains(shard.first)) send(shard, DiscardTask{ticket});
}

void ShardSet::mark(ShardName shard, const MarkTask& marker, BeginTask::Source& source) {
  const auto connect = [&](auto& entry) {
    entry.send(marker);
    source.applied = entry.applied;
    const auto post = [mailbox = entry.mailbox](auto task) { mailbox->post(std::move(task)); };
    source.drain = post;
    source.settle = post;
  };
  shard.first == kDenseTable ? connect(dense_) : connect(tables_.at(shard.first).at(shard.second));
}

void ShardSet::settle(bool published) {
  dense_.send(SettleTask{published});
  for (auto& table : tables_) {
    for (auto& entry : table.second) entry.send(SettleTask{published});
  }
}

}  // namespace embank
