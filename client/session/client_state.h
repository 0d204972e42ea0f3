#pragma once

#include "client/session/push_queue.h"

namespace embank {

// What the Store and Table handles of one client share. Thread-safe.
class ClientState {
 public:
  ClientState(std::shared_ptr<Transport> transport, ClientOptions options)
      : session_(std::make_shared<Session>(std::move(transport), std::move(options))),
        tables_(*session_),
        pushes_(*session_, tables_) {}

  Session& session() { return *session_; }
  KnownTables& tables() { return tables_; }
  PushQueue& pushes() { return pushes_; }

  // Runs operation(context) under one deadline. It runs again for as long as it fails only because
  // what this client knew of the `names()` tables was out of date.
  template <class Names, class Operation>
  auto run(const Deadline& deadline, Names names, Operation operation) {
    for (bool is_first = true;; is_first = false) {
      const Attempt attempt{session_->begin(deadline), tables_.corrections(), is_first};
      try {
        return operation(attempt.context);
      } catch (const Error& error) {
        if (!worth_repeating(error, names(), attempt)) throw;
      }
    }
  }

  template <class Operation>
  auto run(Operation operation) {
    return run(
        session_->deadline(), [] { return std::vector<std::string>(); }, operation);
  }

  // Runs operation(table, context), with what is known of that table.
  template <class Operation>
  auto run_on(const std::string& name, Operation operation) {
    return run(
        session_->deadline(), [&] { return std::vector{name}; },
        [&](const CallContext& context) { return operation(tables_.get(name, context), context); });
  }

  // The calls that both Store and Table offer.
  Pulled pull(const std::vector<Lookup>& lookups, Version min_version);
  Version push(const Push& push);
  PendingPush push_async(const Push& push);

  // Commits any change but a push, after the background pushes that came before it.
  ChangeReply commit(Change change, const CallContext& context);

  struct UnwantedDraft {
    TableRef draft;
    Stamp seen;
  };
  // Drops these drafts within a few seconds, and throws nothing. Those for which the store gives no
  // answer are tried again by the next call, since the store keeps them while this client lives.
  void drop_drafts(std::vector<UnwantedDraft> drafts);

 private:
  struct Attempt {
    CallContext context;
    std::uint64_t corrections = 0;  // See KnownTables. As of the attempt's start.
    bool is_first = true;
  };

  bool worth_repeating(const Error& error, const std::vector<std::string>& names,
                       const Attempt& attempt);

  std::shared_ptr<Session> session_;
  KnownTables tables_;
  PushQueue pushes_;
  std::mutex drafts_mutex_;
  std::vector<UnwantedDraft> unwanted_drafts_;
};

}  // namespace embank
