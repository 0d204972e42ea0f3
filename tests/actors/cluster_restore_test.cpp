// Restores of a simulated cluster, in circumstances that random faults seldom bring about.
#include <doctest/doctest.h>

#include "client/routing/by_node.h"
#include "core/specs/spec_json.h"
#include "tests/actors/simulated_cluster.h"

namespace embank::testing {
namespace {

// Two nodes, a checkpoint, and one change since.
class Restorable {
 public:
  explicit Restorable(std::uint64_t seed) : cluster(seed, settings(), 2) {
    for (NodeNumber node = 0; node < cluster.size(); ++node) cluster.start(node);
    run(10);
    submit(JobRequest::Kind::checkpoint);
    run(10);
    Change change{CreateTable{spec("later")}};
    cluster.send<Change>(cluster.lead(), commit_request_of(change), {}, 10, [](const auto&) {});
    run(10);
    REQUIRE(version() == 2);
  }

  void submit(JobRequest::Kind kind) {
    JobRequest job{kind, ++jobs_};
    job.restore.force = true;  // No undo checkpoint can be written while a node is down.
    cluster.send<JobRequest>(cluster.lead(), job, {}, 10, [](const auto&) {});
  }

  void run(int beats) {
    for (; beats > 0; --beats) {
      cluster.beat();
      while (cluster.step()) continue;
    }
  }

  // The lead's version, or nothing if it no longer serves.
  std::optional<Version> version() {
    std::optional<Version> found;
    cluster.send<Describe>(cluster.lead(), {}, {}, 0, [&found](const Call<Describe>& call) {
      if (!call.error()) found = call.reply.stamp.version;
    });
    run(1);
    return found;
  }

  SimulatedCluster cluster;

 private:
  static TableSpec spec(const char* name) { return parse_spec(name, R"({"dim": 1})"); }

  static StoreSettings settings() {
    StoreSettings settings;
    settings.tables = {spec("t")};
    settings.storage.every.reset();
    settings.storage.checkpoint_dir = "/checkpoints";
    settings.storage.data_dir = "/data";
    return settings;
  }

  std::uint64_t jobs_ = 0;
};

TEST_CASE("a restore waits for the log to be cut for a checkpoint that has already failed") {
  Restorable store(0);
  store.cluster.stalled = SimulatedCluster::Actor::log;
  store.submit(JobRequest::Kind::checkpoint);
  store.run(1);
  store.cluster.kill(1);
  store.run(2 * kBeatsUntilDown);
  store.submit(JobRequest::Kind::restore);
  store.run(1);
  store.cluster.stalled = SimulatedCluster::Actor::none;
  store.run(10);
  CHECK(store.version().value_or(0) == 1);
}

TEST_CASE("a lead that could not load a restore outlives the parts that it had prepared") {
  std::size_t failed_loads = 0;
  for (std::size_t at = 1;; ++at) {
    INFO("operation ", at);
    Restorable store(at);
    store.cluster.kill(1);
    store.run(kBeatsUntilDown);
    PushGradients push;
    push.tables.push_back({{"t", 1}});
    push.tables[0].ids = Array<const Id>::copy_of({{0, 1, 2, 3}});
    push.tables[0].values = Array<const float>::copy_of({{1, 1, 1, 1}});
    const PartOnNode part = parts_of({push}, store.cluster.map()).at(0);
    store.cluster.send<Change>(part.node, part.change, {}, 10,
                               [](const Call<Change>& call) { REQUIRE_FALSE(call.error()); });
    store.run(1);
    store.cluster.files()->set_fault({at, true});
    store.submit(JobRequest::Kind::restore);
    store.run(1);
    if (!store.cluster.files()->fault_was_met()) break;
    store.cluster.files()->set_fault({});
    REQUIRE_NOTHROW(store.run(3 * kBeatsUntilDown));
    if (!store.version()) ++failed_loads;
  }
  CHECK(failed_loads > 0);
}

}  // namespace
}  // namespace embank::testing
