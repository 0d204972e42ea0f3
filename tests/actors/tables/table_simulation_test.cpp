// Alters, renames, loads, tags and restores while programs train, on clusters that lose messages
// and whose nodes are killed at any step. One, two or three nodes must all hold what the same plain
// model holds, bit for bit.
#include <doctest/doctest.h>

#include "tests/actors/tables/program.h"

namespace embank::testing {
namespace {

class TableRun {
 public:
  TableRun(std::uint64_t seed, Tally& tally)
      : settings_(settings_of_seed(seed)),
        cluster_(seed, settings_, nodes_of_seed(seed), seed % 7 % nodes_of_seed(seed)),
        tally_(tally),
        votes_(cluster_.size()) {
    cluster_.on_epoch = [this](const History& history) { timeline_.open_epoch(history); };
    cluster_.on_decision = std::bind_front(&TableRun::on_decision, this);
    cluster_.on_message = std::bind_front(&TableRun::on_message, this);
    for (const std::optional<std::uint32_t> rank : {std::optional(0U), {1U}, {}})
      programs_.emplace_back(cluster_, timeline_, tally, rank, seed % 4 == 1);
  }

  // The programs work while faults strike.
  void storm() {
    constexpr std::uint64_t kBeats = 40;
    const auto percent = [&] { return static_cast<unsigned>(cluster_.draw(3) * 3); };
    cluster_.weather = {percent(), percent(), percent(), SimulatedCluster::Actor(cluster_.draw(4))};
    const std::uint64_t steps_between_faults = 200 + cluster_.draw(2000);
    start_nodes(100);
    while (cluster_.beats() < kBeats) {
      if (cluster_.draw(steps_between_faults) == 0) strike(cluster_.draw(cluster_.size()));
      if (aim_ && aim_->steps-- == 0) strike(std::exchange(aim_, {})->node);
      if (step() && cluster_.draw(300) != 0) continue;
      start_nodes(60);
      beat(true);
    }
  }

  // The faults end, and so do the programs. Their drafts must go, and their parts' leases run out.
  void calm() {
    // A part may still be on its way for 20 beats, before its lease begins.
    constexpr int kBeatsOfLeasesAndPatience = 20 + 48;
    cluster_.weather = {};
    start_nodes(100);
    run_until([&] { return std::ranges::all_of(programs_, &TableProgram::is_idle); });
    for (TableProgram& program : programs_) program.die();
    for (int beats = 0; beats < kBeatsOfLeasesAndPatience; ++beats) calm_beat();
    run_until([&] { return describe_nodes() && nodes_.front().drafts.empty(); });
  }

  void check() {
    check_nodes();
    check_nothing_is_reserved();
    programs_.front().begin_last_work();
    run_until([&] { return programs_.front().is_idle(); });
    timeline_.check_promises();
    const CheckpointFolder folder(*cluster_.files(), kCheckpointFolder);
    for (const StoredCheckpoint& each : folder.all())
      timeline_.check_checkpoint(cluster_.files(), each);
    programs_.back().check_tags(folder);
    tally_["orphan dropped"] += timeline_.orphans_dropped();
  }

 private:
  // A fault that is due in the middle of a rewrite.
  struct Aim {
    NodeNumber node = 0;
    std::uint64_t steps = 0;
  };

  // The moduli here and in settings_of_seed() share no factor, so that every combination comes up.
  static NodeNumber nodes_of_seed(std::uint64_t seed) {
    return std::array<NodeNumber, 5>{3, 1, 3, 2, 3}.at(seed % 5);
  }

  static StoreSettings settings_of_seed(std::uint64_t seed) {
    StoreSettings settings;
    if (seed % 4 == 3) settings.training = {TrainingMode::sync, 2};
    // So little memory refuses some alters, and has the shards charge each part that they hold.
    if (seed % 11 < 3) settings.memory = std::uint64_t{1024} << (seed % 11 * 3);
    settings.storage = {.data_dir = "/data", .checkpoint_dir = kCheckpointFolder, .every = {}};
    settings.storage.keep = 2;
    if (seed % 3 == 0) settings.storage.durability = Durability::fsync;
    if (seed % 13 < 4) settings.storage.every_versions = 7;
    return settings;
  }

