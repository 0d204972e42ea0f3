#include "tests/actors/tables/timeline.h"

#include <doctest/doctest.h>

#include "storage/checkpoint/checkpoint_table.h"

namespace embank::testing {

void Timeline::open_epoch(const History& history) {
  const Version start = history.epochs.back().start;
  Span span{{empty_}, epoch_, start};
  span.is_restore = std::exchange(last_restore_, history.last_restore()) != history.last_restore();
  REQUIRE((may_restore_ || !span.is_restore));
  const auto maker = std::find_if(history.epochs.rbegin(), history.epochs.rend(),
                                  [&](const Epoch& each) { return each.start < start; });
  if (maker != history.epochs.rend()) span.states = epochs_.at(maker->id).states;
  REQUIRE(span.states.size() > start);
  span.states.resize(start + 1);
  if (span.is_restore && !may_force_)
    check_guard(*epochs_.at(epoch_).states.back(), *span.states.back());
  epoch_ = history.current();
  REQUIRE(epochs_.emplace(epoch_, std::move(span)).second);
  new_drafts_.clear();
}

// A lead that was restarted knows of a program only from its next call, so only the deeds of its
// own epoch are sure to be guarded.
void Timeline::check_guard(const State& from, const State& to) const {
  for (const auto& [deed, stamp] : from.deeds) {
    if (to.deeds.contains(deed) || stamp.epoch != epoch_ || doers_[deed].is_restorer) continue;
    INFO("a restore undid version ", stamp.version);
    REQUIRE(doers_[deed].program.expired());
  }
}

void Timeline::check_is_orphan(TableId draft) const {
  const auto made = new_drafts_.find(draft);
  REQUIRE((made == new_drafts_.end() || doers_[made->second].program.expired()));
}

void Timeline::decide(const Decision& decision) {
  INFO("version ", decision.version);
  std::vector<std::shared_ptr<const State>>& states = epochs_.at(epoch_).states;
  REQUIRE(decision.version == states.size());
  const auto next = std::make_shared<State>(*states.back());
  states.push_back(next);
  if (decision.changes.front().client == 0) {
    const Change& own = decision.commit_request.value();
    check_is_orphan(std::get<DropTable>(own.operation).draft);
    ++orphans_dropped_;
    return next->model.apply({&own});
  }
  std::vector<const Change*> changes;
  Deed last = 0;
  for (const ChangeId& id : decision.changes) {
    const auto& [deed, change] = attempts_.at({id.client, id.sequence});
    changes.push_back(&change);
    // A checkpoint keeps no record of a create_table, which is safe to repeat.
    const bool is_new = next->deeds.insert_or_assign(deed, Stamp{epoch_, decision.version}).second;
    REQUIRE((is_new || change.kind() == ChangeKind::create_table));
    last = deed;
  }
  next->model.apply(changes);
  if (const auto* const create = changes.front()->as<CreateTable>(); create && create->is_draft)
    new_drafts_[next->model.drafts().rbegin()->first] = last;
}

Timeline::Deed Timeline::begin(Program program, bool by_restorer) {
  doers_.push_back({std::move(program), by_restorer});
  return doers_.size() - 1;
}

void Timeline::note_attempt(Deed deed, const Change& change) {
  attempts_[{change.id.client, change.id.sequence}] = {deed, change};
}

void Timeline::acknowledge(Deed deed, const ChangeReply& reply) {
  const State& state = seen({reply.stamp.epoch, reply.version});
  if (!reply.applied) return;
  REQUIRE(state.deeds.contains(deed));
  REQUIRE(state.deeds.at(deed).version == reply.version);
}

void Timeline::allow_restores(bool force) {
  may_restore_ = true;
  may_force_ = may_force_ || force;
}

const Timeline::State& Timeline::seen(Stamp stamp) {
  Span& span = epochs_.at(stamp.epoch);
  span.seen = std::max(span.seen, stamp.version);
  return at(stamp);
}

const Timeline::State* Timeline::abandoned_by(std::uint64_t epoch) const {
  const Span& span = epochs_.at(epoch);
  return span.is_restore ? epochs_.at(span.previous).states.back().get() : nullptr;
}

void Timeline::check_checkpoint(const std::shared_ptr<FileSystem>& files,
                                const StoredCheckpoint& checkpoint) {
  INFO("checkpoint ", checkpoint.directory.string());
  const CheckpointChain chain(files, checkpoint.directory);
  const Manifest& manifest = chain.newest().manifest;
  const TableModel& model = at(manifest.stamp()).model;
  REQUIRE(manifest.tables.size() == model.tables().size());
  REQUIRE(manifest.drafts.size() == model.drafts().size());
  for (std::size_t i = 0; i < manifest.table_count(); ++i) {
    const StoredTable& stored = manifest.table_at(i);
    const ModelTable& expected =
        i < manifest.tables.size() ? model.table({stored.spec.name}) : model.drafts().at(stored.id);
    expected.check_info(
        {stored.id, stored.spec, stored.steps, {}, stored.origin, {}, stored.clock});
    const std::vector<Id> ids = ModelTable::ids_for(stored.spec);
    const Rows rows = allocate_rows(stored.spec, ids.size(), true);
    std::vector<std::uint8_t> present(ids.size());
    CheckpointTable table(chain, stored);
    table.read(ids, rows);
    table.contains(ids, present.data());
    expected.check_rows(ids, rows);
    expected.check_present(ids, present.data());
    // Tables with one mark give the same rows, in any checkpoint of any timeline.
    for (std::size_t row = 0; row < ids.size(); ++row) {
      const auto first = marked_rows_.try_emplace({stored.mark, ids[row]}, rows.rows[row]).first;
      REQUIRE(first->second == rows.rows[row]);
    }
  }
}

void Timeline::check_promises() const {
  for (const auto& [id, span] : epochs_) {
    if (span.is_restore || span.previous == 0) continue;
    const Span& previous = epochs_.at(span.previous);
    REQUIRE(span.start >= std::max(previous.seen, previous.start));
    REQUIRE((span.states[span.start] == previous.states.at(span.start)));
  }
  for (const auto& [deed, stamp] : epochs_.at(epoch_).states.back()->deeds) {
    INFO("version ", stamp.version);
    REQUIRE_FALSE(refused_.contains(deed));
  }
}

}  // namespace embank::testing
