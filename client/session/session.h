#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <set>

#include "client/session/usage_record.h"
#include "client/transport/transport.h"
#include "core/model/errors.h"
#include "embank/client.h"

namespace embank {

// One client's conversation with a store. It retries each call until its deadline, and numbers its
// changes so that a retried one is applied once. Each call carries the newest stamp that the client
// has seen, so that a store that has lost that version answers rolled_back. Thread-safe.
class Session : public std::enable_shared_from_this<Session> {
 public:
  Session(std::shared_ptr<Transport> transport, ClientOptions options,
          Scheduler& scheduler = system_scheduler);

  const ClientOptions& options() const { return options_; }
  bool is_in_process() const { return is_in_process_; }
  const char* transport_name() const { return transport()->name(); }
  StoreSettings settings() const;
  TrainingSettings training() const;
  NodeNumber nodes() const;

  // A deadline that starts now. One for the background does not run the user's interrupt check.
  Deadline deadline(bool background = false) const;

  // The context for one operation, after greeting the store if that is due. After a rollback the
  // store refuses every call with this context, even if another call has already met the rollback.
  CallContext begin(const Deadline& deadline);

  // The context for a call that a rollback does not concern.
  CallContext unstamped() const;

  void join_job(const JobIdentity& identity);
  void note_use(const std::string& table);
  Usage usage() const;

  // Begins a new generation, as after a rollback, in which the client has seen only this stamp.
  void start_over(Stamp seen);
  std::uint64_t generation() const { return generation_; }

  template <class Request>
  typename Request::Reply call(const Request& request, const CallContext& context) {
    bool maybe_delivered = false;
    return call(*transport(), request, context, maybe_delivered);
  }

  // Whether a rollback ended that generation while the client had seen only the empty store.
  bool lost_nothing_of(std::uint64_t generation) const;

  // Throws UnknownOutcome if the change may have been applied. After any other Error it was not.
  // If the user interrupts the call, `if_interrupted` gets the outcome, if that is learned quickly.
  ChangeReply commit(Change change, CallContext context, ChangeReply* if_interrupted = nullptr);

  // Ends the calls in flight, and refuses later ones.
  void close();
  void check_open() const { transport(); }

 private:
  template <class Request>
  typename Request::Reply call(Transport& transport, const Request& request,
                               const CallContext& context, bool& maybe_delivered);

  ChangeReply call_until_not_postponed(Transport& transport, const Change& change,
                                       CallContext& context, bool& maybe_delivered);

  std::shared_ptr<Transport> transport() const;
  void greet(std::unique_lock<std::mutex>& lock, const Hello& hello, const Deadline& deadline);
  // A restarted lead may not know an id from before, and then could not say what became of a change
  // that was sent under it. So a change takes an id of the epoch that it says it has seen.
  bool has_client_id() const { return client_ != 0 && client_epoch_ == seen_.epoch; }
  void note(Stamp stamp, const CallContext& context);
  void note_unchecked(Stamp stamp);
  void next_generation(Stamp seen);
  void check_one_stamp(std::unique_lock<std::mutex>& lock, const Deadline& deadline);
  void note_rollback(std::uint64_t generation, const Error& rollback);
  ChangeId open_change(CallContext& context);
  void confirm(const ChangeId& id);
  void note_commit(const Change& change, const ChangeReply& reply);
  void forget_client(ClientId client);
  ChangeReply resolve(Transport& transport, const ChangeId& id, const CallContext& context);
  UnknownOutcome unknown_outcome(const Error& cause, const std::shared_ptr<Transport>& transport,
                                 const ChangeId& id, const CallContext& context);
  Clock::duration timeout() const;

  const ClientOptions options_;
  const bool is_in_process_;
  Scheduler& scheduler_;
  mutable std::mutex mutex_;
  std::shared_ptr<Transport> transport_;  // Null once closed.
  Stamp seen_;                            // Its epoch is 0 until the store has first answered.
  // By epoch, versions that calls saw while another call met a restart. The store has yet to
  // confirm that it still has them.
  std::map<std::uint64_t, Version> unchecked_;
  std::atomic<std::uint64_t> generation_ = 1;  // Changed only under the mutex.
  std::uint64_t empty_lost_generation_ = 0;
  StoreSettings settings_;
  bool greeted_ = false;
  ClientId client_ = 0;  // A cluster gives one only when the first change needs it.
  std::uint64_t client_epoch_ = 0;
  std::uint64_t last_sequence_ = 0;
  std::set<std::uint64_t> unconfirmed_;  // The changes whose outcome the lead must remember.
  Author author_;
  UsageRecord usage_;
};

template <class Request>
typename Request::Reply Session::call(Transport& transport, const Request& request,
                                      const CallContext& context, bool& maybe_delivered) {
  try {
    auto reply = call_until_answered(transport, request, context, maybe_delivered);
    note(reply.stamp, context);
    return reply;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::rolled_back) note_rollback(context.generation, error);
    throw;
  }
}

}  // namespace embank
