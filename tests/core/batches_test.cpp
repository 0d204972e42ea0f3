#include <algorithm>
#include <map>

#include "core/cluster/routing.h"
#include "core/kernels/distinct.h"
#include "core/kernels/hash.h"
#include "tests/support/checks.h"

namespace embank {
namespace {

std::vector<Id> random_ids(std::size_t count, std::uint64_t range, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<Id> ids(count);
  for (Id& id : ids) id = static_cast<Id>(random() % range - range / 2);
  return ids;
}

TEST_CASE("distinct ids are numbered in order of first appearance, across batches") {
  for (const std::size_t count : {0, 1, 5, 1000, 40000}) {
    const std::vector<Id> first = random_ids(count, count + 1, 1);
    const std::vector<Id> second = random_ids(count / 2, 2 * count + 1, 2);
    const std::vector<std::span<const Id>> batches{first, {}, second};
    std::map<Id, std::uint32_t> known;
    std::vector<Id> ids;
    std::vector<std::uint32_t> numbers;
    for (const auto batch : batches) {
      for (const Id id : batch) {
        if (known.try_emplace(id, ids.size()).second) ids.push_back(id);
        numbers.push_back(known[id]);
      }
    }
    const Distinct distinct = find_distinct(batches);
    CHECK(testing::to_vector(distinct.ids) == ids);
    CHECK(testing::to_vector(distinct.numbers) == numbers);
  }
}

TEST_CASE("distinct ids can be ordered by shard, and keep their order within each") {
  for (const std::size_t count : {1, 33, 5000}) {
    const std::vector<Id> ids = random_ids(count, count, 3);
    const std::span<const Id> batch = ids;
    for (const auto& order : {std::pair{1U, 12U}, {2U, 12U}, {6U, 2U}, {40U, 9U}}) {
      std::vector<Id> expected = testing::to_vector(find_distinct({&batch, 1}).ids);
      std::ranges::stable_sort(expected, {},
                               [&](Id id) { return shard_of(id, order.first, order.second); });
      const Distinct distinct =
          order_by_shard(find_distinct({&batch, 1}), order.first, order.second);
      CHECK(testing::to_vector(distinct.ids) == expected);
      std::vector<Id> rebuilt;
      for (const std::uint32_t number : distinct.numbers) rebuilt.push_back(distinct.ids[number]);
      CHECK(rebuilt == ids);
    }
  }
}

TEST_CASE("a sample tells whether many ids repeat, wherever the repeats lie") {
  CHECK(seem_distinct({}));
  for (const std::size_t count : {16, 4000, 16384, 100000}) {
    INFO(count);
    std::vector<Id> ids = random_ids(count, 100 * count, 4);
    CHECK(seem_distinct(ids));
    CHECK_FALSE(seem_distinct(random_ids(count, count, 5)));
    std::copy_n(ids.begin(), count / 2, ids.rbegin());
    CHECK_FALSE(seem_distinct(ids));
    std::ranges::sort(ids);
    CHECK_FALSE(seem_distinct(ids));
  }
}

TEST_CASE("routing gives each id to its owner, in order, and spreads them evenly") {
  std::vector<Id> ids(70001);
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<Id>(i << 32);
  for (const std::uint32_t shards : {1, 2, 7, 16, 17, 40}) {
    const std::vector<RoutedIds> shares = route(Array<const Id>::borrow(ids), shards);
    REQUIRE(shares.size() == shards);
    for (std::uint32_t shard = 0; shard < shards; ++shard) {
      std::vector<std::pair<Id, std::size_t>> expected;
      for (std::size_t i = 0; i < ids.size(); ++i) {
        if (shard_of(ids[i], shards) == shard) expected.emplace_back(ids[i], i);
      }
      const Selection share = shares[shard].selection();
      std::vector<std::pair<Id, std::size_t>> got;
      for (std::size_t i = 0; i < share.size(); ++i)
        got.emplace_back(share.ids[i], share.position(i));
      CHECK(got == expected);
      CHECK(got.size() * shards == doctest::Approx(ids.size()).epsilon(0.1));
    }
  }
}

}  // namespace
}  // namespace embank
