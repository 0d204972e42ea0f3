// Which checkpoints the setting `keep` leaves. These functions take the checkpoints of one history,
// oldest first, and give some of them in that order. Tags and ancestors are not their concern.
#pragma once

#include "storage/checkpoint/checkpoint_chain.h"

namespace embank {

using Checkpoints = std::vector<const StoredCheckpoint*>;

// The newest `keep` of each kind: automatic ones, requested ones, backups, saves, and the saves of
// each job. Also all of newest_saves().
Checkpoints kept_by_count(const Checkpoints& history, std::size_t keep);

// The newest save of each job. A job is known by the set of tables that it uses.
//
// A job whose tables change leaves its earlier sets behind, and they must not pile up. So a job
// counts as retired once each table that it trained is gone, or is trained by a job that has saved
// since. Only the few retired jobs that saved last are included, since such a job may still be
// running.
Checkpoints newest_saves(const Checkpoints& history);

}  // namespace embank
