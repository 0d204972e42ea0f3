#include "client/session/usage_record.h"

#include <utility>

namespace embank {

void UsageRecord::note_commit(const Change& change, const ChangeReply& reply) {
  if (change.kind() == ChangeKind::push) {
    pushed_at_ = reply.version;
    for (const TablePart& part : change.tables()) {
      Use& use = tables_[part.table.name];
      use.was_pushed_to = true;
      ++use.changes;
    }
    if (!change.dense().empty()) tables_[""].was_pushed_to = true;
  } else if (!change.tables().empty()) {
    // An assign to a draft is no use of the table that has its name.
    const auto used = tables_.find(change.tables().front().table.name);
    if (used != tables_.end()) ++used->second.changes;
  } else if (const auto* const publish = change.as<PublishDrafts>()) {
    for (const Publication& each : publish->drafts) ++tables_[each.draft.name].changes;
  } else if (change.kind() == ChangeKind::init_dense || change.kind() == ChangeKind::assign_dense) {
    tables_[""].was_created |= reply.applied && change.kind() == ChangeKind::init_dense;
  } else if (const auto* const create = change.as<CreateTable>()) {
    // An imported table takes a version too when it gets its spec, but keeps its origin.
    const bool is_new = reply.applied && reply.table && reply.table->origin == reply.table->id;
    tables_[create->spec.name].was_created |= is_new && !create->is_draft;
    if (!std::exchange(has_lost_pushes_, false)) return;
    // The program starts over, so the pushes that the store still has are those of an earlier run.
    pushed_at_ = 0;
    for (auto& [name, use] : tables_) use.was_pushed_to = false;
  }
}

Usage UsageRecord::usage() const {
  Usage usage{.has_lost_pushes = has_lost_pushes_};
  usage.tables.reserve(tables_.size());
  for (const auto& [name, use] : tables_)
    usage.tables.push_back({name, use.was_pushed_to, use.was_created, use.changes});
  return usage;
}

}  // namespace embank
