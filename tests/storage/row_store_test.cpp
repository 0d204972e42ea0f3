// What every RowStore must do. It builds with no library, so that it runs wherever there is a GPU.
#include <numeric>

#include "gpu/reference_table.h"
#include "tests/storage/backend.h"
#include "tests/storage/cases.h"
#include "tests/support/checks.h"

namespace embank::testing {

namespace {

using Ids = std::vector<Id>;

// A store, with calls that wait for their results.
struct Table {
  Table(const Backend& backend, const TableSpec& spec)
      : backend(backend), format(row_format(spec)), store(backend.make(spec)) {}

  void push(const Ids& ids, const Floats& grads, const UpdateRule& rule) const {
    backend.push(*store, format.dim, {{ids, std::nullopt, grads.data()}}, rule);
  }
  Floats pull(const Ids& ids, std::optional<BagLayout> bags = {}) const {
    DeviceFeature feature{ids, bags};
    Floats rows(rows_of(feature) * format.dim, NAN);
    feature.out = rows.data();
    backend.pull(*store, format.dim, feature);
    return rows;
  }
  Floats slot(const Ids& ids, std::size_t slot) const {
    Floats values(ids.size() * format.slot_width, NAN);
    Columns<float> out;
    out.slots.at(slot) = values.data();
    store->read({{ids}}, out);
    finish(*store);
    return values;
  }
  void assign(Selection batch, Columns<const float> in) const {
    store->reserve(batch.size());
    store->assign(batch, in);
    finish(*store);
  }
  void remove(const Ids& ids) const {
    store->remove(ids);
    finish(*store);
  }
  ShardUsage usage() const {
    ShardUsage usage;
    store->usage(usage);
    finish(*store);
    return usage;
  }
  // The first number of each row.
  std::map<Id, float> scan(Generations wanted = {}) const {
    constexpr std::size_t kPage = 700;
    std::map<Id, float> all;
    for (std::size_t first = 0; first < store->row_index_end(); first += kPage) {
      Ids ids(kPage);
      Floats rows(kPage * format.dim);
      std::size_t found = 0;
      store->scan(first, std::min(kPage, store->row_index_end() - first), wanted,
                  {ids.data(), {rows.data()}, &found});
      finish(*store);
      for (std::size_t i = 0; i < found; ++i)
        CHECK(all.emplace(ids[i], rows[i * format.dim]).second);
    }
    return all;
  }

