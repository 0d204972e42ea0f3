#pragma once

#include <map>
#include <set>

#include "actors/commit/presence.h"
#include "actors/node_state.h"

namespace embank {

// The lead's record of the clients that have changed the store, and of whether they are still
// connected. It lasts through restores. After a restart it is filled again by the clients' calls,
// which name their latest change. It allocates only for a client, a connection or a table that is
// new.
class Writers {
 public:
  struct Writer {
    JobIdentity identity;
    bool is_anonymous = false;  // Its calls have no Author.
    std::string address;        // Empty if it is not known.
    Version first_change = 0;   // 0 if that was before the lead started.
    Stamp last_change;
    std::set<TableId> pushed_to;  // In the epoch of its last change.
    Presence presence;
  };

  explicit Writers(const NodeState& node) : node_(node) {}

  void note_call(const CallState& call);
  // The call's change took that version. A push comes with its rank and its steps.
  void note_change(const CallState& call, ClientId client, Version version,
                   std::optional<std::uint32_t> rank = {}, const TableSteps& steps = {});
  // Whoever trained a table trains its successor. So does a client that has `adopted` for it.
  void note_succession(TableId predecessor, TableId successor, const Author* adopter);
  void tick(Clock::time_point now) { now_ = now; }

  // Those that are connected, but for the client that makes a call as `caller`.
  std::vector<const Writer*> others(const Author& caller) const;
  std::chrono::milliseconds silence_of(const Writer& writer) const {
    return writer.presence.silence(now_);
  }
  // A connected client that trains the table and is not of the caller's job, or null.
  const Writer* trainer_of_other_job(TableId table, const Author& caller) const;
  // The caller's job includes those in `kin`, which are ids of jobs and of groups.
  bool is_of_job(const Writer& writer, const Author& caller,
                 std::span<const std::uint64_t> kin) const;
  // For each table, and for the dense parameters if there are any.
  std::vector<TableActivity> activity(const Author& caller) const;

 private:
  static constexpr std::size_t kFirstSweep = 64;

  Writer& record_of(std::uint64_t key, const CallState& call);

  const NodeState& node_;
  std::map<std::uint64_t, Writer> writers_;
  std::size_t sweep_at_ = kFirstSweep;  // At this many records, those of absent clients go.
  Clock::time_point now_;
};

}  // namespace embank
