#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <vector>

#include "embank/error.h"

namespace embank {

// The versions at which a table took its latest steps, to measure staleness by.
class StepHistory {
 public:
  // `count` versions, `stride` apart.
  struct Run {
    Version first = 0;
    std::uint64_t stride = 0;
    std::uint64_t count = 0;

    Version last() const { return first + (count - 1) * stride; }
  };

  StepHistory() = default;
  // No run is empty, and their versions rise.
  StepHistory(const std::vector<Run>& runs, std::uint64_t forgotten)
      : forgotten_(forgotten), taken_(forgotten) {
    for (const Run& run : runs) runs_.push_back({run, taken_ += run.count});
  }

  std::uint64_t forgotten() const { return forgotten_; }
  // The version of the latest step, or 0.
  Version latest() const { return runs_.empty() ? 0 : runs_.back().last(); }
  std::vector<Run> runs() const { return {runs_.begin(), runs_.end()}; }

  // Remembers at least `remembered` steps.
  void record(Version version, std::size_t remembered) {
    if (!runs_.empty() && runs_.back().count == 1)
      runs_.back().stride = version - runs_.back().first;
    if (runs_.empty() || version != runs_.back().last() + runs_.back().stride) {
      runs_.push_back({Run{version}});
    }
    ++runs_.back().count;
    runs_.back().taken_by_end = ++taken_;
    if (taken_ - forgotten_ > remembered) forget_oldest();
  }

  // The steps taken after version `base`. Exact as far back as it remembers, and never too low.
  std::uint64_t steps_since(Version base) const {
    const auto run = std::ranges::upper_bound(runs_, base, {}, &Run::last);
    if (run == runs_.end()) return 0;
    const std::uint64_t earlier = run->first > base ? 0 : (base - run->first) / run->stride + 1;
    const std::uint64_t steps = taken_ - run->taken_by_end + run->count - earlier;
    if (run != runs_.begin() || earlier > 0) return steps;
    // Each version is at most one step, which bounds how many forgotten steps can count.
    return steps + std::min(forgotten_, run->first - base - 1);
  }

 private:
  struct CountedRun : Run {
    std::uint64_t taken_by_end = 0;
  };

  void forget_oldest() {
    ++forgotten_;
    runs_.front().first += runs_.front().stride;
    if (--runs_.front().count == 0) runs_.pop_front();
  }

  // Runs and not single versions, or a few bytes of a manifest could ask for gigabytes.
  std::deque<CountedRun> runs_;
  std::uint64_t forgotten_ = 0;
  std::uint64_t taken_ = 0;  // With the forgotten ones.
};

}  // namespace embank