  const Backend& backend;
  RowFormat format;
  std::unique_ptr<RowStore> store;
};

template <class Test>
void on_each_backend(Test test) {
  REQUIRE(!backends().empty());
  for (const auto& backend : backends()) {
    INFO(backend->name());
    test(*backend);
  }
}

void check_close(const Floats& got, const Floats& wanted) {
  REQUIRE(got.size() == wanted.size());
  for (std::size_t i = 0; i < got.size(); ++i) {
    CHECK(std::abs(got[i] - wanted[i]) <= 1e-5 * (1 + std::abs(wanted[i])));
  }
}

const UpdateRule kSubtract = update_rule(Optimizer::sgd(1), 1, 1);

TEST_CASE("the optimizers match the frameworks' reference cases") {
  REQUIRE(optimizer_cases().size() == 25);
  on_each_backend([](const Backend& backend) {
    for (const OptimizerCase& reference : optimizer_cases()) {
      INFO(reference.name);
      const Optimizer& optimizer = reference.optimizer;
      const Table table(backend, spec_of(reference.dim, optimizer));
      table.assign({reference.ids}, {reference.initial.data()});
      std::uint64_t number = 0;
      for (const auto& [ids, grads, lr] : reference.steps) {
        table.push(ids, grads, update_rule(optimizer, lr.value_or(optimizer.lr), ++number));
      }
      check_close(table.pull(reference.ids), reference.rows);
      const std::vector<std::string> names = slot_names(optimizer);
      CHECK(names.size() == reference.slots.size());
      for (std::size_t slot = 0; slot < names.size(); ++slot) {
        check_close(table.slot(reference.ids, slot), reference.slots.at(names[slot]));
      }
    }
  });
}

TEST_CASE("pooling and its gradients match the frameworks' reference cases") {
  REQUIRE(pooling_cases().size() == 13);
  on_each_backend([](const Backend& backend) {
    for (const PoolingCase& reference : pooling_cases()) {
      INFO(reference.name);
      const Table table(backend, spec_of(reference.dim));
      table.assign({reference.table_ids}, {reference.table_rows.data()});
      const BagLayout bags{reference.offsets,
                           reference.weights.empty() ? nullptr : reference.weights.data(),
                           reference.combiner};
      check_close(table.pull(reference.ids, bags), reference.pooled);
      backend.push(*table.store, reference.dim,
                   {{reference.ids, bags, reference.output_grads.data()}}, kSubtract);
      Floats moved = reference.table_rows;
      for (std::size_t i = 0; i < moved.size(); ++i) moved[i] -= reference.row_grads[i];
      check_close(table.pull(reference.table_ids), moved);
    }
  });
}

// With SGD at lr 1 and small whole gradients, float32 is exact.
TEST_CASE("random operations give what a plain map gives") {
  std::uint64_t seed = 0;
  on_each_backend([&](const Backend& backend) {
    INFO("seed ", ++seed);
    std::mt19937_64 random(seed);
    const Table table(backend, spec_of(1, {}, Initializer::constant(3)));
    std::map<Id, float> model;
    const auto value_of = [&](Id id) { return model.contains(id) ? model[id] : 3.0F; };
    for (std::uint64_t operation = 1; operation <= 150; ++operation) {
      Ids ids(1 + random() % std::min<std::uint64_t>(1300, 20 * operation));
      Floats values(ids.size());
      for (Id& id : ids) id = static_cast<Id>((random() % 6000) * 0x0101010101010101);
      for (float& value : values) value = static_cast<float>(random() % 9);
      switch (random() % 3) {
        case 0:
          table.push(ids, values, kSubtract);
          for (std::size_t i = 0; i < ids.size(); ++i) model[ids[i]] = value_of(ids[i]) - values[i];
          break;
        case 1:
          table.assign({ids}, {values.data()});
          for (std::size_t i = 0; i < ids.size(); ++i) model[ids[i]] = values[i];
          break;
        default:
          table.remove(ids);
          for (const Id id : ids) model.erase(id);
      }
      std::transform(ids.begin(), ids.end(), values.begin(), value_of);
      REQUIRE(table.pull(ids) == values);
      REQUIRE(table.usage().rows == model.size());
    }
    CHECK(table.scan() == model);
  });
}

// A few ids have hundreds of duplicates.
Ids skewed_ids(std::size_t count, std::mt19937_64& random) {
  constexpr std::array<Id, 4> kHot{0, -1, INT64_MIN, INT64_MAX};
  Ids ids(count);
  for (Id& id : ids) {
    id = random() % 4 == 0 ? static_cast<Id>(random() % 300)
                           : kHot[random() % 3 * (random() % 3) % 4];
  }
  ids.back() = kHot.back();
  return ids;
}

void check_against_reference(const Backend& backend, const TableSpec& spec, std::uint64_t seed) {
  INFO("seed ", seed, ", dim ", spec.dim);
  std::mt19937_64 random(seed);
  const Table table(backend, spec);
  gpu::ReferenceTable reference(spec);
  for (std::uint64_t step = 1; step <= 2; ++step) {
    const Ids ids = skewed_ids(200, random);
    const Ids bagged = skewed_ids(100, random);
    const std::vector<std::int64_t> offsets{0, 0, 1, 3, 3, 10, 90, 100, 100};
    Floats weights = random_floats(bagged.size(), random());
    weights[2] = -weights[1];  // So that one bag's mean divides by 0.
    const BagLayout bags{offsets, step == 1 ? weights.data() : nullptr,
                         static_cast<Combiner>(random() % 3)};
    REQUIRE(same_bits(table.pull(ids), reference.read(ids)));
    REQUIRE(same_bits(table.pull(bagged, bags), reference.pool(bagged, bags)));

    const Floats grads = random_floats(ids.size() * spec.dim, random());
    const std::vector<DeviceFeature> features{{ids, std::nullopt, grads.data()},
                                              {bagged, bags, grads.data()}};
    const UpdateRule rule = update_rule(spec.optimizer, 0.05, step);
    backend.push(*table.store, spec.dim, features, rule);
    reference.push(features, rule);
    REQUIRE(same_bits(table.pull(bagged), reference.read(bagged)));
    for (std::size_t slot = 0; slot < table.format.slots; ++slot) {
      REQUIRE(same_bits(table.slot(ids, slot), reference.read_slot(ids, slot)));
    }
  }
}

// So every store has the bits of every other.
TEST_CASE("every optimizer, dtype and width gives the reference's bits") {
  const std::array initializers{Initializer::truncated_normal(), Initializer::uniform(),
                                Initializer::normal(), Initializer::constant(0.3)};
  constexpr std::array<std::uint32_t, 7> kDims{1, 4, 7, 12, 33, 64, 132};
  std::uint64_t seed = 0;
  on_each_backend([&](const Backend& backend) {
    for (OptimizerCase& each : optimizer_cases()) {
      if (each.optimizer.kind == Optimizer::Kind::adam) {
        each.optimizer.slot_initial["m"] = Initializer::uniform();
      }
      for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
        INFO(each.name);
        ++seed;
        check_against_reference(
            backend, spec_of(kDims[seed % 7], each.optimizer, initializers[seed % 4], dtype), seed);
      }
    }
    // Wider than a block of threads.
    check_against_reference(backend, spec_of(1028, Optimizer::rowwise_adagrad(1)), ++seed);
    check_against_reference(backend, spec_of(259, Optimizer::adam(1)), ++seed);
  });
}

TEST_CASE("an id's gradients are added in runs of 64") {
  on_each_backend([](const Backend& backend) {
    const Table table(backend, spec_of(1, {}, Initializer::zeros()));
    // Next to 2^24, float32 loses a 1, but not a run's sum of them.
    Floats grads(5000, 1);
    grads[0] = 0x1p24F;
    table.push(Ids(grads.size(), 9), grads, kSubtract);
    CHECK(table.pull({9}) == Floats{-(0x1p24F + 5000 - 64)});
  });
}

TEST_CASE("a batch may be some rows of its matrices") {
  on_each_backend([](const Backend& backend) {
    const Table table(backend, spec_of(2, Optimizer::adagrad(1), Initializer::zeros()));
    const Ids ids{10, 20, 10};
    const std::array<std::uint32_t, 3> positions{3, 0, 2};
    const Floats rows{1, 2, NAN, NAN, 5, 6, 7, 8};
    const Floats squares{11, 12, NAN, NAN, 15, 16, 17, 18};
    table.assign({ids, positions.data()}, {rows.data(), {squares.data()}});

    const Ids asked{20, 30, 10};
    Floats got(8, -1);
    std::vector<std::uint8_t> present(4, 9);
    table.store->read({{asked, positions.data()}}, {got.data()});
    table.store->contains({{asked, positions.data()}}, present.data());
    finish(*table.store);
    CHECK(got == Floats{0, 0, -1, -1, 5, 6, 1, 2});
    CHECK(present == std::vector<std::uint8_t>{0, 9, 1, 1});
    CHECK(table.slot({10, 20}, 0) == Floats{15, 16, 11, 12});
  });
}

TEST_CASE("a row bears the generation in which it last changed") {
  on_each_backend([](const Backend& backend) {
    using Found = std::map<Id, float>;
    const Table table(backend, spec_of(1, {}, Initializer::zeros()));
    table.store->set_generation(1);
    table.push({1, 2, 3, 4}, {1, 2, 3, 4}, kSubtract);
    table.store->set_generation(2);
    table.push({2, 5}, {1, 5}, kSubtract);
    table.store->set_generation(3);
    table.assign({Ids{3}}, {Floats{9}.data()});
    table.remove({4});
    CHECK(table.scan({0, 1}) == Found{{1, -1}});
    CHECK(table.scan({1, 2}) == Found{{2, -3}, {5, -5}});
    CHECK(table.scan({2, 3}) == Found{{3, 9}});

    const auto select = [&](std::size_t first_row_index) {
      Ids asked(1000);
      std::iota(asked.begin(), asked.end(), -900);
      Ids ids(asked.size());
      Floats rows(asked.size());
      std::size_t found = 0;
      table.store->select({{asked}}, first_row_index, {0, 2}, {ids.data(), {rows.data()}, &found});
      finish(*table.store);
      Found all;
      for (std::size_t i = 0; i < found; ++i) all[ids[i]] = rows[i];
      return all;
    };
    CHECK(select(0) == Found{{1, -1}, {2, -3}, {5, -5}});
    CHECK(select(4) == Found{{5, -5}});
  });
}

TEST_CASE("a store that has nothing answers every call") {
  on_each_backend([](const Backend& backend) {
    const Table table(backend, spec_of(2, {}, Initializer::ones()));
    table.remove({1, 2});
    table.push({}, {}, kSubtract);
    const std::vector<std::int64_t> offsets{0, 0};
    CHECK(table.pull({5}) == Floats{1, 1});
    CHECK(table.pull({}, BagLayout{offsets}) == Floats{0, 0});
    CHECK(table.scan().empty());
    CHECK(table.usage().rows == 0);
  });
}

TEST_CASE("rows survive growth through the first block and into later ones") {
  constexpr std::size_t kDim = 4096;
  constexpr Id kRows = 2500;  // A block holds 1,024 of these.
  const Table table(*backends().front(), spec_of(kDim));
  Ids ids;
  std::map<Id, float> expected;
  for (Id first = 0; first < kRows; first += std::ssize(ids)) {
    ids.resize(1 + first / 8);
    std::iota(ids.begin(), ids.end(), first);
    Floats rows;
    for (const Id id : ids) rows.resize(rows.size() + kDim, expected[id] = static_cast<float>(id));
    table.assign({ids}, {rows.data()});
  }
  CHECK(table.scan() == expected);
  CHECK(table.pull({3}) == Floats(kDim, 3));
}

TEST_CASE("a removed row's place is reused, and its next id starts afresh") {
  on_each_backend([](const Backend& backend) {
    const Table table(backend, spec_of(2, Optimizer::adagrad(1), Initializer::zeros()));
    const UpdateRule rule = update_rule(Optimizer::adagrad(1), 1, 1);
    table.push({1}, {5, 5}, rule);
    const std::uint64_t bytes = table.usage().bytes;
    for (Id id = 2; id < 9; ++id) {
      table.remove({id - 1});
      table.push({id}, {3, -3}, rule);
    }
    CHECK(table.pull({8}) == Floats{-1, 1});
    CHECK(table.slot({8}, 0) == Floats{9, 9});
    CHECK(table.usage().bytes == bytes);
  });
}

TEST_CASE("room that cannot be had is refused, and the rows stay") {
  on_each_backend([](const Backend& backend) {
    const Table table(backend, spec_of(1, {}, Initializer::zeros()));
    table.push({4}, {1}, kSubtract);
    check_refused(ErrorKind::out_of_capacity, "more shards",
                  [&] { table.store->reserve(1ULL << 32); });
    CHECK(table.scan() == std::map<Id, float>{{4, -1}});
  });
}

}  // namespace
}  // namespace embank::testing
