// A job is one training run, which may have many clients. A store tells jobs apart so that one of
// them does not undo another's work by a restore. In the lists of names below, an empty name stands
// for the dense parameters.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "embank/error.h"

namespace embank {

// Clients with the same `job` are one job. So are clients with different ranks, if they have the
// same `group` or the store is in sync mode.
struct JobIdentity {
  std::uint64_t job = 0;    // A random number.
  std::uint64_t group = 0;  // 0 for none.
  std::optional<std::uint32_t> rank;
};

// The round that a push belongs to. The store waits for one push from each rank of that job, and
// applies them as one version. A node whose file says `mode = "async"` does not wait.
struct Round {
  // The same on all ranks, and on no rank of another job: draw it at random.
  std::uint64_t job = 0;
  std::uint32_t rank = 0;
  std::uint32_t size = 1;  // The number of ranks.
};

// Lets a restore undo changes to some tables only.
struct RestoreScope {
  // A table counts by its name in the checkpoint, or by its name now.
  std::vector<std::string> tables;
  // These were seen to be empty at that version. They count unless they have changed since.
  std::vector<std::string> empty_tables;
  Version empty_at = 0;
};

struct RestoreOptions {
  bool force = false;  // Undo other jobs' work too.
  // The jobs and groups that count as the caller's, besides its own job.
  std::vector<std::uint64_t> kin;
  std::optional<RestoreScope> scope;
};

struct UsedTable {
  std::string name;
  bool was_pushed_to = false;
  bool was_created = false;
  // It grows with each of the client's pushes, assigns, removes and publishes.
  std::uint64_t changes = 0;
};

// What one client has done with its store.
struct Usage {
  std::vector<UsedTable> tables;
  // Whether a rollback took some of its pushes away, and it has not called create_table since, as
  // a program does that builds its model anew.
  bool has_lost_pushes = false;
};

// What all clients have done with one table.
struct TableActivity {
  std::string name;
  std::uint64_t origin = 0;  // Its first id, which stays through alters and renames.
  Version changed_at = 0;
  // Its latest push, or 0. Those in the checkpoint that the store was started from do not count.
  Version pushed_at = 0;
  bool is_in_training = false;  // Another client that has pushed to it is still connected.
  // If so, for how long no such client's host has answered. It grows if they have all vanished.
  std::uint64_t silent_millis = 0;
};

}  // namespace embank
