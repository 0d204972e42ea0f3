// A client of the simulated cluster, and the ledger that all of them keep.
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

struct Sighting {
  Stamp stamp;
  std::map<Cell, std::vector<float>> cells;

  void add(const std::string& table, std::span<const Id> ids, std::span<const float> rows);
};

struct Ledger {
  struct Push {
    std::set<Cell> cells;
    std::optional<Stamp> acknowledged;  // With the version that it took.
    bool refused = false;
  };

  std::vector<Push> pushes;
  std::vector<Sighting> sightings;
  std::size_t rollbacks = 0;
};

// A read of one node's share of everything. The sighting is added to the ledger.
void look(SimulatedCluster& cluster, Ledger& ledger, NodeNumber node, Stamp seen,
          const std::function<void(Stamp)>& on_rows = {});

// It does what the client library does, and also what a worse one might: it sends the same tickets
// again, and walks away from a change at any point.
class SimulatedClient {
 public:
  SimulatedClient(SimulatedCluster& cluster, Ledger& ledger, std::uint32_t rank)
      : cluster_(cluster), ledger_(ledger), rank_(rank) {}

  // Call it with each beat. It begins something new, or tries again.
  void act(bool may_begin);
  bool is_idle() const { return !change_; }

 private:
  void begin();
  Change make_push();
  void attempt();
  void prepare();
  void commit();
  void resolve();
  // `on_reply` runs only while this attempt is the latest, and not for a rollback.
  template <class Request, class OnReply>
  void ask(NodeNumber node, const Request& request, OnReply on_reply);
  void conclude(const ChangeReply* applied);
  void note(Stamp stamp);

  SimulatedCluster& cluster_;
  Ledger& ledger_;
  std::uint32_t rank_;
  Stamp seen_;
  ChangeId last_id_;
  bool has_dense_ = false;
  std::optional<Change> change_;
  std::size_t push_ = 0;
  Change commit_request_;
  std::size_t unprepared_ = 0;
  bool is_resolving_ = false;
  std::uint64_t attempt_ = 0;
  std::uint64_t retry_at_ = 0;
};

}  // namespace embank::testing
