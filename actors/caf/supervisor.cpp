#include "actors/caf/supervisor.h"

#include <cstdio>

namespace embank {

void Supervisor::report_death(const char* actor, const std::exception_ptr& cause) noexcept {
  Text text{};
  const auto write = [&](const char* why) {
    std::snprintf(text.data(), text.size(),
                  "%s failed, so the store serves no more until it is opened again: %s", actor,
                  why);
  };
  try {
    std::rethrow_exception(cause);
  } catch (const std::bad_alloc&) {
    write(kOutOfMemory);
  } catch (const std::exception& error) {
    write(error.what());
  } catch (...) {
    write("an unknown exception was thrown");
  }
  fail(text.data());
}

void Supervisor::fail(const char* reason) noexcept {
  std::unique_lock lock(mutex_);
  if (has_failed_) return;
  std::snprintf(reason_.data(), reason_.size(), "%s", reason);
  has_failed_ = true;
  lock.unlock();
  if (on_failure_) on_failure_(reason_.data());
}

void Supervisor::note_broken(const void* shard, const Error& reason) {
  const std::lock_guard lock(mutex_);
  broken_.try_emplace(shard, reason);
}

void Supervisor::forget(const void* shard) {
  const std::lock_guard lock(mutex_);
  broken_.erase(shard);
}

std::string Supervisor::problem() const {
  const std::lock_guard lock(mutex_);
  return broken_.empty() ? "" : broken_.begin()->second.what();
}

}  // namespace embank
