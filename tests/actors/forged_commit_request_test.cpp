// A client that prepares one change on a cluster's nodes, and asks the lead to commit another.
#include <doctest/doctest.h>

#include "client/routing/by_node.h"
#include "core/specs/spec_json.h"
#include "tests/actors/simulated_cluster.h"

namespace embank::testing {
namespace {

class Forger {
 public:
  Forger() : cluster_(0, settings(), 2) {
    for (NodeNumber node = 0; node < cluster_.size(); ++node) cluster_.start(node);
    run(10);
  }

  static Change dense(ChangeKind kind, std::uint64_t size, Optimizer optimizer = {}) {
    const auto values = Array<const float>::copy_of(std::vector(size, 1.0F));
    Change change{empty_operation(kind)};
    change.set_parts({}, {DensePart{"w", {size}, 0, values}});
    if (auto* const init = change.as<InitDense>()) init->optimizer = optimizer;
    return change;
  }

  static Change removal(TableId table) {
    return {RemoveRows{{TablePart{TableRef{"t", table}, Array<const Id>::copy_of({{7}})}}}};
  }

  std::optional<ChangeReply> send(NodeNumber node, const Change& change) {
    std::optional<ChangeReply> reply;
    cluster_.send<Change>(node, change, {}, 10, [&](const Call<Change>& call) {
      if (!call.error()) reply = call.reply;
    });
    run(1);
    return reply;
  }

  std::optional<ChangeReply> prepare(const Change& change) {
    const PartOnNode part = parts_of(change, cluster_.map()).at(0);
    return send(part.node, part.change);
  }

  bool commits(const std::vector<Change>& prepared, const Change& claimed) {
    Change commit_request = commit_request_of(claimed);
    for (const Change& change : prepared)
      commit_request.parts.push_back(prepare(change).value().ticket);
    return send(cluster_.lead(), commit_request).has_value();
  }

 private:
  static StoreSettings settings() {
    StoreSettings settings;
    settings.tables = {parse_spec("t", R"({"dim": 1})")};
    return settings;
  }

  void run(int beats) {
    for (; beats > 0; --beats) {
      cluster_.beat();
      while (cluster_.step()) continue;
    }
  }

  SimulatedCluster cluster_;
};

TEST_CASE("a commit request must have the dense shapes and the optimizer of its parts") {
  Forger client;
  const Change init = Forger::dense(ChangeKind::init_dense, 2);
  CHECK_FALSE(client.commits({init}, Forger::dense(ChangeKind::init_dense, 64)));
  CHECK_FALSE(client.commits({init}, Forger::dense(ChangeKind::init_dense, 2, Optimizer::adam(1))));
  CHECK_FALSE(client.commits({}, init));
  CHECK(client.commits({init}, init));

  const Change push = Forger::dense(ChangeKind::push, 2);
  CHECK_FALSE(client.commits({push}, Change()));
  CHECK(client.commits({push}, push));
}

TEST_CASE("a node has one part of a change, which names its tables by their ids") {
  Forger client;
  const Change removal = Forger::removal(1);
  CHECK_FALSE(client.commits({removal, removal}, removal));
  CHECK(client.commits({removal}, removal));
  CHECK_FALSE(client.prepare(Forger::removal(0)).has_value());
}

}  // namespace
}  // namespace embank::testing
