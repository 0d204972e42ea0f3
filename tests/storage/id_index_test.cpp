#include "storage/rows/id_index.h"

#include <unordered_map>

#include "tests/support/checks.h"

namespace embank {
namespace {

// Random insertions and removals of ids below `range`, beside a plain map.
void check_against_map(std::uint64_t range, std::size_t operations) {
  std::mt19937_64 random(range);
  IdIndex index;
  std::unordered_map<Id, RowIndex> model;
  std::size_t wrong = 0;
  const auto expected = [&](Id id) { return model.contains(id) ? model[id] : kNoRowIndex; };
  for (std::size_t i = 0; i < operations; ++i) {
    index.reserve(index.size() + 1);
    const auto id = static_cast<Id>(random() % range) - 2;
    wrong += index.find(id) != expected(id) ? 1 : 0;
    RowIndex in_batch = 0;
    index.find({&id, 1}, &in_batch);
    wrong += in_batch != expected(id) ? 1 : 0;
    if (random() % 4 == 0) {
      wrong += index.erase(id) != expected(id) ? 1 : 0;
      model.erase(id);
    } else if (model.try_emplace(id, i).second) {
      index.insert(id, static_cast<RowIndex>(i));
    }
  }
  for (Id first = -2; first < static_cast<Id>(range); first += 2) {
    std::array<RowIndex, 2> row_indices{};
    index.find(std::array{first, first + 1}, row_indices.data());
    wrong += row_indices != std::array{expected(first), expected(first + 1)} ? 1 : 0;
  }
  CHECK(wrong == 0);
  CHECK(index.size() == model.size());
}

TEST_CASE("a small index stays right under churn") {
  check_against_map(330, 200000);
}

TEST_CASE("a large index stays right while it grows a little at a time") {
  check_against_map(2000000, 1200000);
}

TEST_CASE("an index can grow again before it has finished growing") {
  IdIndex index;
  constexpr Id kCount = 300000;
  index.reserve(kCount);
  for (Id id = 0; id < kCount; ++id) index.insert(id, static_cast<RowIndex>(id));
  index.reserve(2 * kCount);
  index.insert(-1, 7);
  index.reserve(5 * kCount);
  Id found = 0;
  for (Id id = 0; id < kCount; ++id) found += index.find(id) == id ? 1 : 0;
  CHECK(found == kCount);
  CHECK(index.find(-1) == 7);
}

}  // namespace
}  // namespace embank
