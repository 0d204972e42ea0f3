#pragma once

#include <list>
#include <map>
#include <unordered_map>

#include "storage/checkpoint/manifest.h"

namespace embank {

// How a change ended: with a refusal, or else with a reply.
struct Outcome {
  std::optional<Error> refusal;
  ChangeReply reply;
  bool is_promised = false;  // A client was told that the change will never be applied.
};

Error aborted_on_request();

// Remembers the outcome of each change until its client confirms it, so that a retried change is
// applied once. Beyond `max_clients`, the client that was silent longest is forgotten.
class RetryRecords {
 public:
  static constexpr std::size_t kMaxClients = 65536;

  explicit RetryRecords(std::uint64_t epoch, std::size_t max_clients = kMaxClients)
      : epoch_(epoch), max_clients_(max_clients) {}

  ClientId add_client();

  // Records an attempt, and drops the outcomes that it confirms. Returns the change's outcome if it
  // has one, or a refusal if the client is unknown or has already confirmed this change.
  std::optional<Outcome> note_attempt(const ChangeId& id);
  void settle(const ChangeId& id, const Outcome& outcome);

  // Returns the change's outcome. A change that has none yet is aborted for good.
  Outcome resolve(const ChangeId& id);

  // Accepts a client from before a restart. An unknown client has made no change and is safe to
  // accept, unless a client with changes was ever forgotten: then this does nothing.
  void readmit(ClientId client);
  // Accepts a client unconditionally, as when the log has a change of it.
  void admit(ClientId client);

  void save(Manifest& manifest) const;
  void restore(const Manifest& manifest);
  // After a restore, takes over the replaced store's outcomes, so that a delayed copy of a change
  // is not decided a second time. A change that the restore undid ends as rolled_back.
  void inherit(const RetryRecords& replaced, Version restored_to);

 private:
  struct Client {
    ClientId id = 0;
    std::uint64_t newest = 0;
    // The unconfirmed changes by sequence number. Any other up to `newest` has been confirmed.
    std::map<std::uint64_t, std::optional<Outcome>> open;
  };

  std::optional<Outcome>* record_of(const ChangeId& id);

  std::uint64_t epoch_;
  std::size_t max_clients_;
  std::uint64_t added_ = 0;
  bool forgot_changes_ = false;
  std::list<Client> clients_;  // The most recently heard first.
  std::unordered_map<ClientId, std::list<Client>::iterator> by_id_;
};

}  // namespace embank
