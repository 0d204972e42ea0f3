#pragma once

#include <algorithm>
#include <deque>
#include <span>

#include "storage/wal/log_records.h"

namespace embank {

// The lead's latest decisions, kept until every member has logged them.
class ReplicationBuffer {
 public:
  // At either limit, changes wait for the slowest member.
  static constexpr std::size_t kMostDecisions = 65536;
  static constexpr std::size_t kMostBytes = std::size_t{128} << 20;

  ReplicationBuffer() = default;
  explicit ReplicationBuffer(Version start) : start_(start) {}

  // A member that stands at this version or later can catch up.
  Version start() const { return start_; }
  std::size_t size() const { return decisions_.size(); }
  bool is_full() const { return size() >= kMostDecisions || bytes_ >= kMostBytes; }

  void add(std::shared_ptr<const Decision> decision) {
    bytes_ += bytes_of(*decision);
    decisions_.push_back(std::move(decision));
    // Only a replay, which knows nothing of the members, gets this far.
    while (size() > 2 * kMostDecisions || bytes_ > 2 * kMostBytes)
      drop_through(decisions_.front()->version);
  }

  void drop_through(Version version) {
    for (; !decisions_.empty() && decisions_.front()->version <= version; decisions_.pop_front()) {
      start_ = decisions_.front()->version;
      bytes_ -= bytes_of(*decisions_.front());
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

  // A decision grows with the tables that its change names, and with the ranks of its round.
  static std::size_t bytes_of(const Decision& decision) {
    std::size_t bytes = sizeof decision + std::span(decision.steps).size_bytes() +
                        std::span(decision.parts).size_bytes() + payload_bytes(decision.moved);
    for (const ChangeId& id : decision.changes) {
      bytes += sizeof id + std::span(id.unconfirmed).size_bytes();
    }
    return bytes + (decision.commit_request ? decision.commit_request->dense().size_bytes() : 0);
  }

  Decisions::const_iterator first_after(Version version) const {
    return std::ranges::upper_bound(decisions_, version, {},
                                    [](const auto& each) { return each->version; });
  }

  Version start_ = 0;
  Decisions decisions_;
  std::size_t bytes_ = 0;
};

}  // namespace embank
