#include "actors/commit/retry_records.h"

#include <utility>

#include "core/kernels/hash.h"
#include "core/model/errors.h"

namespace embank {
namespace {

Outcome promised_abort() {
  return {.refusal = aborted_on_request(), .is_promised = true};
}

// Whether a checkpoint saves this outcome, with its version.
bool took_version(const std::optional<Outcome>& outcome) {
  return outcome && outcome->reply.applied && !outcome->reply.table;
}

}  // namespace

Error aborted_on_request() {
  return {ErrorKind::timeout, "the change was aborted at its client's request"};
}

ClientId RetryRecords::add_client() {
  // Keyed by the epoch, so that an id from before a restart is not someone else's now.
  ClientId id = 0;
  while (id == 0) id = derive_key(epoch_, ++added_);
  admit(id);
  return id;
}

void RetryRecords::admit(ClientId client) {
  if (client == 0 || by_id_.contains(client)) return;
  clients_.push_front({client});
  by_id_[client] = clients_.begin();
  if (clients_.size() > max_clients_) {
    forgot_changes_ = forgot_changes_ || clients_.back().newest > 0;
    by_id_.erase(clients_.back().id);
    clients_.pop_back();
  }
}

void RetryRecords::readmit(ClientId client) {
  if (!forgot_changes_) admit(client);
}

// Only versions and promised aborts are saved. Any other change is safe to decide again when it is
// retried: it did nothing, or was refused, or created a table, which can be repeated.
void RetryRecords::save(Manifest& manifest) const {
  manifest.forgot_clients = forgot_changes_;
  for (auto client = clients_.rbegin(); client != clients_.rend(); ++client) {
    if (client->newest == 0) continue;
    StoredClient& stored = manifest.clients.emplace_back(StoredClient{client->id, client->newest});
    for (const auto& [sequence, outcome] : client->open) {
      stored.open[sequence] =
          took_version(outcome) ? std::optional(outcome->reply.version) : std::nullopt;
      if (outcome && outcome->is_promised) stored.open[sequence] = StoredClient::kAborted;
    }
  }
}

void RetryRecords::restore(const Manifest& manifest) {
  forgot_changes_ = manifest.forgot_clients;
  for (const StoredClient& stored : manifest.clients) {
    admit(stored.id);
    if (stored.id == 0) continue;
    Client& client = *by_id_.at(stored.id);
    client.newest = stored.newest;
    for (const auto& [sequence, version] : stored.open) {
      std::optional<Outcome>& outcome = client.open[sequence];
      if (version == StoredClient::kAborted) {
        outcome = promised_abort();
      } else if (version) {
        outcome.emplace().reply = {.version = *version, .applied = true};
      }
    }
  }
}

void RetryRecords::inherit(const RetryRecords& replaced, Version restored_to) {
  const Error undone(ErrorKind::rolled_back,
                     concat("the store was restored to version ", restored_to,
                            ", which does not have this change"),
                     restored_to, epoch_);
  for (auto old = replaced.clients_.rbegin(); old != replaced.clients_.rend(); ++old) {
    if (old->newest == 0) continue;
    admit(old->id);
    Client& client = *by_id_.at(old->id);
    if (client.newest > old->newest) continue;
    auto restored = std::exchange(client.open, old->open);
    client.newest = old->newest;
    for (auto& [sequence, outcome] : client.open) {
      // The checkpoint may be from an abandoned branch, so only its own records say what it has.
      if (took_version(restored[sequence])) {
        outcome = restored[sequence];
      } else if (outcome && outcome->refusal) {
        if (outcome->refusal->kind() == ErrorKind::rolled_back) outcome->refusal = undone;
      } else if (took_version(outcome) || (outcome && outcome->reply.version > restored_to)) {
        outcome = Outcome{undone};
      } else {
        outcome.reset();
      }
    }
  }
}

std::optional<Outcome> RetryRecords::note_attempt(const ChangeId& id) {
  if (id.client == 0) return std::nullopt;
  const auto known = by_id_.find(id.client);
  if (known == by_id_.end()) {
    return Outcome{Error(ErrorKind::unknown_client,
                         concat("the node does not know client ", id.client, ": call hello"))};
  }
  if (id.sequence == 0 || id.unconfirmed.size() > kMaxUnconfirmed) {
    return Outcome{invalid_argument("sequence numbers start at 1, and at most ", kMaxUnconfirmed,
                                    " may be unconfirmed")};
  }
  clients_.splice(clients_.begin(), clients_, known->second);
  Client& client = *known->second;

  if (id.sequence > client.newest) {
    std::map<std::uint64_t, std::optional<Outcome>> open{{id.sequence, std::nullopt}};
    for (const std::uint64_t earlier : id.unconfirmed) {
      if (earlier > client.newest && earlier < id.sequence) {
        open.try_emplace(earlier);  // That change was overtaken by this one, and may still come.
      } else {
        open.insert(client.open.extract(earlier));
      }
    }
    client.open = std::move(open);
    client.newest = id.sequence;
  }
  const auto record = client.open.find(id.sequence);
  if (record == client.open.end()) {
    return Outcome{Error(ErrorKind::unknown_client,
                         concat("sequence number ", id.sequence,
                                " was confirmed by a later change, so its outcome is gone"))};
  }
  return record->second;
}

std::optional<Outcome>* RetryRecords::record_of(const ChangeId& id) {
  const auto known = by_id_.find(id.client);
  if (known == by_id_.end()) return nullptr;
  const auto record = known->second->open.find(id.sequence);
  return record != known->second->open.end() ? &record->second : nullptr;
}

void RetryRecords::settle(const ChangeId& id, const Outcome& outcome) {
  if (std::optional<Outcome>* const record = record_of(id)) *record = outcome;
}

Outcome RetryRecords::resolve(const ChangeId& id) {
  const std::optional<Outcome> earlier = note_attempt(id);
  if (!earlier) settle(id, promised_abort());
  std::optional<Outcome>* const record = record_of(id);
  if (record == nullptr || !*record) return earlier.value_or(promised_abort());
  Outcome& outcome = record->value();
  outcome.is_promised = outcome.refusal.has_value();
  return outcome;
}

}  // namespace embank
