// Background work that never sleeps keeps its core for milliseconds at a time, and the kernel often
// wakes the thread that answers a pull on that very core.
#pragma once

#include <sched.h>

#include <chrono>
#include <functional>
#include <thread>

#include "storage/fs/file_system.h"

namespace embank {

// Puts short naps into one thread's work. A lower priority would starve it on a busy machine.
class Pacer {
 public:
  // Asks that this thread wait for a free core when it wakes, and not take one from another thread.
  static void never_preempt() {
    const sched_param unused{};
    sched_setscheduler(0, SCHED_BATCH, &unused);
  }

  // To be called often, and with no lock held.
  void step() {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_nap_) return;
    std::this_thread::sleep_for(kNap);
    // On a busy machine a nap lasts far longer, and the work must keep its share.
    const auto woke = std::chrono::steady_clock::now();
    next_nap_ = woke + (woke - now) / kNapPerWork;
  }

 private:
  static constexpr std::chrono::microseconds kNap{150};
  static constexpr int kNapPerWork = 4;

  std::chrono::steady_clock::time_point next_nap_;
};

// Reads files in small pieces, and calls `step` before each.
class PacedFiles final : public ReadableFiles {
 public:
  PacedFiles(ReadableFiles& files, std::function<void()> step)
      : files_(files), step_(std::move(step)) {}

  std::uint64_t size(const Path& file) override { return files_.size(file); }
  std::vector<std::string> list(const Path& directory) override { return files_.list(directory); }
  std::shared_ptr<void> pin(const Path& file) override { return files_.pin(file); }

  std::size_t read(const Path& file, std::uint64_t offset, std::span<std::byte> out) override {
    constexpr std::size_t kPieceBytes = std::size_t{256} << 10;
    for (std::size_t done = 0;;) {
      step_();
      const std::size_t size = std::min(kPieceBytes, out.size() - done);
      const std::size_t got =
          size > 0 ? files_.read(file, offset + done, out.subspan(done, size)) : 0;
      if (got == 0) return done;
      done += got;
    }
  }

 private:
  ReadableFiles& files_;
  std::function<void()> step_;
};

}  // namespace embank
