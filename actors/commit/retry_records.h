#pragma once

#include <list>
#include <map>
#include <unordered_map>

#include "storage/checkpoint/manifest.h"

namespace embank {

// The lead's final word on a change.
struct Outcome {
  std::optional<Error> refusal;
  ChangeReply reply;
  bool is_promised = false;  // A client was told that it will never be applied.
};

Error aborted_on_request();

// Remembers the outcome on each change until its client confirms it, so that a retry is applied
// once. The clients that were silent longest are forgotten first.
class RetryRecords {
 public:
  static constexpr std::size_t kMaxClients = 65536;

  explicit RetryRecords(std::uint64_t epoch, std::size_t max_clients = kMaxClients)
      : epoch_(epoch), max_clients_(max_clients) {}

  ClientId add_client();

  // Takes note of an attempt, and drops the outcomes that it confirms. Returns the outcome that
  // already stands for it, if any. An attempt that is unknown or confirmed gets a refusal.
  std::optional<Outcome> note_attempt(const ChangeId& id);

  void settle(const ChangeId& id, const Outcome& outcome);

  // The outcome that stands. Unless the change has been decided, that is now an abort.
  Outcome resolve(const ChangeId& id);

  // For a client from before a restart. Only changes are logged, so one that is not known has made
  // none, unless a client that had was ever forgotten.
  void readmit(ClientId client);
  // For a change in the log.
  void admit(ClientId client);

  void save(Manifest& manifest) const;
  void restore(const Manifest& manifest);

 private:
  struct Client {
    ClientId id = 0;
    std::uint64_t newest = 0;
    // A sequence number up to `newest` that is not here has been confirmed.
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
