#pragma once

#include "actors/tasks.h"
#include "storage/log_segment.h"

namespace embank {

// Start a new segment at this version, for a checkpoint. It is answered as a source of the
// snapshot.
struct CutTask {
  Version version = 0;
  MarkTask mark;
};

using LogTask = std::variant<LoggedChange, LoggedCommit, DiscardTask, CutTask>;

// Every commit up to this version is as durable as the settings ask, or else the log has failed.
struct Logged {
  Version version = 0;
  std::optional<Error> failure;
};

// Writes the log. A change is written while the shards stage it, together with room for its commit.
// So a full disk refuses a change, and never a commit. No call throws.
class LogKeeper {
 public:
  // Starts a segment. This alone throws.
  LogKeeper(const LogFolder& folder, const SegmentStart& start, Durability durability);

  // A change is answered as a shard would.
  std::optional<Staged> handle(const LogTask& task);

  // Whether flush() has anything to tell. Commits that come before it share its sync.
  bool has_news() const { return has_news_; }
  Logged flush();

 private:
  void write(const LoggedChange& logged);
  void write(const LoggedCommit& commit);
  void forget(Ticket ticket);
  std::uint64_t cut(Version version);
  void check_intact() const;
  template <class Work>
  void or_fail_for_good(Work work);

  LogFolder folder_;
  bool syncs_;
  SegmentWriter segment_;
  std::map<Ticket, LoggedChange> undecided_;
  std::uint64_t reserved_ = 0;
  Version committed_;
  bool has_news_ = false;
  std::optional<Error> failure_;
};

}  // namespace embank
