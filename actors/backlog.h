#pragma once

#include <algorithm>
#include <deque>

#include "storage/log_records.h"

namespace embank {

// The lead's latest decisions, kept until every member has logged them.
class Backlog {
 public:
  // With this many, changes wait for the slowest member.
  static constexpr std::size_t kMostDecisions = 65536;

  Backlog() = default;
  explicit Backlog(Version start) : start_(start) {}

  // A member that stands at this version or later can catch up.
  Version start() const { return start_; }
  bool is_full() const { return decisions_.size() >= kMostDecisions; }

  void add(std::shared_ptr<const Decision> decision) {
    decisions_.push_back(std::move(decision));
    // Only a replay, which knows nothing of the members, gets this far.
    if (decisions_.size() > 2 * kMostDecisions) drop_through(decisions_.front()->version);
  }

  void drop_through(Version version) {
    for (; !decisions_.empty() && decisions_.front()->version <= version; decisions_.pop_front()) {
      start_ = decisions_.front()->version;
    }
  }

  std::size_t count(Version after, Version through) const {
    return static_cast<std::size_t>(std::max(first_after(through) - first_after(after), 0L));
  }

  std::vector<std::shared_ptr<const Decision>> between(Version after, Version through,
                                                       std::size_t most) const {
    const auto first = first_after(after);
    return {first, first + static_cast<std::ptrdiff_t>(std::min(count(after, through), most))};
  }

 private:
  using Decisions = std::deque<std::shared_ptr<const Decision>>;

  Decisions::const_iterator first_after(Version version) const {
    return std::ranges::upper_bound(decisions_, version, {},
                                    [](const auto& each) { return each->version; });
  }

  Version start_ = 0;
  Decisions decisions_;
};

}  // namespace embank
