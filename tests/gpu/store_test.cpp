// Whole stores on emulated GPUs, through the client and the actors. The caller's arrays are in
// memory that the host cannot touch.
#include <numeric>

#include "gpu/gpus.h"
#include "node/embedded/local_store.h"
#include "tests/gpu/emulation/emulation.h"
#include "tests/gpu/support.h"
#include "tests/support/checks.h"

namespace embank::testing {
namespace {

using namespace std::chrono_literals;

Store open(ClientOptions options = {}) {
  options.accelerator = &gpu::accelerator();
  return local_client(start_engine(load_config({}, {.listens = false})), options);
}

struct Input {
  std::vector<Id> ids;
  std::vector<std::int64_t> offsets;
  std::vector<float> weights;

  Feature on_host(const std::string& table) const {
    if (offsets.empty()) return {table, ids};
    return {table, ids, offsets, weights};
  }
  Feature on_gpu(const std::string& table, const Caller& caller) const {
    Feature feature = on_host(table);
    feature.stream = caller.stream;
    feature.ids = caller.upload(feature.ids);
    if (feature.offsets) feature.offsets = caller.upload(*feature.offsets);
    if (feature.weights) feature.weights = caller.upload(*feature.weights);
    return feature;
  }
};

TEST_CASE("every layout gives the CPU's bits, wherever the caller's arrays lie") {
  constexpr std::uint32_t kDim = 8;
  const std::vector<std::pair<std::string, std::uint32_t>> layouts{
      {"cuda:0", 1}, {"cuda:1", 1}, {"cuda:0", 3}, {"cuda", 2}, {"cuda", 7}, {"cpu", 2}};
  const Store store = open();
  TableSpec spec = spec_of(kDim, Optimizer::adam(0.1), Initializer::normal(), DType::bfloat16);
  spec.vocabulary_size = 500;
  const Table model = store.create_table(spec);
  std::vector<std::string> names;
  for (const auto& [device, shards] : layouts) {
    spec.name = names.emplace_back(concat(device, "/", shards));
    spec.device = device;
    spec.shards = shards;
    store.create_table(spec);
  }

  std::array<gpu::Gpu, 2> gpus{gpu::Gpu(0), gpu::Gpu(1)};
  std::mt19937_64 random(1);
  for (int step = 0; step < 25; ++step) {
    INFO("step ", step);
    Input input{std::vector<Id>(random() % 400)};
    for (Id& id : input.ids) id = static_cast<Id>(random() % 2 * (random() % 500));
    if (random() % 2 == 0) {
      input.offsets = {0, 0, std::ssize(input.ids) / 3, std::ssize(input.ids)};
      input.weights = random_floats(input.ids.size(), random());
    }
    const std::size_t numbers = input.on_host("t").rows() * kDim;
    const std::vector<float> grads = random_floats(numbers, random());
    const std::array<Caller, 2> callers{Caller(gpus[0]), Caller(gpus[1])};

    Push push{{Gradient{input.on_host("t"), grads}}};
    std::vector<Lookup> lookups{Lookup{input.on_host("t")}};
    std::vector<const Caller*> row_indices{nullptr};
    for (const std::string& name : names) {
      const Caller* const caller =
          row_indices.emplace_back(random() % 3 == 0 ? nullptr : &callers[random() % 2]);
      const Feature feature = caller != nullptr ? input.on_gpu(name, *caller) : input.on_host(name);
      push.gradients.push_back({feature, caller != nullptr ? caller->upload<float>(grads) : grads});
      lookups.push_back({feature});
      if (caller != nullptr) lookups.back().out = caller->batch->allocate(numbers);
    }
    step % 2 == 0 ? store.push(push) : store.push_async(push).get();
    const Pulled pulled = store.pull(lookups);
    for (std::size_t i = 1; i < lookups.size(); ++i) {
      INFO(names[i - 1]);
      Array<const float> rows = pulled.matrices[i].values;
      if (row_indices[i] != nullptr) rows = row_indices[i]->batch->on_host<float>(rows);
      REQUIRE(same_bits(rows, pulled.matrices[0].values));
    }
  }
  for (const std::string& name : names) CHECK(store.table(name).size() == model.size());
}

TEST_CASE("tables on the CPU share the copies and waits of a caller on a GPU") {
  const Store store = open();
  gpu::Gpu gpu(0);
  const auto waits_for = [&](int tables) {
    const Caller caller(gpu);
    Push push;
    std::vector<Lookup> lookups;
    for (int t = 0; t < tables; ++t) {
      const std::string name = concat(tables, "/", t);
      const std::uint32_t dim = 1 + t % 2;
      store.create_table({name, dim, Optimizer::sgd(1), Initializer::zeros()});
      const Feature feature = Input{{t, t}}.on_gpu(name, caller);
      push.gradients.push_back({feature, caller.upload<float>(std::vector(2 * dim, float(t)))});
      lookups.push_back({feature, caller.batch->allocate(2 * dim)});
    }
    gpu::start(0);
    const std::size_t before = emulation::synchronisations();
    store.push(push);
    store.pull(lookups);
    const std::size_t waits = emulation::synchronisations() - before;
    for (int t = 0; t < tables; ++t) {
      CHECK(caller.batch->on_host<float>(*lookups[t].out)[1] == float(-2 * t));
    }
    return waits;
  };
  CHECK(waits_for(20) == waits_for(2));
}

TEST_CASE("bad arrays on a GPU get the errors that they get on the host, and change nothing") {
  const Store store = open();
  gpu::Gpu gpu(0);
  for (const std::uint32_t shards : {1, 2}) {
    const std::string name = concat(shards);
    store.create_table(
        {.name = name, .dim = 1, .vocabulary_size = 5, .shards = shards, .device = "cuda:0"});
    const auto check_alike = [&](const Input& input, const std::vector<float>& grads, bool pull) {
      const Caller caller(gpu);
      const Feature feature = input.on_gpu(name, caller);
      const Error wanted = failure_of([&] {
                             store.push({{Gradient{input.on_host(name), grads}}});
                           }).value();
      check_refused(wanted.kind(), wanted.what(), [&] {
        store.push({{Gradient{feature, caller.upload<float>(grads)}}});
      });
      if (!pull) return;
      check_refused(wanted.kind(), wanted.what(), [&] {
        store.pull({Lookup{feature, caller.batch->allocate(grads.size())}});
      });
    };
    check_alike({{1, 5}}, {1, 1}, true);
    check_alike({{1, 2}, {0, 3}, {1, 1}}, {1}, true);
    check_alike({{1, 2}, {0, 2}, {1, NAN}}, {1}, true);
    check_alike({{1, 2}, {0, 2}, {1}}, {1}, true);
    check_alike({{1, 2}}, {1, NAN}, false);
    check_alike({{1, 2}}, {1}, false);
    check_alike({{1, 2}, {0, 0, 2}, {1, 1}}, {NAN, 1}, false);
    CHECK(store.table(name).size() == 0);
  }
}

TEST_CASE("behind a stalled stream, calls end by their deadline and pushes do not pile up") {
  const Store store = open({.timeout = 300ms});
  const Table table = store.create_table({.name = "t",
                                          .dim = 1,
                                          .optimizer = Optimizer::sgd(1),
                                          .initializer = Initializer::zeros(),
                                          .device = "cuda:0"});
  gpu::Gpu gpu(0);
  const Caller caller(gpu);
  const Input input{{7}};
  const Feature feature = input.on_gpu("t", caller);
  const std::array one{1.0F};
  emulation::hold(gpu::cuda_stream(caller.stream), true);
  store.pull({Lookup{feature, caller.batch->allocate(1)}});  // Now the shard's stream waits too.

  check_refused(ErrorKind::timeout, "stream on cuda:0 was still busy", [&] {
    store.push({{Gradient{feature, caller.upload<float>(one)}}});
  });
  std::array<float, 1> out{9};
  check_refused(ErrorKind::timeout, "did not finish", [&] {
    store.pull({Lookup{input.on_host("t"), out}});
  });
  table.push(input.ids, one);
  table.push(input.ids, one);
  check_refused(ErrorKind::timeout, "may have been applied", [&] { table.push(input.ids, one); });

  emulation::hold(gpu::cuda_stream(caller.stream), false);
  table.push(input.ids, one);
  CHECK(table.pull(input.ids)[0] == -4);
  CHECK(out[0] == 9);
}

TEST_CASE("a store that closes with work in flight frees all its memory") {
  gpu::start(0);
  const std::size_t before = emulation::used_bytes(0);
  std::vector<Id> ids(3000);
  std::iota(ids.begin(), ids.end(), 0);
  const std::vector<float> grads(ids.size(), 1);
  for (int round = 0; round < 10; ++round) {
    const Store store = open();
    const Table table =
        store.create_table({.name = "t", .dim = 1, .shards = 3, .device = "cuda:0"});
    table.push(ids, grads);
    if (round % 2 == 0) store.drop_table("t");
    store.close();
    CHECK(emulation::used_bytes(0) == before);
  }
}

TEST_CASE("batches on a GPU follow another client's alters") {
  const auto engine = start_engine(load_config({}, {.listens = false}));
  const Store store = local_client(engine, {.accelerator = &gpu::accelerator()});
  const Table theirs = local_client(engine).create_table({.name = "t",
                                                          .dim = 1,
                                                          .optimizer = Optimizer::sgd(1),
                                                          .initializer = Initializer::zeros(),
                                                          .shards = 3,
                                                          .device = "cuda:0"});
  gpu::Gpu gpu(0);
  const Caller caller(gpu);
  Input input{std::vector<Id>(40)};
  std::iota(input.ids.begin(), input.ids.end(), 0);
  const Feature feature = input.on_gpu("t", caller);
  const Push push{{Gradient{feature, caller.upload<float>(std::vector(40, 1.0F))}}};
  const std::span<float> out = caller.batch->allocate(40);
  store.push(push);

  // The sums of this push lie on the GPU, sorted for partitions that the table no longer has.
  theirs.alter({.max_rows = 2048});
  store.push_async(push).get();
  theirs.alter({.max_rows = Alteration::kNoLimit});
  store.push(push);
  theirs.alter({.dtype = DType::float16});
  store.pull({Lookup{feature, out}});
  CHECK(to_vector(caller.batch->on_host<float>(out)) == std::vector(40, -3.0F));

  theirs.remove(input.ids);
  theirs.alter({.vocabulary_size = 39});
  CHECK_THROWS_AS(store.push_async(push).get(), Error);
  CHECK(theirs.size() == 0);
}

}  // namespace
}  // namespace embank::testing
