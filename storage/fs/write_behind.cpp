#include "storage/fs/write_behind.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace embank {

int write_out_and_drop(int descriptor, std::uint64_t end) {
  constexpr unsigned kAndWait =
      SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
  const auto bytes = static_cast<off_t>(end);
  // A sandbox may lack or forbid the call. That loses nothing, since dirty pages are never dropped.
  if (TEMP_FAILURE_RETRY(sync_file_range(descriptor, 0, bytes, kAndWait)) != 0 && errno != ENOSYS &&
      errno != EPERM && errno != EINVAL && errno != EOPNOTSUPP) {
    return errno;
  }
  // From the start, to catch the pages that were busy the last time.
  posix_fadvise(descriptor, 0, bytes, POSIX_FADV_DONTNEED);
  return 0;
}

WriteBehind::~WriteBehind() {
  advance(kStop);
  thread_.join();
  close(descriptor_);
}

void WriteBehind::advance(std::uint64_t end) {
  if (end_.exchange(end) != end) end_.notify_one();
}

void WriteBehind::run() const {
  constexpr std::uint64_t kStride = std::uint64_t{4} << 20;
  // Enough to keep a fast disk busy, and to leave other files their turn on a slow one.
  constexpr std::uint64_t kMostUnderway = std::uint64_t{32} << 20;
  pthread_setname_np(pthread_self(), "embank.behind");
  // Nobody waits for this thread, so its waking must not take a core from one that answers a call.
  const sched_param no_priority{};
  pthread_setschedparam(pthread_self(), SCHED_BATCH, &no_priority);

  std::uint64_t started = 0;
  std::uint64_t dropped = 0;
  for (std::uint64_t end = end_; end != kStop; end = end_) {
    if (started < end && started - dropped < kMostUnderway) {
      const std::uint64_t bytes = std::min(end - started, kStride);
      sync_file_range(descriptor_, static_cast<off_t>(started), static_cast<off_t>(bytes),
                      SYNC_FILE_RANGE_WRITE);
      started += bytes;
    } else if (dropped < started) {
      dropped = std::min(started, dropped + kStride);
      if (write_out_and_drop(descriptor_, dropped) != 0) return;
    } else {
      end_.wait(end);
    }
  }
}

}  // namespace embank
