#include "schemas/splitting.h"

#include <numeric>

#include "tests/support/checks.h"

namespace embank {
namespace {

using namespace testing;

TEST_CASE("a split change keeps every number in order, within the limit") {
  std::vector<Id> ids(1001);
  std::iota(ids.begin(), ids.end(), 0);
  const std::vector<float> rows = random_floats(ids.size() * 3, 1);
  const std::vector<float> slot = random_floats(ids.size(), 2);
  const TablePart part{TableRef{"t"},
                       Array<const Id>::borrow(ids),
                       Array<const float>::borrow(rows),
                       {SlotValues{"s", Array<const float>::borrow(slot)}}};
  const TablePart empty{TableRef{"empty"}};
  const DensePart dense{"w", {rows.size()}, 0, part.values};

  for (const std::size_t limit : {1500, 4096, 30000, 1000000}) {
    std::vector<Id> got_ids;
    std::vector<float> got_rows;
    std::vector<float> got_slot;
    std::vector<float> got_dense;
    std::size_t empty_parts = 0;
    for (const MessageParts& message :
         split_parts(std::array{empty, part, empty}, std::array{dense}, limit)) {
      CHECK(payload_bytes(message.tables, message.dense) <= limit);
      for (const TablePart& slice : message.tables) {
        empty_parts += slice.table.name == "empty" ? 1 : 0;
        if (slice.table.name == "empty") continue;
        got_ids.insert(got_ids.end(), slice.ids.begin(), slice.ids.end());
        got_rows.insert(got_rows.end(), slice.values.begin(), slice.values.end());
        got_slot.insert(got_slot.end(), slice.slots[0].values.begin(), slice.slots[0].values.end());
      }
      for (const DensePart& stretch : message.dense) {
        CHECK(stretch.offset == got_dense.size());
        got_dense.insert(got_dense.end(), stretch.values.begin(), stretch.values.end());
      }
    }
    CHECK(got_ids == ids);
    CHECK(got_rows == rows);
    CHECK(got_slot == slot);
    CHECK(got_dense == rows);
    CHECK(empty_parts == 2);
  }
}

TEST_CASE("a read is split by the size of its reply, and only if it must be") {
  const std::vector<Id> ids(1000);
  const Read read{.parts = {ReadPart{TableRef{"t"}, Array<const Id>::borrow(ids), {}, 400}}};
  CHECK(split_read(read, 500000).size() == 1);
  CHECK(split_read({}, 500000).size() == 1);
  std::size_t next = 0;
  for (const auto& message : split_read(read, 50000)) {
    REQUIRE(message.size() == 1);
    CHECK(message[0].first == next);
    CHECK(message[0].count * 400 <= 50000);
    next += message[0].count;
  }
  CHECK(next == ids.size());
}

TEST_CASE("a stretch of a tensor that is split again keeps its place") {
  const DensePart stretch{"w", {9000}, 1000, Array<float>::uninitialized(8000)};
  std::uint64_t next = stretch.offset;
  for (const MessageParts& message : split_parts({}, std::array{stretch}, 16384)) {
    CHECK(message.dense.at(0).offset == next);
    next += message.dense[0].values.size();
  }
  CHECK(next == 9000);
}

}  // namespace
}  // namespace embank
