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

  // Runs operation(context) under one deadline. If it fails only because what this client knew of
  // the `names()` tables was out of date, it runs once more.
  template <class Names, class Operation>
  auto run(const Deadline& deadline, Names names, Operation operation) {
    const CallContext context = session_->begin(deadline);
    try {
      return operation(context);
    } catch (const Error& error) {
      if (!worth_repeating(error, names(), context)) throw;
    }
    return operation(session_->begin(deadline));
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

 private:
  bool worth_repeating(const Error& error, const std::vector<std::string>& names,
                       const CallContext& context);

  std::shared_ptr<Session> session_;
  KnownTables tables_;
  PushQueue pushes_;
};

}  // namespace embank
