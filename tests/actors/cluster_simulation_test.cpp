// Whole clusters under lost, repeated and delayed messages, and crashes between any two events.
#include <doctest/doctest.h>

#include "core/specs/spec_json.h"
#include "storage/checkpoint/checkpoint_table.h"
#include "tests/actors/simulated_client.h"
#include "tests/actors/simulated_operator.h"

namespace embank::testing {
namespace {

constexpr std::uint64_t kStormyBeats = 40;
constexpr std::uint64_t kLongestDelay = 20;  // Of a message, in beats.
constexpr std::uint64_t kBeatsToRecover = 400;

struct Totals {
  std::uint64_t acknowledged = 0;
  std::uint64_t crashes = 0;
  std::uint64_t rollbacks = 0;
  std::uint64_t resolved = 0;
  std::uint64_t alters = 0;
  std::uint64_t named_rounds = 0;
  std::uint64_t mistakes = 0;
  std::uint64_t refusals = 0;
  std::uint64_t checkpoints = 0;
  std::uint64_t checkpoints_of_other_leads = 0;  // Where the lead is not node 0.
  std::uint64_t observations = 0;
};

// The moduli here and in settings_for() share no factor, so that every combination comes up.
NodeNumber nodes_for(std::uint64_t seed) {
  if (seed % 5 == 4) return 1;
  return seed % 3 == 0 ? 2 : 3;
}

StoreSettings settings_for(std::uint64_t seed) {
  StoreSettings settings;
  if (seed % 4 == 3) settings.training = {TrainingMode::sync, 2};
  // Parts then wait for room, and clients release theirs.
  if (seed % 13 < 2) settings.max_prepared_bytes = 1;
  for (const char* name : kTables) {
    settings.tables.push_back(parse_spec(name, concat(R"({"dim": )", kMostPushes, R"(,
        "initializer": "zeros", "optimizer": {"kind": "sgd", "lr": 1}})")));
    settings.stated_options[name] = concat(R"({"dim": )", kMostPushes, "}");
  }
  StorageSettings& storage = settings.storage;
  storage.every.reset();
  storage.keep = 2;
  if (seed % 11 != 0) storage.checkpoint_dir = kCheckpointFolder;
  if (seed % 11 > 1) storage.data_dir = "/data";
  if (seed % 11 == 2) storage.durability = Durability::checkpoint;
  if (seed % 11 > 7) storage.durability = Durability::fsync;
  return settings;
}

class Run {
 public:
  Run(std::uint64_t seed, Totals& totals)
      : settings_(settings_for(seed)),
        cluster_(seed, settings_, nodes_for(seed), seed % 7 % nodes_for(seed)),
        operator_(cluster_, settings_.storage),
        totals_(totals) {
    // A quarter of the runs have two jobs that name their rounds, on nodes that state no mode.
    const bool names_rounds = seed % 4 == 1;
    for (std::uint32_t i = 0; i < (names_rounds ? 4 : 2); ++i) {
      const Round round{1 + i / 2, i % 2, 2};
      clients_.emplace_back(cluster_, ledger_, round.rank,
                            names_rounds ? std::optional(round) : std::nullopt);
    }
    // Most runs destroy nothing, so that any loss in them is a failure.
    destroys_ = !settings_.storage.logs_changes() || cluster_.chance(35);
    makes_mistakes_ = !destroys_ && cluster_.chance(60);
  }

  // The first phase of a run: the clients work while faults strike.
  void storm() {
    const auto percent = [&] { return static_cast<unsigned>(cluster_.draw(3) * 7); };
    cluster_.weather = {percent(), percent(), percent(), SimulatedCluster::Actor(cluster_.draw(4))};
    const std::uint64_t steps_between_faults = 100 + cluster_.draw(900);
    while (cluster_.beats() < kStormyBeats) {
      if (cluster_.draw(steps_between_faults) == 0) inject_fault();
      if (step() && cluster_.draw(150) != 0) continue;
      for (NodeNumber node = 0; node < cluster_.size(); ++node) {
        if (!cluster_.is_running(node) && cluster_.chance(50)) operator_.start(node);
      }
      if (cluster_.chance(15)) operator_.mend_disks();
      if (settings_.storage.has_checkpoints()) administer();
      beat(true);
    }
  }

  // The faults end, and the cluster must answer everybody.
  void calm() {
    cluster_.weather = {};
    while (!is_quiet()) calm_beat();
    for (SimulatedClient& client : clients_) client.make_last_call();
    while (!clients_are_idle()) calm_beat();
  }

  void check() {
    const Observation last = final_state();
    std::vector<bool> survives(ledger_.pushes.size());
    for (std::size_t k = 0; k < survives.size(); ++k) survives[k] = check_push(k, last);
    check_rounds(survives);
    for (const Observation& observation : ledger_.observations)
      check_observation(observation, survives);
    for (const Ledger::Assurance& each : ledger_.assurances) check_assurance(each, survives);
    if (settings_.storage.has_checkpoints()) check_checkpoints(survives);
    REQUIRE((may_tell_of_loss() || ledger_.rollbacks == 0));
    totals_.mistakes += operator_.mistakes();
    totals_.refusals += operator_.refusals();
    totals_.rollbacks += ledger_.rollbacks;
    totals_.resolved += ledger_.resolved;
    totals_.alters += ledger_.alters;
  }

 private:
  // A lost directory alone excuses no loss: the cluster must wait for the operator's consent.
  bool may_lose() const {
    return !settings_.storage.logs_changes() || is_excused_ || operator_.has_consented();
  }

  bool may_tell_of_loss() const { return may_lose() || operator_.may_have_lost_an_epoch(); }

  void beat(bool may_begin) {
    cluster_.beat();
    for (SimulatedClient& client : clients_) client.beat(may_begin);
  }

  bool step() {
    for (SimulatedClient& client : clients_) client.run();
    return cluster_.step();
  }

  void calm_beat() {
    REQUIRE(cluster_.beats() < kStormyBeats + kBeatsToRecover);
    operator_.mend_all();
    beat(false);
    while (step()) continue;
  }

  bool clients_are_idle() const { return std::ranges::all_of(clients_, &SimulatedClient::is_idle); }

  void inject_fault() {
    const auto node = static_cast<NodeNumber>(cluster_.draw(cluster_.size()));
    const std::uint64_t kind = cluster_.draw(10);
    if (kind < 2) return cluster_.freeze(node, cluster_.chance(10) ? 110 : cluster_.draw(12));
    if (makes_mistakes_ && cluster_.chance(50))
      return operator_.make_mistake(node, has_acknowledged());
    if (destroys_ && !settings_.storage.data_dir.empty() && cluster_.chance(10)) {
      return operator_.wipe(node);
    }
    ++totals_.crashes;
    if (kind < 5 && settings_.storage.durability == Durability::fsync) return cluster_.lose_power();
    cluster_.kill(node);
    if (!destroys_ || settings_.storage.data_dir.empty()) return;
    if (kind == 6) operator_.damage_log(node);
    if (kind == 8) operator_.wipe(node);
    if (kind == 7 || kind == 9) operator_.cut_log_short(node);
    // Nobody can tell the loss of a lead's last records from a crash before they were written.
    is_excused_ = is_excused_ || (node == cluster_.lead() && kind >= 6 && kind != 8);
  }

  bool has_acknowledged() const {
    return std::ranges::any_of(
        ledger_.pushes, [](const Ledger::Push& push) { return push.acknowledged.has_value(); });
  }

  void administer() {
    JobRequest job{JobRequest::Kind::checkpoint, 1 + cluster_.beats()};
    job.full = cluster_.chance(20);
    job.restore.force = cluster_.chance(80);
    if (destroys_ && cluster_.chance(20)) job.kind = JobRequest::Kind::restore;
    if (!cluster_.chance(10)) return;
    is_excused_ = is_excused_ || job.kind == JobRequest::Kind::restore;
    cluster_.send<JobRequest>(cluster_.lead(), job, {}, 3, [](const auto&) {});
  }

  template <class Request>
  std::optional<typename Request::Reply> ask_lead(const Request& request, Stamp seen = {}) {
    std::optional<typename Request::Reply> reply;
    const auto waits = std::make_shared<bool>(true);
    cluster_.send<Request>(cluster_.lead(), request, seen, 0,
                           [&, waits](const Call<Request>& call) {
                             if (*waits && !call.error()) reply = call.reply;
                           });
    while (step()) continue;
    *waits = false;
    return reply;
  }

  // No client waits, no job runs, and every node has heard of the last version.
  bool is_quiet() {
    if (cluster_.beats() <= kStormyBeats + kLongestDelay || !clients_are_idle()) return false;
    const std::optional<Description> lead = ask_lead(Describe{.everything = true});
    if (!lead || lead->waiting_pushes > 0 || (lead->storage && lead->storage->checkpoint_running)) {
      return false;
    }
    last_ = lead->stamp;
    const auto caught_up = std::make_shared<std::size_t>();
    for (NodeNumber node = 0; node < cluster_.size(); ++node) {
      observe(cluster_, ledger_, node, last_, [caught_up] { ++*caught_up; });
    }
    while (step()) continue;
    return *caught_up == cluster_.size();
  }

  Observation final_state() const {
    Observation all{last_};
    for (const Observation& each : ledger_.observations) {
      if (each.stamp.epoch == last_.epoch && each.stamp.version == last_.version) {
        all.cells.insert(each.cells.begin(), each.cells.end());
      }
    }
    REQUIRE(all.cells.size() >= kIds * kTables.size());
    return all;
  }

  // Whether the lead still has that stamp, or would tell a client that had seen it of a rollback.
  bool is_in_history(Stamp stamp) {
    const auto [known, is_new] = in_history_.try_emplace({stamp.epoch, stamp.version});
    if (is_new) known->second = ask_lead(Describe(), stamp).has_value();
    REQUIRE((known->second || may_tell_of_loss()));
    return known->second;
  }

  // Whether the observation has push k. Fails unless that is in all its cells or in none, and once.
  bool is_applied(std::size_t k, const Observation& observation) const {
    std::optional<float> times;
    for (const auto& [cell, columns] : observation.cells) {
      const float expected =
          ledger_.pushes[k].cells.contains(cell) ? times.emplace(times.value_or(columns[k])) : 0;
      if (columns[k] != expected || (expected != 0 && expected != 1)) {
        FAIL("push ", k, " was applied ", columns[k], " times to ", cell.first, " ", cell.second);
      }
    }
    return times == 1;
  }

  bool shows(const Observation& observation, std::size_t k) const {
    return std::ranges::any_of(ledger_.pushes[k].cells,
                               [&](const Cell& cell) { return observation.cells.contains(cell); });
  }

  bool check_push(std::size_t k, const Observation& last) {
    INFO("push ", k);
    const Ledger::Push& push = ledger_.pushes[k];
    const bool survives = is_applied(k, last);
    REQUIRE(!(push.refused && survives));
    if (!push.acknowledged || push.cells.empty()) return survives;
    ++totals_.acknowledged;
    // What was acknowledged is kept, or its loss is both excused and known to the store.
    REQUIRE((survives || (may_lose() && !is_in_history(*push.acknowledged))));
    return survives;
  }

  // Pushes share a version only if they are different ranks of one job.
  void check_rounds(const std::vector<bool>& survives) {
    std::map<Version, std::optional<Round>> by_version;
    for (std::size_t k = 0; k < survives.size(); ++k) {
      const Ledger::Push& push = ledger_.pushes[k];
      if (!survives[k] || !push.acknowledged) continue;
      const auto [first, is_first] = by_version.try_emplace(push.acknowledged->version, push.round);
      if (is_first) continue;
      const std::optional<Round>& other = first->second;
      REQUIRE((push.round && other && push.round->job == other->job &&
               push.round->rank != other->rank));
      if (push.round.value().job != 0) ++totals_.named_rounds;
    }
  }

  // An observation has exactly the pushes up to its version.
  void check_observation(const Observation& observation, const std::vector<bool>& survives) {
    const bool counts = is_in_history(observation.stamp);
    for (std::size_t k = 0; k < survives.size(); ++k) {
      const bool applied = is_applied(k, observation);
      const std::optional<Stamp>& acknowledged = ledger_.pushes[k].acknowledged;
      if (!counts || !shows(observation, k) || (survives[k] && !acknowledged)) continue;
      if (applied != (survives[k] && acknowledged->version <= observation.stamp.version)) {
        FAIL("version ", observation.stamp.version, std::string(applied ? " has" : " lacks"),
             " push ", k);
      }
    }
    ++totals_.observations;
  }

  // A client whose pushes were lost is told so before any call of its succeeds without them.
  void check_assurance(const Ledger::Assurance& assurance, const std::vector<bool>& survives) {
    for (const std::size_t k : assurance.pushes) {
      if (!survives[k] && !ledger_.pushes[k].cells.empty() && is_in_history(assurance.stamp)) {
        FAIL("the client of push ", k, " was not told of its loss");
      }
    }
  }

  // A checkpoint is the whole store at one version.
  void check_checkpoints(const std::vector<bool>& survives) {
    std::array<Id, kIds> ids{};
    std::iota(ids.begin(), ids.end(), 0);
    const CheckpointFolder folder(*cluster_.files(), kCheckpointFolder);
    for (const StoredCheckpoint* stored : folder.kept(settings_.storage.keep)) {
      const auto chain =
          std::make_shared<const CheckpointChain>(cluster_.files(), stored->directory);
      Observation observation{stored->manifest.stamp()};
      for (const StoredTable& table : chain->newest().manifest.tables) {
        if (table.spec.dim != kMostPushes) continue;
        const Rows rows = allocate_rows(table.spec, kIds, false);
        CheckpointTable(*chain, table).read(ids, rows);
        observation.add(table.spec.name, ids, rows.rows);
      }
      for (const DenseValues& each : chain->dense()) observation.add(each.name, {{0}}, each.values);
      INFO("checkpoint ", stored->directory.string());
      check_observation(observation, survives);
      ++totals_.checkpoints;
      if (cluster_.lead() != 0) ++totals_.checkpoints_of_other_leads;
    }
  }

  StoreSettings settings_;
  Ledger ledger_;
  SimulatedCluster cluster_;
  SimulatedOperator operator_;
  Totals& totals_;
  std::list<SimulatedClient> clients_;
  bool destroys_ = false;        // Whether this run damages logs and restores checkpoints.
  bool makes_mistakes_ = false;  // Whether the operator makes mistakes that can be undone.
  bool is_excused_ = false;  // Whether something has happened that may lose acknowledged pushes.
  Stamp last_;
  std::map<std::pair<std::uint64_t, Version>, bool> in_history_;
};

TEST_CASE("a member's terms cannot overflow the lead's stack") {
  const std::string deep = std::string(200'000, '[') + std::string(200'000, ']');
  const std::string terms = R"({"the protocol version": )" + deep + "}";
  CHECK_FALSE(difference_in_terms(terms_of({}), terms).empty());
}

TEST_CASE("a cluster keeps its promises under any faults") {
  const std::uint64_t first = seeds_to_run().first;
  const std::uint64_t seeds = seeds_to_run().count;
  Totals totals;
  for (std::uint64_t seed = first; seed < first + seeds; ++seed) {
    INFO("seed ", seed);
    Run run(seed, totals);
    REQUIRE_NOTHROW(run.storm());
    REQUIRE_NOTHROW(run.calm());
    REQUIRE_NOTHROW(run.check());
  }
  MESSAGE(seeds, " seeds: ", totals.acknowledged, " pushes acknowledged, ", totals.alters,
          " alters, ", totals.crashes, " crashes, ", totals.mistakes,
          " mistakes with folders and disks, ", totals.refusals, " refusals, ", totals.rollbacks,
          " rollbacks met, ", totals.resolved, " unknown outcomes resolved, ", totals.checkpoints,
          " checkpoints and ", totals.observations, " reads checked");
  if (seeds < 100) return;
  CHECK(totals.acknowledged > 4 * seeds);
  CHECK(totals.alters > seeds / 2);
  CHECK(totals.named_rounds > seeds / 10);
  CHECK(totals.crashes > seeds);
  CHECK(totals.mistakes > seeds / 10);
  CHECK(totals.refusals > seeds / 10);
  CHECK(totals.rollbacks > seeds / 10);
  CHECK(totals.resolved > seeds / 10);
  CHECK(totals.checkpoints > seeds / 2);
  CHECK(totals.checkpoints_of_other_leads > seeds / 10);
}

}  // namespace
}  // namespace embank::testing
