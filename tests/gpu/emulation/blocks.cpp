#include "tests/gpu/emulation/blocks.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <numeric>

#include "tests/gpu/emulation/races.h"
#include "tests/support/fiber_switch.h"

namespace embank::emulation {

Position position;

namespace {

constexpr unsigned kMostThreads = 256;
constexpr unsigned kWarp = 32;
// The odd end keeps the stacks' tops from sharing cache sets.
constexpr std::size_t kStackBytes = (std::size_t{128} << 10) + 192;

struct Thread {
  fibers::Context side;
  unsigned waits_with = 0;  // The mask of the exchange that it is in.
  std::uint32_t offered = 0;
  std::array<std::uint32_t, kWarp> received{};
};

class Block {
 public:
  Block() {
    for (unsigned i = 0; i < kMostThreads; ++i) {
      threads_[i].side =
          fibers::make_fiber({stacks_.data() + i * kStackBytes, kStackBytes}, thread_main);
    }
    races::ignore(stacks_.data(), stacks_.size());
  }

  static Block& instance() {
    static auto* const block = new Block();
    return *block;
  }

  void run(unsigned count, const std::function<void()>& body, std::minstd_rand& random) {
    scheduler_ = fibers::this_context();
    body_ = &body;
    random_ = &random;
    count_ = unfinished_ = count;
    runnable_.resize(count);
    std::iota(runnable_.begin(), runnable_.end(), 0);
    races::begin_block();
    while (!runnable_.empty()) {
      std::swap(runnable_[random() % runnable_.size()], runnable_.back());
      position.thread.x = runnable_.back();
      runnable_.pop_back();
      switch_to(threads_[position.thread.x].side);
    }
    if (unfinished_ > 0) fail("threads wait at a barrier or shuffle that others never reach");
  }

  void maybe_yield() {
    if ((*random_)() % 2 == 0) return;
    runnable_.push_back(position.thread.x);
    switch_to(scheduler_);
  }

  void barrier() {
    at_barrier_.push_back(position.thread.x);
    if (at_barrier_.size() == count_) {
      runnable_.swap(at_barrier_);
      races::pass_barrier();
    }
    switch_to(scheduler_);
  }

  const std::uint32_t* exchange(unsigned mask, std::uint32_t value) {
    const unsigned first = position.thread.x / kWarp * kWarp;
    Thread& self = threads_[position.thread.x];
    if ((mask >> (position.thread.x - first) & 1U) == 0) fail("a thread is not in its own mask");
    self.waits_with = mask;
    self.offered = value;
    const auto for_each_lane = [&](auto visit) {
      for (unsigned left = mask; left != 0; left &= left - 1) visit(std::countr_zero(left));
    };
    bool complete = true;
    for_each_lane([&](unsigned lane) { complete &= threads_[first + lane].waits_with == mask; });
    if (complete) {
      std::array<std::uint32_t, kWarp> values{};
      for_each_lane([&](unsigned lane) { values[lane] = threads_[first + lane].offered; });
      for_each_lane([&](unsigned lane) {
        threads_[first + lane].received = values;
        threads_[first + lane].waits_with = 0;
        runnable_.push_back(first + lane);
      });
    }
    switch_to(scheduler_);
    return self.received.data();
  }

 private:
  static void thread_main(fibers::Transfer start) {
    Block& block = instance();
    arrive(block.scheduler_, start);
    while (true) {
      (*block.body_)();
      --block.unfinished_;
      switch_to(block.scheduler_);
    }
  }

  alignas(64) std::array<std::byte, kMostThreads * kStackBytes> stacks_;
  std::array<Thread, kMostThreads> threads_;
  fibers::Context scheduler_;
  const std::function<void()>* body_ = nullptr;
  std::minstd_rand* random_ = nullptr;
  unsigned count_ = 0;
  unsigned unfinished_ = 0;
  std::vector<unsigned> runnable_;
  std::vector<unsigned> at_barrier_;
};

}  // namespace

void run_grid(dim3 grid, unsigned block_threads, const std::function<void()>& thread,
              std::minstd_rand& random) {
  if (block_threads > kMostThreads) fail("a block has too many threads");
  std::vector<std::size_t> order(std::size_t{grid.x} * grid.y);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  position.grid = grid;
  Block& block = Block::instance();
  races::begin_kernel();
  for (const std::size_t number : order) {
    position.block = dim3(number % grid.x, number / grid.x);
    block.run(block_threads, thread, random);
  }
  races::end_kernel();
}

void barrier() {
  Block::instance().barrier();
}

const std::uint32_t* exchange(unsigned mask, std::uint32_t value) {
  return Block::instance().exchange(mask, value);
}

void before_atomic(const void* address, bool writes) {
  Block::instance().maybe_yield();
  races::note(address, writes, true);
}

void fail(const char* why) {
  std::fprintf(stderr, "GPU emulation: %s (block %u, thread %u)\n", why, position.block.x,
               position.thread.x);
  std::abort();
}

}  // namespace embank::emulation
