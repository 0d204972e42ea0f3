#include "actors/commit/sequencer.h"

#include <algorithm>
#include <utility>

namespace embank {
namespace {

constexpr std::uint64_t kRememberedSteps = 16384;
constexpr std::uint64_t kLatestClock = std::uint64_t{1} << 63;

Outcome applied_at(Version version, std::shared_ptr<const TableInfo> table = nullptr) {
  return {.reply = {.version = version, .applied = true, .table = std::move(table)}};
}

// Client ids are drawn anew in each epoch, so no other change has this key, in any store. One push
// may change two tables that had the same mark.
std::uint64_t key_of(const ChangeId& change, const TableInfo& table) {
  return derive_key(derive_key(change.client, change.sequence), table.id);
}

void note_clock(Commit& commit, const TableInfo& table, bool has_moved) {
  if (!table.spec.has_retention()) return;
  commit.clocks[table.id] = {table.clock,
                             table.spec.ttl_steps && has_moved ? table.spec.shards.value() : 0};
}

StoredTable as_stored(const Catalog::Entry& entry) {
  const TableInfo& table = entry.info;
  return {table.id,        table.spec,    entry.shards_asked,
          table.steps,     entry.history, std::vector<StoredShard>(table.devices.size()),
          table.clock,     table.origin,  entry.changed_at,
          entry.draft_key, table.mark,    table.provenance};
}

}  // namespace

ApplyTask Commit::task_for(TableId owner, std::vector<Ticket> prepared) const {
  const auto time = clocks.find(owner);
  ApplyTask task{std::move(prepared), {}, version, time != clocks.end() ? time->second.clock : 0};
  if (kind != ChangeKind::push) return task;
  const auto found = std::ranges::lower_bound(steps, owner, {}, &TableSteps::value_type::first);
  if (found == steps.end() || found->first != owner) {
    throw invalid_argument("version ", version, " has no step for a table that it changes");
  }
  task.step = found->second;
  return task;
}

Decisions Sequencer::propose(Proposal proposal) {
  if (std::optional<Outcome> earlier = records_.note_attempt(proposal.id)) {
    decisions_.outcomes.emplace_back(proposal.ticket, std::move(*earlier));
  } else if (Attempt* const first = rounds_.find(proposal.id)) {
    first->retries.push_back(proposal.ticket);
  } else if (proposal.unrecorded && !proposal.refusal) {
    decisions_.outcomes.emplace_back(proposal.ticket, Outcome{proposal.unrecorded});
  } else {
    Attempt attempt{std::move(proposal)};
    try {
      decide(attempt);
    } catch (const Error& refusal) {
      settle(attempt, {refusal});
    }
  }
  return take_decisions();
}

// Whatever this throws, it throws before anything has changed.
void Sequencer::decide(Attempt& attempt) {
  const Proposal& proposal = attempt.proposal;
  if (proposal.refusal) throw Error(*proposal.refusal);
  if (changes_tables(proposal.kind)) return change_tables(attempt);
  // A change that does nothing needs no log, so a worker's script can start while the disk is full.
  const bool does_nothing =
      proposal.kind == ChangeKind::init_dense && catalog_.has_dense() && !catalog_.dense().imported;
  if (proposal.unlogged && !does_nothing) throw Error(*proposal.unlogged);
  switch (proposal.kind) {
    case ChangeKind::push:
      return push(attempt);
    case ChangeKind::assign:
    case ChangeKind::remove:
      return set_rows(attempt);
    default:
      return set_dense(attempt);
  }
}

Commit& Sequencer::commit(const Attempt& attempt, Version at_least) {
  catalog_.version = std::max(catalog_.version + 1, at_least);
  return decisions_.commits.emplace_back(
      Commit{catalog_.version, attempt.proposal.kind, {attempt.proposal.ticket}});
}

void Sequencer::set_rows(const Attempt& attempt) {
  Catalog::Entry& entry = catalog_.draft_or_table(attempt.proposal.touches.at(0).table);
  TableInfo& table = entry.info;
  const std::uint64_t steps = attempt.proposal.steps.value_or(table.steps);
  const std::uint64_t aging = steps - std::min(steps, table.steps);
  if (aging > 0 && table.clock + aging > kLatestClock) {
    throw table_error(table.spec.name, "its rows cannot age by more than 2^63 steps in all");
  }
  table.clock = table.spec.has_retention() ? table.clock + aging : steps;
  table.steps = steps;
  // With retention, an assign may also remove rows, and which ones depends on more than the mark.
  const std::uint64_t digest = table.spec.has_retention() ? 0 : attempt.proposal.digest;
  if (attempt.proposal.digest != kDigestOfNoRows || (table.spec.ttl_steps && aging > 0))
    table.mark = mark_after(table.mark, digest != 0 ? digest : key_of(attempt.proposal.id, table));
  note_clock(commit(attempt), table, aging > 0);
  entry.changed_at = catalog_.version;
  settle(attempt, applied_at(catalog_.version));
}

void Sequencer::change_tables(const Attempt& attempt) {
  const Proposal& proposal = attempt.proposal;
  TablePlan plan = plan_table_change(*proposal.operation, proposal.id, catalog_);
  if (plan.found) {
    return settle(attempt, {.reply = {.version = catalog_.version, .table = plan.found}});
  }
  if (proposal.unlogged) throw Error(*proposal.unlogged);

  Commit& made = commit(attempt);
  const auto add = [&](Catalog::Entry entry, bool is_draft) {
    entry.changed_at = made.version;
    return std::make_shared<const TableInfo>(catalog_.add(std::move(entry), is_draft).info);
  };
  if (plan.provenance)
    catalog_.entry_with_id(plan.provenance->first).info.provenance = plan.provenance->second;
  made.dropped = std::move(plan.dropped);
  for (const TableId table : made.dropped) catalog_.remove(table);
  for (TablePlan::Heir& heir : plan.heirs) {
    catalog_.remove(heir.predecessor);
    made.successions.push_back(
        {heir.predecessor, add(std::move(heir.entry), false), heir.is_rewrite});
  }
  std::shared_ptr<const TableInfo> answer;
  if (const auto* const create = std::get_if<CreateTable>(proposal.operation.get())) {
    if (plan.created) {
      made.created = add(std::move(*plan.created), create->is_draft);
      catalog_.note_dealt(made.created->spec.shards.value(), create->placement.devices);
    }
    answer = made.created ? made.created : made.successions.front().table;
  }
  settle(attempt, applied_at(made.version, std::move(answer)));
  release_pushes_to_lost_tables(made);
}

// A waiting push cannot join a round once one of its tables has another id, or is gone. In the
// first case nothing is recorded, so that its client can send it again.
void Sequencer::release_pushes_to_lost_tables(const Commit& commit) {
  rounds_.remove_if([&](const Attempt& attempt) {
    const std::optional<Error> refusal = failure_of([&] {
      for (const Touch& touch : attempt.proposal.touches) catalog_.entry(touch.table);
    });
    if (!refusal) return false;
    const auto has_heir = [&](const Touch& touch) {
      return std::ranges::any_of(commit.successions, [&](const Succession& each) {
        return each.table->spec.name == touch.table.name;
      });
    };
    if (std::ranges::any_of(attempt.proposal.touches, has_heir)) {
      announce(attempt, {Error(ErrorKind::busy, refusal->what())});
    } else {
      settle(attempt, {refusal});
    }
    return true;
  });
}

void Sequencer::set_dense(const Attempt& attempt) {
  const Proposal& proposal = attempt.proposal;
  const auto* const init = std::get_if<InitDense>(proposal.operation.get());
  if (init != nullptr) {
    if (catalog_.has_dense() && std::exchange(catalog_.dense().imported, false)) {
      catalog_.entry(TableRef{"", kDenseTable}).info.spec.optimizer = init->optimizer;
      commit(attempt).dense_optimizer = init->optimizer;
      catalog_.dense().changed_at = catalog_.version;
    }
    if (catalog_.has_dense()) return settle(attempt, {.reply = {.version = catalog_.version}});
    catalog_.add_dense(init->optimizer);
  }
  for (const auto& [name, shape] : proposal.dense) catalog_.check_dense_shape(name, shape);
  for (const auto& [name, shape] : proposal.dense) catalog_.dense().shapes[name] = shape;
  commit(attempt, init != nullptr ? init->min_version : 0);
  catalog_.dense().changed_at = catalog_.version;
  settle(attempt, applied_at(catalog_.version));
}

std::uint64_t Sequencer::checked_staleness(const Proposal& push) const {
  std::uint64_t staleness = 0;
  for (const Touch& touch : push.touches) {
    const StepHistory& history = catalog_.entry(touch.table).history;
    if (!touch.step.base_version) continue;
    const Version base = *touch.step.base_version;
    if (base > catalog_.version) {
      throw invalid_argument(describe_table(touch.table), ": base_version ", base,
                             " lies ahead of the store, which is at version ", catalog_.version);
    }
    const std::uint64_t steps = history.steps_since(base);
    if (settings_.max_staleness && steps > *settings_.max_staleness) {
      throw Error(ErrorKind::stale_push,
                  concat("the push is stale: ", describe_table(touch.table), " took ", steps,
                         steps == 1 ? " step" : " steps", " since version ", base,
                         ", and max_staleness is ", *settings_.max_staleness,
                         ". The store is at version ", catalog_.version, ": pull again"));
    }
    staleness = std::max(staleness, steps);
  }
  return staleness;
}

double Sequencer::lr_of(const Touch& touch) const {
  return touch.step.lr.value_or(catalog_.entry(touch.table).info.spec.optimizer.lr);
}

std::uint64_t Sequencer::take_step(Catalog::Entry& table, const ChangeId& change) {
  table.history.record(catalog_.version,
                       std::max(kRememberedSteps, settings_.max_staleness.value_or(0) + 1));
  if (table.info.id == kDenseTable) catalog_.dense().changed_at = catalog_.version;
  table.changed_at = catalog_.version;
  table.info.mark = mark_after(table.info.mark, key_of(change, table.info));
  ++table.info.steps;
  ++table.info.clock;
  note_clock(decisions_.commits.back(), table.info, true);
  return table.info.steps;
}

// A push's steps come from the log, since the settings that decided them may have changed.
Commit Sequencer::replay(const Decision& decision, const Proposal& proposal) {
  const auto& [version, changes, steps, parts, commit_request, moved] = decision;
  for (const ChangeId& id : changes) {
    records_.admit(id.client);
    records_.note_attempt(id);
  }
  Attempt first{proposal};
  first.proposal.id = changes.front();
  bool fits = true;
  if (proposal.kind == ChangeKind::push) {
    commit(first).steps = steps;
    for (const auto& [table, step] : steps) {
      fits = take_step(catalog_.entry_with_id(table), changes.front()) == step.number && fits;
    }
    for (const ChangeId& id : changes) records_.settle(id, applied_at(catalog_.version));
  } else {
    decide(first);
  }
  Decisions decisions = take_decisions();
  if (!fits || decisions.commits.size() != 1 || catalog_.version != version) {
    throw invalid_argument("version ", version, " does not follow from what comes before it");
  }
  return std::move(decisions.commits.front());
}

void Sequencer::commit_pushes(std::span<const Attempt> attempts) {
  const std::uint64_t staleness = checked_staleness(attempts.front().proposal);
  const auto damping = static_cast<double>(
      settings_.staleness_modulation ? std::max<std::uint64_t>(staleness, 1) : 1);

  const auto ranks = static_cast<std::uint32_t>(attempts.size());
  Commit& round = commit(attempts.front());
  Outcome outcome = applied_at(round.version);
  outcome.reply.staleness = staleness;  // A round reports the staleness of its first rank.
  round.tickets.clear();
  round.steps.reserve(attempts.front().proposal.touches.size());
  for (const Attempt& attempt : attempts) {
    round.tickets.push_back(attempt.proposal.ticket);
    for (const Touch& touch : attempt.proposal.touches) {
      Catalog::Entry& table = catalog_.entry_with_id(touch.table.id);
      const bool by_earlier_rank = ranks > 1 && table.history.steps_since(round.version - 1) > 0;
      if (by_earlier_rank) continue;
      const double lr = touch.step.lr.value_or(table.info.spec.optimizer.lr);
      round.steps.emplace_back(
          touch.table.id, Step{take_step(table, attempts.front().proposal.id), lr / damping, ranks,
                               touch.step.hyperparameters});
    }
    settle(attempt, outcome);
  }
  std::ranges::sort(round.steps, {}, &TableSteps::value_type::first);
}

void Sequencer::push(Attempt& attempt) {
  const Proposal& push = attempt.proposal;
  if (push.round) check_round(*push.round, settings_);
  const std::optional<Round> round = settings_.round_for(push.round, push.rank);
  if (!round) return commit_pushes({&attempt, 1});
  if (round->rank >= round->size) {
    throw invalid_argument("with grads_to_wait = ", round->size, " a push needs a rank from 0 to ",
                           round->size - 1, ", and this client has ",
                           push.rank ? concat("rank ", *push.rank) : "none",
                           ": pass rank to connect()");
  }
  checked_staleness(push);
  rounds_.add(*round, attempt);
}

void Sequencer::check_lr_agrees(const Proposal& push, std::uint32_t rank,
                                const Rounds::Open& round) const {
  for (const Touch& touch : push.touches) {
    // The ranks in the round agree already, so it is enough to compare with one of them.
    for (const auto& [other_rank, other] : round) {
      const std::vector<Touch>& others = other.proposal.touches;
      const auto same = std::find_if(others.begin(), others.end(), [&](const Touch& candidate) {
        return candidate.table.id == touch.table.id;
      });
      if (same == others.end()) continue;
      if (const auto option =
              first_difference(touch.step.hyperparameters, same->step.hyperparameters,
                               catalog_.entry(touch.table).info.spec.optimizer)) {
        throw invalid_argument(describe_table(touch.table), ": ranks ", rank, " and ", other_rank,
                               " differ in ", *option);
      }
      if (lr_of(*same) == lr_of(touch)) break;
      throw invalid_argument(describe_table(touch.table), ": lr differs between ranks: rank ", rank,
                             " has ", lr_of(touch), " and rank ", other_rank, " has ",
                             lr_of(*same));
    }
  }
}

void Sequencer::advance_rounds() {
  const auto may_join = [&](const Attempt& push, std::uint32_t rank, const Rounds::Open& round) {
    const std::optional<Error> refusal = failure_of([&] {
      checked_staleness(push.proposal);
      check_lr_agrees(push.proposal, rank, round);
    });
    if (refusal) settle(push, {refusal});
    return !refusal;
  };
  rounds_.advance(may_join, [&](std::span<const Attempt> round) {
    // Pushes from outside the round may have made it stale while it waited. All its ranks are then
    // refused, so that they stay in step.
    const std::optional<Error> stale = failure_of([&] {
      for (const Attempt& attempt : round) checked_staleness(attempt.proposal);
    });
    if (!stale) return commit_pushes(round);
    for (const Attempt& attempt : round) settle(attempt, {stale});
  });
}

// `reason` gives the error that ends a waiting push, or nothing to let it wait on.
void Sequencer::withdraw_if(const auto& reason) {
  rounds_.remove_if([&](const Attempt& attempt) {
    const std::optional<Error> refusal = reason(attempt.proposal);
    if (refusal) settle(attempt, {refusal});
    return refusal.has_value();
  });
}

Decisions Sequencer::drop_orphans(const std::function<bool(Ticket)>& caller_is_gone) {
  rounds_.remove_if([&](const Attempt& attempt) {
    const bool orphan = caller_is_gone(attempt.proposal.ticket) &&
                        std::all_of(attempt.retries.begin(), attempt.retries.end(), caller_is_gone);
    if (orphan) announce(attempt, {Error(ErrorKind::unavailable, "the caller is gone")});
    return orphan;
  });
  return take_decisions();
}

Decisions Sequencer::send_back(const std::function<bool(Ticket)>& is_outdated, const Error& error) {
  rounds_.remove_if([&](const Attempt& attempt) {
    if (!is_outdated(attempt.proposal.ticket)) return false;
    announce(attempt, {error});
    return true;
  });
  return take_decisions();
}

Decisions Sequencer::resolve(Ticket ticket, const ChangeId& id) {
  withdraw_if([&](const Proposal& push) {
    return push.id.names_same_change(id) ? std::optional(aborted_on_request()) : std::nullopt;
  });
  decisions_.outcomes.emplace_back(ticket, records_.resolve(id));
  return take_decisions();
}

void Sequencer::replay_abort(const ChangeId& id) {
  records_.admit(id.client);
  records_.resolve(id);
}

Decisions Sequencer::expire(Clock::time_point now) {
  if (rounds_.next_deadline() > now) return take_decisions();
  rounds_.expire(now, [&](const Attempt& attempt, const Error& late) { settle(attempt, {late}); });
  return take_decisions();
}

Decisions Sequencer::withdraw_all(const Error& reason) {
  withdraw_if([&](const Proposal&) { return std::optional(reason); });
  return take_decisions();
}

void Sequencer::settle(const Attempt& attempt, const Outcome& outcome) {
  records_.settle(attempt.proposal.id, outcome);
  announce(attempt, outcome);
}

void Sequencer::announce(const Attempt& attempt, const Outcome& outcome) {
  decisions_.outcomes.emplace_back(attempt.proposal.ticket, outcome);
  for (const Ticket retry : attempt.retries) decisions_.outcomes.emplace_back(retry, outcome);
}

Decisions Sequencer::take_decisions() {
  if (!rounds_.empty()) advance_rounds();
  return std::exchange(decisions_, {});
}

Manifest Sequencer::manifest() const {
  Manifest manifest;
  manifest.version = catalog_.version;
  manifest.last_table_id = catalog_.last_id;
  for (const TableInfo* table : catalog_.tables())
    manifest.tables.push_back(as_stored(catalog_.entry(table->ref())));
  for (const auto& each : catalog_.drafts()) manifest.drafts.push_back(as_stored(each.second));
  if (catalog_.has_dense()) {
    const Catalog::Entry& entry = catalog_.dense_entry();
    manifest.dense = StoredDense{entry.info.spec.optimizer, entry.info.steps, entry.history,
                                 catalog_.dense().changed_at};
    manifest.dense->imported = catalog_.dense().imported;
    for (const auto& [name, shape] : catalog_.dense().shapes) {
      manifest.dense->parameters.push_back({name, shape});
    }
  }
  records_.save(manifest);
  return manifest;
}

void Sequencer::restore(const Manifest& manifest) {
  catalog_.version = manifest.version;
  catalog_.last_id = manifest.last_table_id;
  records_.restore(manifest);
  if (!manifest.dense) return;
  catalog_.add_dense(manifest.dense->optimizer);
  Catalog::Entry& entry = catalog_.entry(TableRef{"", kDenseTable});
  entry.info.steps = manifest.dense->steps;
  entry.history = manifest.dense->recent_steps;
  catalog_.dense().changed_at = manifest.dense->changed_at;
  catalog_.dense().imported = manifest.dense->imported;
  for (const auto& [name, shape] : manifest.dense->parameters)
    catalog_.dense().shapes[name] = shape;
}

const TableInfo& Sequencer::restore_table(const StoredTable& stored, TableSpec spec,
                                          const std::vector<Device>& devices, bool shards_asked,
                                          bool is_draft) {
  const std::uint32_t shards = spec.shards.value();
  TableInfo table{stored.id,    std::move(spec), stored.steps,
                  {},           stored.origin,   catalog_.deal(shards, devices),
                  stored.clock, stored.mark,     stored.provenance};
  catalog_.note_dealt(shards, devices);
  Catalog::Entry entry{std::move(table), stored.recent_steps, shards_asked, stored.changed_at,
                       stored.draft_key};
  return catalog_.add(std::move(entry), is_draft).info;
}

}  // namespace embank
