// What a simulated store must hold at each version of each epoch. The lead's decisions give the
// order of the changes, and the clients say what each change is. All that a client is told, and all
// that a checkpoint has, is checked against this.
#pragma once

#include <set>

#include "storage/checkpoint/checkpoint_folder.h"
#include "storage/wal/log_records.h"
#include "tests/actors/tables/model.h"

namespace embank::testing {

class Timeline {
 public:
  // One thing that a program does to the store, perhaps in several attempts and under several ids.
  using Deed = std::size_t;
  // Expires when the program ends.
  using Program = std::weak_ptr<const void>;

  struct State {
    TableModel model;
    std::map<Deed, Stamp> deeds;  // Those that led here, with the versions that they took.
  };

  // These two are for the lead.
  void open_epoch(const History& history);
  void decide(const Decision& decision);

  Deed begin(Program program, bool by_restorer);
  void note_attempt(Deed deed, const Change& change);
  void acknowledge(Deed deed, const ChangeReply& reply);
  void refuse(Deed deed) { refused_.insert(deed); }
  // From now on the store may go back, and with `force` also over the work of running programs.
  void allow_restores(bool force);

  // For a stamp that a client was given. The store may then lose it by a restore alone.
  const State& seen(Stamp stamp);
  const State& at(Stamp stamp) const { return *epochs_.at(stamp.epoch).states.at(stamp.version); }
  // What the restore that opened this epoch left behind. Null if it was opened by a start.
  const State* abandoned_by(std::uint64_t epoch) const;

  void check_checkpoint(const std::shared_ptr<FileSystem>& files,
                        const StoredCheckpoint& checkpoint);
  // Call it at the end: nothing that was seen is lost, and nothing that was refused is there.
  void check_promises() const;

  std::size_t orphans_dropped() const { return orphans_dropped_; }

 private:
  struct Span {
    std::vector<std::shared_ptr<const State>> states;  // By version, from 0.
    std::uint64_t previous = 0;                        // The epoch that the lead had before.
    Version start = 0;
    bool is_restore = false;
    Version seen = 0;
  };

  struct Doer {
    Program program;
    bool is_restorer = false;
  };

  void check_guard(const State& from, const State& to) const;
  void check_is_orphan(TableId draft) const;

  std::shared_ptr<const State> empty_ = std::make_shared<State>();
  std::map<std::uint64_t, Span> epochs_;
  std::uint64_t epoch_ = 0;
  std::uint64_t last_restore_ = 0;
  std::vector<Doer> doers_;  // By deed.
  std::map<std::pair<ClientId, std::uint64_t>, std::pair<Deed, Change>> attempts_;
  std::set<Deed> refused_;
  std::map<TableId, Deed> new_drafts_;  // Those of this epoch.
  bool may_restore_ = false;
  bool may_force_ = false;
  std::size_t orphans_dropped_ = 0;
  std::map<std::pair<Mark, Id>, float> marked_rows_;
};

}  // namespace embank::testing
