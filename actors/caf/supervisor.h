#pragma once

#include <array>
#include <atomic>
#include <exception>
#include <functional>
#include <map>
#include <mutex>

#include "core/model/errors.h"

namespace embank {

// Records the failures of a store's actors. An actor cannot be restarted, since its state is lost
// with it. So the first death ends the whole store, as a crash would, and the next start recovers
// what is on disk. Safe for many threads.
class Supervisor {
 public:
  // Called once, on the thread that failed, and possibly with no memory left.
  using OnFailure = std::function<void(const char* reason)>;

  static constexpr const char* kOutOfMemory =
      "the process is out of memory. Raise its limit, or use fewer tables and shards";

  explicit Supervisor(OnFailure on_failure) : on_failure_(std::move(on_failure)) {}

  // These two end the store. They allocate nothing, and only the first reason is kept.
  void report_death(const char* actor, const std::exception_ptr& cause) noexcept;
  void fail(const char* reason) noexcept;

  bool has_failed() const { return has_failed_; }
  // The error for calls to a store that has failed.
  Error failure() const { return {ErrorKind::unavailable, reason_.data()}; }

  // A shard that could not apply a change is broken: it refuses calls, while the others serve on.
  void note_broken(const void* shard, const Error& reason);
  void forget(const void* shard);
  // Why a shard is broken, or an empty string if none is.
  std::string problem() const;

 private:
  using Text = std::array<char, 2048>;

  OnFailure on_failure_;
  mutable std::mutex mutex_;
  Text reason_{};
  std::atomic<bool> has_failed_ = false;
  std::map<const void*, Error> broken_;
};

}  // namespace embank