  void on_decision(NodeNumber node, const Decision& decision) {
    if (node == cluster_.lead()) {
      timeline_.decide(decision);
      if (!decision.moved.empty()) ++tally_["rows moved between nodes"];
      if (decision.commit_request) take_aim(node, 3, 6);
    } else if (!decision.moved.empty() && votes_[node] != decision.version) {
      ++tally_["member caught up without a vote"];
    }
  }

  void on_message(NodeNumber from, const std::string& message) {
    if (from != cluster_.lead()) {
      const Heartbeat heartbeat = decode_heartbeat(message);
      if (!heartbeat.vote) return;
      votes_[from] = heartbeat.stamp.version + 1;
      if (heartbeat.vote->vote.refusal) ++tally_["member voted no"];
      take_aim(from, 8, 12);
    } else if (const auto request = decode_append(message).rewrite; request && request->owed) {
      if (!request->moved.empty()) ++tally_["second vote"];
      take_aim(cluster_.draw(cluster_.size()), request->moved.empty() ? 3 : 10, 40);
    }
  }

  void take_aim(NodeNumber node, unsigned percent, std::uint64_t most_steps) {
    if (!aim_ && cluster_.chance(percent)) aim_ = {node, cluster_.draw(most_steps)};
  }

  void strike(NodeNumber node) {
    if (cluster_.chance(15)) return cluster_.freeze(node, cluster_.draw(8));
    ++tally_["crash"];
    if (settings_.storage.durability == Durability::fsync && cluster_.chance(20)) {
      cluster_.lose_power();
    } else {
      cluster_.kill(node);
    }
    start_nodes(50);
  }

  void start_nodes(unsigned percent) {
    for (NodeNumber node = 0; node < cluster_.size(); ++node) {
      if (cluster_.is_running(node) || !cluster_.chance(percent)) continue;
      votes_[node] = 0;
      cluster_.start(node);
    }
  }

  bool step() {
    for (TableProgram& program : programs_) program.run();
    return cluster_.step();
  }

  void beat(bool may_begin) {
    cluster_.beat();
    for (TableProgram& program : programs_) program.beat(may_begin);
  }

  void calm_beat() {
    beat(false);
    while (step()) continue;
  }

  void run_until(const std::function<bool()>& is_done) {
    constexpr int kBeatsToRecover = 200;
    for (int beats = 0; !is_done(); ++beats) {
      REQUIRE(beats < kBeatsToRecover);
      calm_beat();
    }
  }

  template <class Request>
  std::optional<typename Request::Reply> ask(NodeNumber node, const Request& request) {
    const auto reply = std::make_shared<std::optional<typename Request::Reply>>();
    cluster_.send<Request>(node, request, {}, 0, [reply](const Call<Request>& call) {
      if (!call.error()) *reply = call.reply;
    });
    while (step()) continue;
    return *reply;
  }

  // False unless all answer, at one stamp.
  bool describe_nodes() {
    nodes_.clear();
    for (NodeNumber node = 0; node < cluster_.size(); ++node) {
      std::optional<Description> own = ask(node, Describe{.everything = true, .usage = true});
      if (!own) return false;
      const Stamp stamp = nodes_.emplace_back(std::move(*own)).stamp;
      if (stamp.epoch != nodes_[0].stamp.epoch || stamp.version != nodes_[0].stamp.version)
        return false;
    }
    return true;
  }

