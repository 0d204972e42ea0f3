// What every RowStore must do.
#include "storage/row_store.h"

#include <fstream>
#include <map>
#include <numeric>

#include "core/distinct.h"
#include "core/matrix_kernels.h"
#include "core/options.h"
#include "core/spec_json.h"
#include "tests/support/checks.h"

namespace embank {
namespace {

using namespace testing;

std::unique_ptr<RowStore> make_store(const std::string& spec) {
  return make_host_row_store(parse_spec("t", spec));
}

std::vector<float> flat(const Json& matrix) {
  std::vector<float> values;
  for (const Json& row : matrix) values.insert(values.end(), row.begin(), row.end());
  return values;
}

void check_close(std::span<const float> got, const Json& expected) {
  const std::vector<float> wanted = flat(expected);
  REQUIRE(got.size() == wanted.size());
  for (std::size_t i = 0; i < got.size(); ++i) {
    CHECK(std::abs(got[i] - wanted[i]) <= 1e-5 * (1 + std::abs(wanted[i])));
  }
}

void push(RowStore& store, const std::vector<Id>& ids, const std::vector<float>& grads,
          const UpdateRule& rule) {
  const std::size_t dim = grads.size() / ids.size();
  const Distinct distinct = find_distinct(std::array{std::span(ids)});
  std::vector<float> summed(distinct.ids.size() * dim);
  GradientSums sums{summed.data(), dim};
  add_gradients(sums, distinct.numbers.data(), {ids}, grads.data());
  store.reserve(ids.size());
  store.update({distinct.ids}, summed.data(), rule);
}

TEST_CASE("the optimizers match the frameworks' reference cases") {
  const Json file = Json::parse(std::ifstream(EMBANK_CASES "/optimizers.json"));
  REQUIRE(file["cases"].size() == 25);
  for (const Json& reference : file["cases"]) {
    INFO(as_string(reference["name"]));
    const TableSpec spec =
        spec_from_json("t", {{"dim", reference["dim"]}, {"optimizer", reference["optimizer"]}});
    const auto store = make_host_row_store(spec);
    const auto ids = reference["ids"].get<std::vector<Id>>();
    store->reserve(ids.size());
    store->assign({ids}, {flat(reference["initial"]).data()});
    std::uint64_t number = 0;
    for (const Json& step : reference["steps"]) {
      push(*store, step["ids"], flat(step["grads"]),
           update_rule(spec.optimizer, step.value("lr", spec.optimizer.lr), ++number));
    }
    const Rows rows = allocate_rows(spec, ids.size(), true);
    store->read({ids}, columns_of(rows));
    check_close(rows.rows, reference["expected"]["rows"]);
    CHECK(rows.slots.size() == reference["expected"]["slots"].size());
    for (const Slot& slot : rows.slots)
      check_close(slot.values, reference["expected"]["slots"][slot.name]);
  }
}

std::vector<Id> scan_all(const RowStore& store) {
  std::vector<Id> ids;
  std::uint64_t cursor = 0;
  do {
    const RowStore::Page page = store.scan(cursor, 100);
    ids.insert(ids.end(), page.ids.begin(), page.ids.end());
    cursor = page.cursor;
  } while (cursor != 0);
  std::sort(ids.begin(), ids.end());
  return ids;
}

// With SGD at lr 1 and small whole gradients, float32 is exact.
TEST_CASE("random operations give what a plain map gives") {
  for (std::uint64_t seed = 0; seed < 5; ++seed) {
    INFO(seed);
    std::mt19937_64 random(seed);
    const auto store = make_store(R"({"dim": 1, "initializer": 3})");
    std::map<Id, float> model;
    const auto value_of = [&](Id id) { return model.contains(id) ? model[id] : 3.0F; };
    for (int operation = 0; operation < 200; ++operation) {
      std::vector<Id> ids(1 + random() % 1300);
      std::vector<float> values(ids.size());
      for (Id& id : ids) id = static_cast<Id>((random() % 3000) * 0x0101010101010101);
      for (float& value : values) value = static_cast<float>(random() % 9);
      switch (random() % 3) {
        case 0:
          push(*store, ids, values, update_rule(Optimizer::sgd(1), 1, 1));
          for (std::size_t i = 0; i < ids.size(); ++i) model[ids[i]] = value_of(ids[i]) - values[i];
          break;
        case 1:
          store->reserve(ids.size());
          store->assign({ids}, {values.data()});
          for (std::size_t i = 0; i < ids.size(); ++i) model[ids[i]] = values[i];
          break;
        default:
          store->remove(ids);
          for (const Id id : ids) model.erase(id);
      }
      std::vector<float> expected(ids.size());
      std::transform(ids.begin(), ids.end(), expected.begin(), value_of);
      store->read({ids}, {values.data()});
      REQUIRE(values == expected);
      REQUIRE(store->usage().rows == model.size());
    }
    std::vector<Id> stored;
    stored.reserve(model.size());
    for (const auto& entry : model) stored.push_back(entry.first);
    CHECK(scan_all(*store) == stored);
  }
}

TEST_CASE("rows survive growth through the first block and into later ones") {
  constexpr std::size_t kDim = 4096;
  constexpr Id kRows = 2500;  // A block holds 1,024 of these.
  const auto store = make_store(R"({"dim": 4096})");
  for (Id id = 0; id < kRows; ++id) {
    store->reserve(1);
    store->assign({{&id, 1}}, {std::vector(kDim, static_cast<float>(id)).data()});
  }
  Id intact = 0;
  for (Id id = 0; id < kRows; ++id) {
    std::vector<float> row(kDim);
    store->read({{&id, 1}}, {row.data()});
    intact += row == std::vector(kDim, static_cast<float>(id)) ? 1 : 0;
  }
  CHECK(intact == kRows);
}

TEST_CASE("a removed row's place is reused, and its next id starts afresh") {
  const auto store = make_store(R"({"dim": 2, "optimizer": "adagrad", "initializer": "zeros"})");
  const UpdateRule rule = update_rule(Optimizer::adagrad(1), 1, 1);
  push(*store, {1}, {5, 5}, rule);
  const std::uint64_t bytes = store->usage().bytes;
  store->remove(std::array<Id, 1>{1});
  push(*store, {2}, {3, -3}, rule);

  std::array<float, 2> row{};
  std::array<float, 2> accumulator{};
  store->read({std::array<Id, 1>{2}}, {row.data(), {accumulator.data()}});
  CHECK(row == std::array{-1.0F, 1.0F});
  CHECK(accumulator == std::array{9.0F, 9.0F});
  CHECK(store->usage().bytes == bytes);
}

TEST_CASE("room that cannot be had is refused, and the rows stay") {
  const auto store = make_store(R"({"dim": 1})");
  push(*store, {4}, {1}, {});
  check_refused(ErrorKind::out_of_capacity, "more shards", [&] { store->reserve(1ULL << 32); });
  CHECK(scan_all(*store) == std::vector<Id>{4});
}

}  // namespace
}  // namespace embank
