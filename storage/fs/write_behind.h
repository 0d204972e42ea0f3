// Keeps a file that is written once from filling the page cache. The kernel then gives the next
// writes the pages that it has just got back. Memory that has long been free can cost twenty times
// as much to write, because the host of a virtual machine has taken it away.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>

namespace embank {

// Waits until the disk has the bytes before `end`, which must not be 0, and drops their pages.
// Gives 0, or the errno of a failed write, which the descriptor will not report again.
int write_out_and_drop(int descriptor, std::uint64_t end);

// Does that on a thread of its own, so that a slow disk holds no writer up. After a failure it
// drops nothing more.
class WriteBehind {
 public:
  // Takes the descriptor over. It must have been opened for this alone, so that the writer's own
  // sync still learns of a failure. Throws std::system_error if there is no thread to be had.
  explicit WriteBehind(int descriptor) : descriptor_(descriptor), thread_([this] { run(); }) {}
  WriteBehind(const WriteBehind&) = delete;
  WriteBehind& operator=(const WriteBehind&) = delete;
  // Waits only for the piece in hand.
  ~WriteBehind();

  // The bytes before `end` will not change again.
  void advance(std::uint64_t end);

 private:
  static constexpr std::uint64_t kStop = ~std::uint64_t{0};

  void run() const;

  int descriptor_;
  std::atomic<std::uint64_t> end_ = 0;
  std::thread thread_;
};

}  // namespace embank
