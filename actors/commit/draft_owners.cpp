#include "actors/commit/draft_owners.h"

#include <utility>

namespace embank {

void DraftOwners::open_epoch() {
  owners_.clear();
  resumed_.clear();
  const History& history = node_.identity.history;
  const auto restore = std::ranges::find(history.epochs, history.last_restore(), &Epoch::id);
  for (const auto& [id, draft] : node_.catalog.drafts()) {
    // A draft that a restore has brought back is of a copy that ended long ago, one way or another.
    const bool is_restored = restore != history.epochs.end() && draft.changed_at <= restore->start;
    owners_[id].patience = is_restored ? Clock::duration() : kTimeAfterStart;
    owners_[id].is_unclaimed = !is_restored;
  }
}

void DraftOwners::note(TableId table, const CallState& call) {
  if (!node_.catalog.drafts().contains(table)) return;
  const std::uint64_t client = call.author.client;
  Owner& named = owners_[table];
  named.client = client;
  if (std::exchange(named.is_unclaimed, false) && client != 0) resumed_[client] = table;
  const auto resumed = resumed_.find(client);
  for (auto& [id, owner] : owners_) {
    if (id == table || (client != 0 && owner.client == client)) {
      owner.presence.note(call);
      owner.patience = kTimeToReconnect;
      owner.missed_since.reset();
    } else if (owner.is_unclaimed && resumed != resumed_.end() && id < resumed->second) {
      // A start forgets whose drafts are whose. This one may be that client's, so it stays for as
      // long as the copy goes on, and no longer.
      owner.missed_since.reset();
    }
  }
}

std::vector<TableRef> DraftOwners::take_orphans(Clock::time_point now, bool serves) {
  constexpr auto kBetweenLooks = std::chrono::milliseconds(250);
  const std::map<TableId, Catalog::Entry>& drafts = node_.catalog.drafts();
  std::erase_if(owners_, [&](const auto& each) { return !drafts.contains(each.first); });
  next_look_ = now + kBetweenLooks;
  std::vector<TableRef> orphans;
  for (auto& [id, owner] : owners_) {
    if (!serves || owner.presence.is_there(now)) {
      owner.missed_since.reset();
      continue;
    }
    owner.missed_since = owner.missed_since.value_or(now);
    if (now - *owner.missed_since < owner.patience) continue;
    orphans.push_back(drafts.at(id).info.ref());
    owner.patience = kTimeToReconnect;
    owner.missed_since = now;
  }
  return orphans;
}

Clock::time_point DraftOwners::next_deadline() const {
  return owners_.empty() || node_.is_stopping() ? Clock::time_point::max() : next_look_;
}

}  // namespace embank
