#include "storage/checkpoint/keep_rule.h"

#include <set>

namespace embank {
namespace {

// The origins of a job's tables. None if its save does not say.
using JobTables = std::optional<std::set<TableId>>;

constexpr std::size_t kMostRetiredJobs = 4;

// The tables that exist at the newest checkpoint, by their origins.
class LiveTables {
 public:
  explicit LiveTables(const Manifest& newest) {
    for (const StoredTable& table : newest.tables) {
      origins_.insert(table.origin);
      by_name_[table.spec.name] = table.origin;
    }
    if (newest.dense) origins_.insert(by_name_[""] = kDenseOrigin);
  }

  bool has(TableId origin) const { return origins_.contains(origin); }

  // A table that was dropped is stood for by the one that now has its name.
  JobTables tables_of(const Manifest& save, bool only_trained = false) const {
    if (!save.saved_tables) return std::nullopt;
    std::set<TableId> found;
    for (const SavedTable& table : *save.saved_tables) {
      if (only_trained && !table.trained) continue;
      const auto namesake = has(table.origin) ? by_name_.end() : by_name_.find(table.name);
      found.insert(namesake != by_name_.end() ? namesake->second : table.origin);
    }
    return found;
  }

 private:
  static constexpr TableId kDenseOrigin = ~TableId{0};

  std::set<TableId> origins_;
  std::map<std::string, TableId> by_name_;
};

// The newest `keep` saves of each job that is not retired, and the newest of some others.
std::set<const StoredCheckpoint*> saves_of_jobs(const Checkpoints& history, std::size_t keep) {
  if (history.empty()) return {};
  const LiveTables live(history.back()->manifest);
  std::set<TableId> saved_later;
  std::size_t retired = 0;
  std::map<JobTables, std::size_t> room_by_job;
  std::set<const StoredCheckpoint*> kept;
  for (auto each = history.rbegin(); each != history.rend(); ++each) {
    const Manifest& manifest = (*each)->manifest;
    if (manifest.purpose != CheckpointPurpose::save) continue;
    const auto [job, is_newest] = room_by_job.try_emplace(live.tables_of(manifest));
    auto& [tables, room] = *job;
    if (is_newest && !tables) {
      room = 1;  // Nothing can show that this job has retired.
    } else if (is_newest) {
      // A job does not take another's place by reading its table.
      const std::set<TableId> trained = live.tables_of(manifest, true).value_or(*tables);
      const std::set<TableId>& own = trained.empty() ? *tables : trained;
      const bool has_own_table = std::ranges::any_of(
          own, [&](TableId table) { return live.has(table) && !saved_later.contains(table); });
      saved_later.insert(own.begin(), own.end());
      room = has_own_table ? keep : ++retired <= kMostRetiredJobs ? 1 : 0;
    }
    if (room == 0) continue;
    --room;
    kept.insert(*each);
  }
  return kept;
}

Checkpoints in_order(Checkpoints history, const std::set<const StoredCheckpoint*>& chosen) {
  std::erase_if(history, [&](const StoredCheckpoint* each) { return !chosen.contains(each); });
  return history;
}

}  // namespace

Checkpoints kept_by_count(const Checkpoints& history, std::size_t keep) {
  std::set<const StoredCheckpoint*> kept = saves_of_jobs(history, keep);
  std::map<std::pair<CheckpointPurpose, bool>, std::size_t> counts;
  for (auto each = history.rbegin(); each != history.rend(); ++each) {
    const Manifest& manifest = (*each)->manifest;
    // An undo checkpoint that the store has gone on from is just an automatic one.
    const CheckpointPurpose purpose =
        manifest.automatic ? CheckpointPurpose::plain : manifest.purpose;
    if (++counts[{purpose, manifest.automatic}] <= keep) kept.insert(*each);
  }
  return in_order(history, kept);
}

Checkpoints newest_saves(const Checkpoints& history) {
  return in_order(history, saves_of_jobs(history, 1));
}

}  // namespace embank
