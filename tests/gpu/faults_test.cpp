// What only an emulated GPU can be made to do: fill up, stall, miscalculate or die.
#include <future>
#include <numeric>

#include "gpu/self_check.h"
#include "tests/gpu/emulation/emulation.h"
#include "tests/gpu/support.h"
#include "tests/support/checks.h"

namespace embank::testing {
namespace {

std::vector<Id> ids_from(Id first, std::size_t count) {
  std::vector<Id> ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

void store_ones(RowStore& store, const std::vector<Id>& ids, std::size_t dim = 1) {
  const std::vector<float> ones(ids.size() * dim, 1);
  store.reserve(ids.size());
  store.assign({ids}, {ones.data()});
  finish(store);
}

std::vector<float> read(RowStore& store, const std::vector<Id>& ids) {
  std::vector<float> rows(ids.size());
  store.read({{ids}}, {rows.data()});
  finish(store);
  return rows;
}

class Stall {
 public:
  explicit Stall(DeviceStream stream) : stream_(gpu::cuda_stream(stream)) {
    emulation::hold(stream_, true);
  }
  ~Stall() { emulation::hold(stream_, false); }

 private:
  cudaStream_t stream_;
};

TEST_CASE("at every size of memory, a reserve is refused with the rows intact, or is enough") {
  gpu::Gpu gpu(0, kSmall);
  const std::vector<Id> first = ids_from(0, 300);
  const std::vector<Id> more = ids_from(300, 1500);
  std::size_t refusals = 0;
  for (std::size_t room = 0;; room += 1500, ++refusals) {
    const auto store = gpu::make_row_store(spec_of(1, {}, Initializer::zeros()), gpu);
    store_ones(*store, first);
    const std::size_t used = emulation::used_bytes(0);
    const std::size_t limit = emulation::limit_memory(0, used + room);
    const std::optional<Error> refusal = failure_of([&] { store_ones(*store, more); });
    emulation::limit_memory(0, limit);
    REQUIRE(read(*store, first) == std::vector<float>(first.size(), 1));
    REQUIRE(read(*store, more) == std::vector<float>(more.size(), refusal ? 0 : 1));
    if (!refusal) break;
    check_refused(ErrorKind::out_of_capacity, "cuda:0 is full", [&] { throw Error(*refusal); });
    store_ones(*store, more);
    REQUIRE(read(*store, more) == std::vector<float>(more.size(), 1));
  }
  CHECK(refusals > 20);
}

TEST_CASE("growth takes little more memory than the rows, and a store gives all back") {
  gpu::Gpu gpu(0, kSmall);
  const std::size_t before = emulation::used_bytes(0);
  auto store = gpu::make_row_store(spec_of(4), gpu);
  store_ones(*store, ids_from(0, 5000), 4);
  for (Id first = 5000; first < 20000; first += 250) {
    const std::size_t held = emulation::used_bytes(0) - before;
    const std::size_t limit = emulation::limit_memory(0, before + held + held / 4);
    CHECK(!failure_of([&] { store_ones(*store, ids_from(first, 250), 4); }));
    emulation::limit_memory(0, limit);
  }
  CHECK(emulation::used_bytes(0) - before < 20000 * (16 + 16 + 16));
  store.reset();
  gpu.queue().wait_until_finished();
  CHECK(emulation::used_bytes(0) == before);
}

TEST_CASE("no call waits for a GPU that has stalled") {
  gpu::Gpu gpu(0, kSmall);
  const auto store = gpu::make_row_store(spec_of(1), gpu);
  const std::vector<Id> ids = ids_from(0, 20000);  // More than the pinned buffers hold.
  const std::vector<float> ones(ids.size(), 1);
  std::vector<float> rows(ids.size());
  std::atomic<bool> done = false;
  {
    const Stall stall(gpu.queue().stream());
    store->reserve(ids.size());
    store->assign({ids}, {ones.data()});
    store->read({{ids}}, {rows.data()});
    store->when_done(RowStore::Until::finished, [&](auto&&) { done = true; });
    CHECK(!done);
  }
  finish(*store);
  CHECK(done);
  CHECK(rows == ones);
}

TEST_CASE("arrays that were taken back are left alone") {
  gpu::Gpu gpu(0);
  const auto store = gpu::make_row_store(spec_of(1, {}, Initializer::ones()), gpu);
  const std::vector<Id> ids = ids_from(0, 10);
  std::vector<float> rows(ids.size(), 9);
  {
    const Stall stall(gpu.queue().stream());
    const auto lent = std::make_shared<LentMemory>();
    store->read({{ids}, {}, lent}, {rows.data()});
    lent->take_back();
  }
  finish(*store);
  CHECK(rows == std::vector<float>(ids.size(), 9));
}

TEST_CASE("a read on a caller's stream waits for that stream, and the host for neither") {
  gpu::Gpu gpu(0);
  const auto store = gpu::make_row_store(spec_of(1, {}, Initializer::zeros()), gpu);
  const std::vector<Id> ids = ids_from(0, 10);
  store_ones(*store, ids);
  const Caller caller(gpu);
  const std::span<float> out = caller.batch->allocate(ids.size());
  {
    const Stall stall(caller.stream);
    const std::span<const Id> late = caller.upload<Id>(ids);
    store->read({{late}, caller.batch->mark()}, {out.data()});
    finish(*store, RowStore::Until::queued);
    store->when_done(RowStore::Until::finished, [](auto&&) {});  // This tries to run the read.
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  CHECK(to_vector(caller.batch->on_host<float>(out)) == std::vector<float>(ids.size(), 1));
}

TEST_CASE("a wait for the caller's stream can be ended") {
  gpu::Gpu gpu(0);
  const Caller caller(gpu, [] { throw Error(ErrorKind::timeout, "enough"); });
  const std::vector<Id> ids{1};
  const Stall stall(caller.stream);
  check_refused(ErrorKind::timeout, "enough", [&] {
    caller.batch->find_distinct({DeviceTable{1, {}, 1, {caller.upload({ids}, 1)}}});
  });
}

TEST_CASE("many small tables share their synchronisations") {
  gpu::Gpu gpu(0);
  constexpr std::size_t kTables = 50;
  const std::vector<Id> ids = ids_from(0, 8);
  std::vector<float> rows(kTables * ids.size());
  std::vector<std::unique_ptr<RowStore>> stores(kTables);
  for (auto& store : stores) store = gpu::make_row_store(spec_of(1), gpu);

  std::promise<void> all_queued;
  gpu.queue().launch([&](cudaStream_t) { all_queued.get_future().wait(); });
  std::size_t before = emulation::synchronisations();
  for (std::size_t t = 0; t < kTables; ++t) {
    stores[t]->read({{ids}}, {&rows[t * ids.size()]});
    stores[t]->when_done(RowStore::Until::finished, [](auto&&) {});
  }
  all_queued.set_value();
  finish(*stores[0]);
  CHECK(emulation::synchronisations() - before <= 3);

  const Caller caller(gpu);
  std::vector<DeviceTable> tables;
  for (std::uint32_t dim = 1; dim <= kTables; ++dim) {
    tables.push_back({dim, 8, 2, {caller.upload({ids, std::nullopt, rows.data()}, dim)}});
  }
  before = emulation::synchronisations();
  auto distinct = caller.batch->find_distinct(tables);
  CHECK(caller.batch->sum_gradients(distinct.value()));
  CHECK(emulation::synchronisations() - before <= 6);  // Each of two waits has three steps.
}

TEST_CASE("a GPU that miscalculates fails its self-check") {
  gpu::Gpu gpu(1);
  emulation::set_fault(1, emulation::Fault::wrong_rounding);
  check_refused(ErrorKind::invalid_argument, "self-check failed", [&] { gpu::check_kernels(gpu); });
  emulation::set_fault(1, emulation::Fault::none);
}

TEST_CASE("a GPU that dies fails every call from then on, by name") {
  gpu::Gpu gpu(1);
  const auto store = gpu::make_row_store(spec_of(1), gpu);
  store_ones(*store, {1});
  emulation::set_fault(1, emulation::Fault::lost);
  check_refused(ErrorKind::unavailable, "cuda:1 has failed", [&] { read(*store, {1}); });
  emulation::set_fault(1, emulation::Fault::none);
  check_refused(ErrorKind::unavailable, "cuda:1 has failed", [&] { read(*store, {1}); });
  check_refused(ErrorKind::unavailable, "cuda:1 has failed", [&] { store->reserve(1); });
}

}  // namespace
}  // namespace embank::testing
