// The real coordinator, sequencer and shards in one thread, with mailboxes served in a seeded
// order.
#include <random>

#include "core/specs/spec_json.h"
#include "tests/support/checks.h"
#include "tests/support/queued_node.h"

namespace embank {
namespace {

class Simulation {
 public:
  Simulation(std::uint64_t seed, const StoreSettings& settings)
      : random_(seed), node_(settings, local_file_system(), std::ref(random_)) {}

  template <class Request>
  CallPtr<Request> submit(Request request) {
    auto call = std::make_shared<Call<Request>>();
    call->request = std::move(request);
    call->on_done = [this] { --unanswered_; };
    ++unanswered_;
    node_.coordinator().submit(std::array{AnyCall(call)});
    return call;
  }

  // Delivers up to that many messages. Each mailbox keeps its order.
  void deliver(std::size_t messages = ~std::size_t{0}) {
    for (; messages > 0 && node_.busy_actors() > 0; --messages) {
      node_.serve(random_() % node_.busy_actors());
    }
  }

  std::size_t unanswered() const { return unanswered_; }

 private:
  std::mt19937_64 random_;
  std::size_t unanswered_ = 0;
  testing::QueuedNode node_;
};

const std::vector<std::string> kTables{"a", "b"};
const std::vector<Id> kIds{0, -1, -2, 1, 2, 3, 4, 5, INT64_MIN, INT64_MAX};

// SGD at lr 1 on whole numbers is exact, so one lost or doubled update shows under ==.
struct Model {
  std::map<std::pair<std::string, Id>, float> rows;
  float dense = 0;

  void apply(const Change& change) {
    if (const auto* const drop = change.as<DropTable>()) {
      std::erase_if(rows, [&](const auto& row) { return row.first.first == drop->name; });
    }
    for (const TablePart& part : change.tables()) {
      for (std::size_t i = 0; i < part.ids.size(); ++i) {
        float& row = rows[{part.table.name, part.ids[i]}];
        row = change.kind() == ChangeKind::push     ? row - part.values[i]
              : change.kind() == ChangeKind::assign ? part.values[i]
                                                    : 0;
      }
    }
    for (const DensePart& part : change.dense()) dense -= part.values[0];
  }
};

Change create(const std::string& table) {
  return {CreateTable{parse_spec(table, R"({"dim": 1, "initializer": "zeros",
                                        "optimizer": {"kind": "sgd", "lr": 1}})")}};
}

// One number in fifty is a NaN, which only the shard that gets it can see.
Array<const float> random_values(std::size_t count, std::mt19937_64& random) {
  const auto values = Array<float>::uninitialized(count);
  for (float& value : values) {
    value = random() % 50 == 0 ? std::nanf("") : static_cast<float>(random() % 7);
  }
  return values;
}

Change random_change(std::mt19937_64& random) {
  const auto part_of = [&](const std::string& table, bool with_values) {
    const auto ids = Array<Id>::uninitialized(random() % 6);
    for (Id& id : ids) id = kIds[random() % kIds.size()];
    return TablePart{TableRef{table}, ids, random_values(with_values ? ids.size() : 0, random)};
  };
  const std::string& table = kTables[random() % 2];
  const std::uint64_t draw = random() % 20;
  if (draw == 0) return {DropTable{table}};
  if (draw < 5) return create(table);
  if (draw < 7) return {AssignRows{{part_of(table, true)}}};
  if (draw < 9) return {RemoveRows{{part_of(table, false)}}};
  return {PushGradients{.tables = {part_of("a", true), part_of("b", true), part_of(table, true)},
                        .dense = {DensePart{"w", {}, 0, random_values(1, random)}}}};
}

struct Attempts {
  Change change;
  std::vector<CallPtr<Change>> calls;
};

// The model after each version, from the answers alone.
std::map<Version, Model> replay(const std::vector<Attempts>& changes) {
  std::map<Version, const Change*> applied;
  for (const Attempts& attempts : changes) {
    const Call<Change>& first = *attempts.calls.front();
    for (const auto& retry : attempts.calls) {
      REQUIRE(retry->error().has_value() == first.error().has_value());
      REQUIRE(retry->reply.version == first.reply.version);
    }
    if (first.reply.applied) REQUIRE(applied.emplace(first.reply.version, &attempts.change).second);
  }
  std::map<Version, Model> history{{1, Model()}};
  for (const auto& [version, change] : applied) {
    (history[version] = history.at(version - 1)).apply(*change);
  }
  return history;
}

TEST_CASE("every read sees exactly the changes up to its version, each once") {
  std::size_t rows_checked = 0;
  for (std::uint64_t seed = 0; seed < 300; ++seed) {
    INFO("seed ", seed);
    std::mt19937_64 random(seed);
    Simulation store(seed, {.shards = std::array{1U, 2U, 7U}[seed % 3]});
    store.submit(
        Change{InitDense{.dense = {DensePart{"w", {}, 0, Array<const float>::copy_of({{0.0F}})}},
                         .optimizer = Optimizer::sgd(1)}});
    store.deliver();

    std::vector<Attempts> changes;
    std::vector<CallPtr<Read>> reads;
    std::vector<CallPtr<ReadDense>> dense_reads;
    for (int turn = 0; turn < 80; ++turn) {
      if (changes.empty() || random() % 4 != 0) {
        changes.push_back({random_change(random)});
        changes.back().change.id = {store.submit(Hello())->reply.client, 1};
        changes.back().calls.push_back(store.submit(changes.back().change));
      } else {
        Attempts& retried = changes[random() % changes.size()];
        retried.calls.push_back(store.submit(retried.change));
      }
      const auto ids = Array<const Id>::borrow(kIds);
      reads.push_back(store.submit(Read{.parts = {{TableRef{"a"}, ids}, {TableRef{"b"}, ids}}}));
      dense_reads.push_back(store.submit(ReadDense()));
      store.deliver(random() % 40);
    }
    store.deliver();
    REQUIRE(store.unanswered() == 0);

    std::map<Version, Model> history = replay(changes);
    for (const auto& read : dense_reads) {
      REQUIRE(read->reply.tensors.at(0).values[0] == history.at(read->reply.stamp.version).dense);
    }
    for (const auto& read : reads) {
      if (read->error()) continue;  // One of the tables did not exist.
      Model& model = history.at(read->reply.stamp.version);
      for (std::size_t part = 0; part < kTables.size(); ++part) {
        for (std::size_t i = 0; i < kIds.size(); ++i, ++rows_checked) {
          REQUIRE(read->reply.parts[part].rows.rows[i] == model.rows[{kTables[part], kIds[i]}]);
        }
      }
    }
  }
  CHECK(rows_checked > 100000);
}

TEST_CASE("a read that was given up writes nothing into the caller's memory") {
  Simulation store(0, {.shards = 2});
  store.submit(create("a"));
  std::vector<float> out(kIds.size(), 9);
  const auto read = store.submit(
      Read{.parts = {{TableRef{"a"}, Array<const Id>::borrow(kIds), Array<float>::borrow(out)}}});
  read->abandon();
  store.deliver();
  CHECK(out == std::vector<float>(kIds.size(), 9));
  CHECK(store.unanswered() == 0);
}

}  // namespace
}  // namespace embank
