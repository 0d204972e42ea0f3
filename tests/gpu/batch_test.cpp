// A caller's work on a GPU, for many tables at once.
#include <numeric>
#include <set>

#include "core/kernels/hash.h"
#include "gpu/self_check.h"
#include "tests/gpu/support.h"
#include "tests/support/checks.h"

namespace embank::testing {
namespace {

TEST_CASE("the self-check passes") {
  gpu::Gpu gpu(0);
  const std::optional<Error> failure = failure_of([&] { gpu::check_kernels(gpu); });
  INFO(std::string(failure ? failure->what() : ""));
  CHECK(!failure);
}

TEST_CASE("tables of one call keep their ids apart, and sort them by shard") {
  gpu::Gpu gpu(0);
  std::mt19937_64 random(1);
  for (int round = 0; round < 12; ++round) {
    INFO("round ", round);
    const Caller caller(gpu);
    std::vector<DeviceTable> tables(1 + random() % 6);
    std::vector<std::map<Id, float>> expected(tables.size());
    for (std::size_t t = 0; t < tables.size(); ++t) {
      DeviceTable& table = tables[t];
      table.dim = random() % 3 == 0 ? 3 : 4;
      table.shards = round % 2 == 0 ? 1 : 1 + random() % 40;
      for (std::size_t features = 1 + random() % 2; features > 0; --features) {
        std::vector<Id> ids(random() % 4 == 0 ? 0 : random() % 700);
        std::vector<float> grads;
        for (Id& id : ids) {
          id = static_cast<Id>(random() % (1 + random() % 3 * 40)) - 1;
          grads.resize(grads.size() + table.dim, static_cast<float>(random() % 9));
          expected[t][id] += grads.back();
        }
        table.features.push_back(caller.upload({ids, std::nullopt, grads.data()}, table.dim));
      }
    }
    std::vector<DeviceDistinct> distinct = caller.batch->find_distinct(tables).value();
    REQUIRE(caller.batch->sum_gradients(distinct));
    for (std::size_t t = 0; t < tables.size(); ++t) {
      const auto ids = caller.batch->on_host<Id>(distinct[t].ids);
      const auto sums = caller.batch->on_host<float>(distinct[t].sums);
      std::map<Id, float> got;
      std::size_t i = 0;
      for (std::uint32_t shard = 0; shard < tables[t].shards; ++shard) {
        for (const std::size_t end = i + distinct[t].shard_sizes.at(shard); i < end; ++i) {
          REQUIRE(shard_of(ids[i], tables[t].shards) == shard);
          REQUIRE(got.emplace(ids[i], sums[(i + 1) * tables[t].dim - 1]).second);
        }
      }
      CHECK(i == ids.size());
      CHECK(got == expected[t]);
    }
  }
}

TEST_CASE("bad offsets, weights and ids are found, and read nothing out of bounds") {
  gpu::Gpu gpu(0);
  const std::vector<Id> ids{0, 9, 4};
  const auto is_valid = [&](std::vector<std::int64_t> offsets, std::vector<float> weights,
                            std::uint64_t vocabulary_size) {
    const Caller caller(gpu);
    const std::vector<DeviceTable> tables{
        DeviceTable{2, {}, 1, {caller.upload({ids}, 2)}},
        DeviceTable{
            2, vocabulary_size, 1, {caller.upload({ids, BagLayout{offsets, weights.data()}}, 2)}}};
    const bool valid = caller.batch->is_valid(tables);
    CHECK(caller.batch->find_distinct(tables).has_value() == valid);
    return valid;
  };
  CHECK(is_valid({0, 0, 3}, {1, -2, 3e38F}, 10));
  CHECK(!is_valid({0, 0, 3}, {1, 2, 3}, 9));
  CHECK(!is_valid({0, 0, 3}, {1, 2, INFINITY}, 10));
  CHECK(!is_valid({0, 0, 3}, {NAN, 2, 3}, 10));
  CHECK(!is_valid({1, 2, 3}, {1, 2, 3}, 10));
  CHECK(!is_valid({0, 2, 1, 3}, {1, 2, 3}, 10));
  CHECK(!is_valid({0, INT64_MAX, 3}, {1, 2, 3}, 10));
  CHECK(!is_valid({0, 2}, {1, 2, 3}, 10));
  CHECK(!is_valid({0}, {1, 2, 3}, 10));
}

TEST_CASE("a gradient or a sum that is not finite is found") {
  gpu::Gpu gpu(0);
  const std::vector<Id> ids{1, 2, 1};
  const auto is_finite = [&](std::vector<float> grads, std::vector<std::int64_t> offsets = {}) {
    const Caller caller(gpu);
    const std::vector<float> weights{1, -1, 1};
    DeviceFeature feature{ids, std::nullopt, grads.data()};
    if (!offsets.empty()) feature.bags = {offsets, weights.data(), Combiner::mean};
    auto distinct =
        caller.batch->find_distinct({DeviceTable{1, {}, 1, {caller.upload(feature, 1)}}});
    return caller.batch->sum_gradients(distinct.value());
  };
  CHECK(is_finite({3e38F, 3e38F, -3e38F}));
  CHECK(!is_finite({3e38F, 0, 3e38F}));
  CHECK(!is_finite({0, NAN, 0}));
  // The first bag is empty, and the second divides by 0.
  CHECK(is_finite({1, 1, 1}, {0, 0, 2, 3}));
  CHECK(!is_finite({INFINITY, 1, 1}, {0, 0, 2, 3}));
  CHECK(!is_finite({1, INFINITY, 1}, {0, 0, 2, 3}));
}

// On hardware this is past every size at which the work is cut up, and CUB's too.
TEST_CASE("large pushes give exact sums") {
  constexpr std::size_t kIds = kEmulated ? 20000 : 3000000;
  constexpr std::uint32_t kDim = 4;
  const Backend& backend = *backends().front();
  const auto store = backend.make(spec_of(kDim, {}, Initializer::zeros()));
  std::mt19937_64 random(1);
  std::vector<float> totals(kIds * kDim);
  for (int step = 0; step < 3; ++step) {
    std::vector<Id> ids(kIds);
    std::vector<float> grads;
    for (Id& id : ids) {
      id = static_cast<Id>(random() % (random() % 4 == 0 ? 5 : kIds));
      for (std::uint32_t column = 0; column < kDim; ++column) {
        totals[id * kDim + column] -= grads.emplace_back(random() % 5);
      }
    }
    backend.push(*store, kDim, {{ids, std::nullopt, grads.data()}},
                 update_rule(Optimizer::sgd(1), 1, 1));
  }
  std::vector<Id> all(kIds);
  std::iota(all.begin(), all.end(), 0);
  std::vector<float> rows(totals.size());
  backend.pull(*store, kDim, {.ids = all, .out = rows.data()});
  CHECK(rows == totals);
}

TEST_CASE("a table that is filled and emptied over and over finds every id") {
  gpu::Gpu gpu(0, {.segment_bits = 5});
  const auto store = gpu::make_row_store(spec_of(1), gpu);
  // This many leave the index at its fullest, so that buckets overflow.
  constexpr std::size_t kStored = 9000;
  constexpr std::size_t kTurnover = 4000;
  std::vector<Id> ids(kStored + 4 * kTurnover);
  std::iota(ids.begin(), ids.end(), -100);
  const std::vector<float> rows(ids.size());
  const std::span<const Id> all(ids);
  store->reserve(kStored);
  store->assign({all.first(kStored)}, {rows.data()});
  for (std::size_t gone = kTurnover; gone + kStored <= ids.size(); gone += kTurnover) {
    store->remove(all.subspan(gone - kTurnover, kTurnover));
    finish(*store);
    store->reserve(kTurnover);
    store->assign({all.subspan(gone + kStored - kTurnover, kTurnover)}, {rows.data()});
    std::vector<std::uint8_t> present(ids.size(), 9);
    store->contains({{ids}}, present.data());
    finish(*store);
    std::vector<std::uint8_t> expected(ids.size());
    std::fill_n(&expected[gone], kStored, 1);
    REQUIRE(present == expected);
  }
  // All at once, so that ids which passed the same bucket leave it together.
  store->remove(all);
  std::vector<std::uint8_t> present(ids.size(), 9);
  store->contains({{ids}}, present.data());
  finish(*store);
  CHECK(present == std::vector<std::uint8_t>(ids.size()));
}

}  // namespace
}  // namespace embank::testing
