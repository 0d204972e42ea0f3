// The C++ client, on real actors: in this process, and through a real node.
#include <atomic>
#include <numeric>
#include <thread>

#include "node/embedded/local_store.h"
#include "tests/support/checks.h"
#include "tests/support/node_process.h"

namespace embank {
namespace {

using namespace testing;

template <class Test>
void on_both_transports(Test test) {
  SUBCASE("embedded") {
    test(local_client(start_engine(load_config({}))));
  }
  SUBCASE("remote") {
    const NodeProcess node;
    test(Store::connect(node.address()));
  }
}

Table counter(const Store& store, const std::string& name, std::uint32_t dim) {
  return store.create_table({.name = name,
                             .dim = dim,
                             .optimizer = Optimizer::sgd(1),
                             .initializer = Initializer::zeros(),
                             .shards = 3});
}

TEST_CASE("every verb") {
  on_both_transports([](const Store& store) {
    const Table table = counter(store, "t", 1);
    const std::vector<Id> ids{5, -1, 5};
    CHECK(table.push(ids, std::array{1.0F, 2.0F, 4.0F}) == 2);
    CHECK(to_vector(table.pull(ids)) == std::vector{-5.0F, -2.0F, -5.0F});

    const std::vector<std::int64_t> offsets{0, 2, 2, 3};
    const Pulled pooled = store.pull({Lookup{Feature{"t", ids, offsets}}});
    CHECK(to_vector(pooled.matrices[0].values) == std::vector{-3.5F, 0.0F, -5.0F});
    CHECK(pooled.version == 2);

    table.assign(std::array<Id, 1>{9}, std::array{7.0F});
    table.remove(std::array<Id, 2>{5, -1});
    CHECK(to_vector(table.contains(std::array<Id, 2>{5, 9})) == std::vector<std::uint8_t>{0, 1});
    const Scanner scanner = table.scan();
    CHECK(scanner.next().value().rows[0] == 7);
    CHECK_FALSE(scanner.next());

    const std::array weights{1.0F, 2.0F};
    CHECK(store.init_dense({TensorView{"w", {2}, weights}}, Optimizer::sgd(0.5)));
    CHECK(store.push_async({.dense = {TensorView{"w", {2}, weights}}}).get() == 6);
    CHECK(to_vector(store.pull_dense().value().tensors[0].values) == std::vector{0.5F, 1.0F});

    check_refused(ErrorKind::invalid_argument, "table 't'", [&] { table.push(ids, weights); });
    store.drop_table("t");
    check_refused(ErrorKind::not_found, "table 't'", [&] { table.pull(ids); });
    store.close();
    check_refused(ErrorKind::invalid_argument, "closed", [&] { store.version(); });
  });
}

TEST_CASE("calls larger than one message") {
  on_both_transports([](const Store& store) {
    const Table table = counter(store, "t", 1001);
    std::vector<Id> ids(10000);
    std::iota(ids.begin(), ids.end(), 0);
    std::vector<float> values(ids.size() * 1001);
    std::iota(values.begin(), values.end(), 1.0F);
    CHECK(table.assign(ids, values) == 2);
    CHECK(same_bits(table.pull(ids), values));
    store.init_dense({TensorView{"w", {values.size()}, values}});
    CHECK(same_bits(store.pull_dense().value().tensors[0].values, values));
  });
}

TEST_CASE("threads that share a client lose no push and see no half of one") {
  on_both_transports([](const Store& store) {
    constexpr std::uint32_t kDim = 32;
    constexpr int kPushes = 40;
    counter(store, "a", kDim);
    counter(store, "b", kDim);
    std::atomic<int> torn = 0;
    const auto train = [&](std::size_t count, bool wait) {
      std::vector<Id> ids(count);
      std::iota(ids.begin(), ids.end(), 0);
      const std::vector<float> grads(count * kDim, -1);
      const Feature a{"a", ids};
      const Feature b{"b", ids};
      for (int i = 0; i < kPushes; ++i) {
        const Push push{{Gradient{a, grads}, Gradient{b, grads}}};
        wait ? void(store.push(push)) : void(store.push_async(push));
        const Pulled pulled = store.pull({Lookup{a}, Lookup{b}});
        torn += same_bits(pulled.matrices[0].values, pulled.matrices[1].values) ? 0 : 1;
      }
    };
    {
      // Small calls run on the caller's thread, and large ones on the workers.
      const std::array threads{std::jthread(train, 8, true), std::jthread(train, 8, false),
                               std::jthread(train, 5000, true), std::jthread(train, 5000, false)};
    }
    store.flush();
    CHECK(torn == 0);
    const Array<float> rows = store.table("b").pull(std::array<Id, 2>{0, 4999});
    CHECK(rows[0] == 4 * kPushes);
    CHECK(rows[kDim] == 2 * kPushes);
  });
}

TEST_CASE("an interruption ends a waiting call, and the client works on") {
  const NodeProcess node;
  struct Interrupted {};
  bool interrupt = false;
  const Store store = Store::connect(node.address(), {.check_interrupt = [&] {
                                       if (interrupt) throw Interrupted();
                                     }});
  interrupt = true;
  CHECK_THROWS_AS(store.pull({}, 99), Interrupted);
  interrupt = false;
  CHECK(store.version() == 0);
}

TEST_CASE("a table is taken as it is, altered, renamed and replaced by a draft") {
  on_both_transports([](const Store& store) {
    const std::array<Id, 1> ids{5};
    const Table table = counter(store, "t", 1);
    table.push(ids, std::array{2.0F});
    std::vector<std::string> warnings;
    CHECK(store.create_table({.name = "t", .dim = 1}, &warnings).lr() == 1);
    CHECK(warnings.empty());

    table.alter({.optimizer = Optimizer::adam(0.5), .vocabulary_size = 9, .max_rows = 5000});
    table.alter({.combiner = Combiner::sum, .max_rows = Alteration::kNoLimit});
    CHECK(store.rename_table("t", "u") == 5);
    const TableSpec spec = store.table("u").spec();
    CHECK(spec.optimizer.kind == Optimizer::Kind::adam);
    CHECK(spec.combiner == Combiner::sum);
    CHECK(spec.vocabulary_size == 9);
    CHECK_FALSE(spec.max_rows);
    CHECK_THROWS_AS(store.create_table({.name = "u", .dim = 1, .vocabulary_size = 8}), Error);

    store.create_draft(spec).assign(ids, std::array{6.0F});
    CHECK(store.status().find("\"drafts\": []") != std::string::npos);
    const Draft draft = store.create_draft(spec);
    draft.assign(ids, std::array{7.0F});
    CHECK(store.table("u").pull(ids)[0] == -2);
    store.publish({{&draft, IfTaken::replace}});
    CHECK(store.table("u").pull(ids)[0] == 7);
  });
}

}  // namespace
}  // namespace embank
