// The record of what a simulated cluster has told its clients, to be checked at the end of a run.
//
// Push number k adds 1 to column k of each row and dense parameter that it names. So any number
// that is read says how often that one push was applied there.
#pragma once

#include "tests/actors/simulated_cluster.h"

namespace embank::testing {

inline constexpr std::size_t kMostPushes = 24;
inline constexpr std::array kTables{"a", "b"};
inline constexpr std::array kParameters{"w", "x", "y", "z"};
inline constexpr std::size_t kIds = 8;

// A row of a table, or a dense parameter.
using Cell = std::pair<std::string, Id>;

// What some cells held at one version.
struct Observation {
  Stamp stamp;
  std::map<Cell, std::vector<float>> cells;

  void add(const std::string& table, std::span<const Id> ids, std::span<const float> rows);
};

struct Ledger {
  // A push that is neither acknowledged nor refused may or may not have been applied.
  struct Push {
    std::set<Cell> cells;
    std::optional<Stamp> acknowledged;  // With the version that it took.
    bool refused = false;
    std::optional<Round> round;  // The one that it had to wait for.
  };

  // A call succeeded at this stamp, and its client had heard of no rollback that undid these
  // earlier pushes of its own. The store must therefore have had them.
  struct Assurance {
    Stamp stamp;
    std::vector<std::size_t> pushes;
  };

  std::vector<Push> pushes;
  std::vector<Observation> observations;
  std::vector<Assurance> assurances;
  std::size_t rollbacks = 0;
  std::size_t resolved = 0;
  std::size_t alters = 0;
};

// Reads all that one node holds, without a client, and adds it to the ledger. `on_rows` runs if the
// node answers.
void observe(SimulatedCluster& cluster, Ledger& ledger, NodeNumber node, Stamp seen,
             const std::function<void()>& on_rows = {});

}  // namespace embank::testing
