#pragma once

#include <deque>
#include <future>

#include "client/retargeting.h"

namespace embank {

struct QueuedPush {
  std::shared_future<Version> result;
  std::atomic<bool> read = false;  // Whether the user has been given the result.
};

// Sends a client's background pushes one at a time, in order. A push follows its tables through
// alters. Thread-safe.
class PushQueue {
 public:
  // Past either limit, add() waits.
  static constexpr std::size_t kMaxPushes = 256;
  static constexpr std::uint64_t kMaxBytes = std::uint64_t{512} << 20;

  PushQueue(Session& session, KnownTables& tables) : session_(session), tables_(tables) {}
  ~PushQueue() { stop(); }

  // Waits for the pushes that are left, and refuses new ones. The session must be closed, or idle.
  void stop();

  std::shared_ptr<QueuedPush> add(Change change, std::vector<PartSource> sources,
                                  const CallContext& context);

  // Waits for the pushes added so far. Throws a timeout at the deadline.
  void wait_for_earlier(const Deadline& deadline);

  // Whether a push that is queued or under way has to wait for other ranks.
  bool waits_for_a_round();

  // Drops the unread rolled_back errors, for a client that has itself just restored the store.
  void forget_rollbacks();

  // Throws the errors of failed pushes that nobody has read, which then count as read. Before a
  // push, the message adds that this push was not sent.
  enum class Before : std::uint8_t { flush, push };
  void throw_unread_errors(Before before);

 private:
  struct Item {
    Change change;
    std::vector<PartSource> sources;
    std::uint64_t bytes = 0;  // Of the change and the sources.
    CallContext context;
    std::promise<Version> promise;
    std::shared_ptr<QueuedPush> push;
  };

  void send_all();
  Version send(Item& item);

  Session& session_;
  KnownTables& tables_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Item> items_;
  std::uint64_t bytes_ = 0;
  std::uint64_t added_ = 0;
  std::uint64_t finished_ = 0;
  std::uint64_t last_in_round_ = 0;  // What `added_` was after the latest push that joins a round.
  std::deque<std::shared_ptr<QueuedPush>> failed_;
  bool stopping_ = false;
  std::thread sender_;  // Started by the first push.
};

}  // namespace embank
