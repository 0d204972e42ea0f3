#pragma once

#include "actors/caf/supervisor.h"
#include "actors/durability/disk_watch.h"
#include "actors/recovery/store_state.h"

namespace embank {

// Counts the bytes in the mailbox of an actor that writes them to a disk. New changes wait while it
// is full, so that a disk that falls behind costs a bounded amount of memory. Safe for many
// threads.
class WriteQueue {
 public:
  explicit WriteQueue(std::uint64_t limit) : limit_(limit) {}

  bool is_full() const { return bytes_ > limit_; }
  void add(std::uint64_t bytes) { bytes_ += bytes; }

  // True if this gave a full queue room again.
  bool remove(std::uint64_t bytes) {
    const std::uint64_t before = bytes_.fetch_sub(bytes);
    return before > limit_ && before - bytes <= limit_;
  }

 private:
  std::uint64_t limit_;
  std::atomic<std::uint64_t> bytes_ = 0;
};

// What the actors of one store share. It outlives them, and is safe for many threads.
struct ActorContext {
  ActorContext(const StoreSettings& settings, std::shared_ptr<FileSystem> files,
               std::function<void(const std::string&)> warn, Supervisor::OnFailure on_failure)
      : supervisor(std::move(on_failure)),
        context{settings, NodeDevices(settings.devices), disk.watched(std::move(files)),
                std::move(warn)} {}

  Supervisor supervisor;
  DiskWatch disk;
  const NodeContext context;
  WriteQueue log_queue{std::uint64_t{32} << 20};
  WriteQueue checkpoint_queue{std::uint64_t{48} << 20};
};

// What a task counts for in its queue.
inline std::uint64_t queued_bytes(const LogTask& task) {
  // A change that waits for the log also holds its call, and a task on each of its shards.
  constexpr std::uint64_t kOverhead = 16 << 10;
  const auto* const logged = std::get_if<LoggedChange>(&task);
  return logged != nullptr ? payload_bytes(logged->change) + kOverhead : 0;
}

}  // namespace embank
