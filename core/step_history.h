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
  };

  StepHistory() = default;
  StepHistory(const std::vector<Run>& runs, std::uint64_t forgotten) : forgotten_(forgotten) {
    for (const Run& run : runs) {
      for (std::uint64_t i = 0; i < run.count; ++i) versions_.push_back(run.first + i * run.stride);
    }
  }

  std::uint64_t forgotten() const { return forgotten_; }
  std::vector<Run> runs() const {
    std::vector<Run> all;
    for (const Version version : versions_) {
      if (!all.empty() && all.back().count == 1) all.back().stride = version - all.back().first;
      if (all.empty() || version != all.back().first + all.back().count * all.back().stride) {
        all.push_back({version});
      }
      ++all.back().count;
    }
    return all;
  }

  // Remembers at least `remembered` steps.
  void record(Version version, std::size_t remembered) {
    versions_.push_back(version);
    if (versions_.size() > remembered) {
      versions_.pop_front();
      ++forgotten_;
    }
  }

  // Exact as far back as steps are remembered. Before that, never too low.
  std::uint64_t steps_since(Version base) const {
    if (versions_.empty() || versions_.back() <= base) return 0;
    // No version has two steps.
    const auto most = std::min<std::uint64_t>(versions_.back() - base, versions_.size());
    const auto first_later = std::upper_bound(versions_.end() - static_cast<std::ptrdiff_t>(most),
                                              versions_.end(), base);
    const auto steps = static_cast<std::uint64_t>(versions_.end() - first_later);
    if (first_later != versions_.begin()) return steps;
    return steps + std::min(forgotten_, versions_.front() - base - 1);
  }

 private:
  std::deque<Version> versions_;
  std::uint64_t forgotten_ = 0;
};

}  // namespace embank