  // A row that stayed behind on the node that it left would be read by nobody, but is counted here.
  void check_nodes() {
    const TableModel& model = timeline_.seen(nodes_.front().stamp).model;
    std::map<std::string, std::uint64_t> rows;
    for (const Description& node : nodes_) {
      REQUIRE(node.problem == "");
      model.check_catalog(node.tables, node.drafts);
      for (const TableInfo& table : node.tables) rows[table.spec.name] += total_usage(table).rows;
    }
    for (const auto& [name, table] : model.tables()) REQUIRE(rows[name] == table.rows.size());
  }

  // An alter that one node refuses must leave no room reserved on the others. A rename ends all
  // reservations for the table, so it must find none to give back.
  void check_nothing_is_reserved() {
    const std::vector<std::uint64_t> before = memory_in_use();
    ChangeId id{ask(cluster_.lead(), Hello()).value().client};
    const auto commits = [&](Operation operation) {
      ++id.sequence;
      const Change change{std::move(operation), id};
      timeline_.note_attempt(timeline_.begin({}, false), change);
      const bool is_alone = cluster_.size() == 1;
      return ask(cluster_.lead(), is_alone ? change : commit_request_of(change)).has_value();
    };
    const auto& tables = timeline_.at(nodes_.front().stamp).model.tables();
    for (const auto& [name, table] : tables) {
      if (const Id last = table.rows.empty() ? 0 : table.rows.rbegin()->first; last > 0) {
        REQUIRE_FALSE(commits(
            AlterTable{name, concat(R"({"optimizer": "adam", "vocabulary_size": )", last, "}")}));
        REQUIRE(memory_in_use() == before);
      }
      REQUIRE(commits(RenameTable{name, name + "'"}));
    }
    REQUIRE(memory_in_use() == before);
    for (const std::uint64_t bytes : before) REQUIRE((bytes == 0 || !tables.empty()));
  }

  std::vector<std::uint64_t> memory_in_use() const {
    std::vector<std::uint64_t> bytes(cluster_.size());
    for (NodeNumber node = 0; node < cluster_.size(); ++node)
      bytes[node] = cluster_.memory_of(node).used;
    return bytes;
  }

  StoreSettings settings_;
  Timeline timeline_;
  SimulatedCluster cluster_;
  Tally& tally_;
  std::vector<Version> votes_;  // For each node, the version that its process last voted on.
  std::optional<Aim> aim_;
  std::vector<Description> nodes_;
  std::list<TableProgram> programs_;
};

TEST_CASE("tables that are altered, renamed, loaded and restored stay equal to a plain model") {
  // A run takes several times as long as one of the ledger's.
  const Seeds seeds = seeds_to_run(4);
  Tally tally;
  for (std::uint64_t seed = seeds.first; seed < seeds.first + seeds.count; ++seed) {
    INFO("seed ", seed);
    TableRun run(seed, tally);
    REQUIRE_NOTHROW(run.storm());
    REQUIRE_NOTHROW(run.calm());
    REQUIRE_NOTHROW(run.check());
  }
  std::vector<std::string> counts;
  for (const auto& [what, count] : tally) counts.push_back(concat(what, " ", count));
  MESSAGE(seeds.count, " seeds: ", join(counts));
  if (seeds.count < 500) return;
  for (const char* what : {"push",
                           "push repeated",
                           "alter",
                           "alter refused",
                           "alter without room",
                           "adoption",
                           "restart",
                           "hyperparameters",
                           "rename",
                           "spec of an import",
                           "publish to keep",
                           "publish to replace",
                           "publish to merge",
                           "orphan dropped",
                           "rows moved between nodes",
                           "second vote",
                           "member voted no",
                           "member caught up without a vote",
                           "tag",
                           "untag",
                           "guarded restore",
                           "forced restore",
                           "restore refused",
                           "restore undone",
                           "restore of a tag",
                           "restore of an abandoned checkpoint"}) {
    INFO(std::string(what));
    CHECK(tally[what] > seeds.count / 200);
  }
}

}  // namespace
}  // namespace embank::testing
