#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <utility>
#include <variant>

#include "base/lent_memory.h"
#include "core/model/errors.h"
#include "core/requests/requests.h"

namespace embank {

// What a node knows of one connection of a client.
struct ClientLink {
  explicit ClientLink(std::string from = {}) : address(std::move(from)) {}

  const std::string address;  // Empty in an embedded store.
  // How long the client's host had sent nothing, when the server last looked. A host that is up
  // answers a probe each second, whatever the client's process does.
  std::atomic<std::chrono::milliseconds> silence{};
};

// What every call has, whatever its request. Safe to use from many threads.
//
// A call is done in parts, at first one: the coordinator's. It adds a part for each shard that it
// involves. Whoever finishes the last part runs `on_done`, so a reply needs no trip back through
// the coordinator.
class CallState {
 public:
  Stamp seen;                // The newest that the client has seen.
  NodeRank node_rank{0, 0};  // Which node the client means, if it says.
  Clock::time_point deadline = Clock::time_point::max();
  // It expires when the connection closes, and is not set if a node shares that connection among
  // its clients.
  std::weak_ptr<const ClientLink> connection;
  Author author;
  std::function<void()> on_done;  // Must be quick, and must not throw.

  void add_parts(std::size_t count) { parts_ += count; }

  // The first error of any part is the call's.
  void finish_part(std::optional<Error> error = std::nullopt) {
    if (error) {
      const std::lock_guard lock(error_mutex_);
      if (!error_) error_ = std::move(error);
    }
    if (--parts_ == 0) std::exchange(on_done, nullptr)();
  }

  // Runs `work` as one part. It may touch memory that the caller lent.
  template <class Work>
  void do_part(Work&& work) {
    std::optional<Error> error;
    if (!lent_memory_.use([&] { error = failure_of(std::forward<Work>(work)); })) {
      error = Error(ErrorKind::timeout, "the caller gave up");
    }
    finish_part(std::move(error));
  }

  // Once this returns, nothing touches the memory that the caller lent.
  void abandon() { lent_memory_.take_back(); }
  bool abandoned() const { return lent_memory_.taken_back(); }
  LentMemory& lent_memory() { return lent_memory_; }

  // Only once the call is done.
  const std::optional<Error>& error() const { return error_; }

 private:
  std::atomic<std::size_t> parts_ = 1;
  std::mutex error_mutex_;
  std::optional<Error> error_;
  LentMemory lent_memory_;
};

// A request on its way through the actors, by pointer. Each part writes its own piece of the reply.
// A Read may borrow its arrays. A Change must own them: it is answered before it is applied.
template <class Request>
struct Call : CallState {
  Request request;
  typename Request::Reply reply;
};

template <class Request>
using CallPtr = std::shared_ptr<Call<Request>>;

using AnyCall =
    std::variant<CallPtr<Hello>, CallPtr<Describe>, CallPtr<Read>, CallPtr<Scan>,
                 CallPtr<ReadDense>, CallPtr<Change>, CallPtr<Resolve>, CallPtr<JobRequest>,
                 CallPtr<ListCheckpoints>, CallPtr<ReadCheckpoint>>;

template <class Request>
Request* request_of(const AnyCall& call) {
  const auto* const typed = std::get_if<CallPtr<Request>>(&call);
  return typed != nullptr ? &(*typed)->request : nullptr;
}

inline bool is_job(const AnyCall& call, JobRequest::Kind kind) {
  const JobRequest* const job = request_of<JobRequest>(call);
  return job != nullptr && job->kind == kind;
}

// The version that a read waits for, and 0 for any other call.
inline Version min_version_of(const AnyCall& call) {
  if (const Read* const read = request_of<Read>(call)) return read->min_version;
  const ReadDense* const dense = request_of<ReadDense>(call);
  return dense != nullptr ? dense->min_version : 0;
}

inline CallState& state_of(const AnyCall& call) {
  return std::visit([](const auto& pointer) -> CallState& { return *pointer; }, call);
}

}  // namespace embank
