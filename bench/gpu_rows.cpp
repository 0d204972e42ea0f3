// Times a GPU's RowStore, with the batches already on the device. docs/gpu.md has the method.
//
// Usage: gpu-bench [ROWS_PER_TABLE IDS_PER_TABLE ROUNDS]
#include <chrono>
#include <cmath>
#include <cstdio>
#include <future>
#include <numeric>
#include <random>

#include "core/model/errors.h"
#include "gpu/gpu.h"
#include "gpu/gpus.h"

namespace embank {
namespace {

constexpr std::size_t kTables = 10;
constexpr std::uint32_t kDim = 128;
constexpr std::size_t kStepsPerRound = 10;
constexpr std::size_t kBagSize = 10;

struct Workload {
  std::size_t rows = (std::size_t{16} << 20) / kTables;
  std::size_t ids = (std::size_t{1} << 20) / kTables;
  std::size_t rounds = 9;
};

using Tables = std::vector<std::unique_ptr<RowStore>>;

class Bench {
 public:
  explicit Bench(const Workload& workload)
      : workload_(workload),
        gpu_(0),
        arrays_(gpu::make_batch(gpu_, {}, [] {})),
        out_(arrays_->allocate(kTables * workload.ids * kDim)),
        ids_(reinterpret_cast<Id*>(arrays_->allocate(2 * step_ids() * kStepsPerRound).data())) {
    std::normal_distribution<float> normal;
    std::vector<float> grads(out_.size());
    for (float& grad : grads) grad = normal(random_);
    grads_ = upload(grads).data();
    std::vector<std::int64_t> offsets;
    for (std::size_t i = 0; i < workload.ids; i += kBagSize) offsets.push_back(std::int64_t(i));
    offsets.push_back(static_cast<std::int64_t>(workload.ids));
    bags_ = {upload(offsets)};
  }

  // With every row stored.
  Tables make_tables(const Optimizer& optimizer) {
    Tables tables;
    std::vector<Id> ids(workload_.rows);
    std::iota(ids.begin(), ids.end(), 0);
    for (std::size_t t = 0; t < kTables; ++t) {
      tables.push_back(
          gpu::make_row_store({"t", kDim, optimizer, Initializer::uniform(), t}, gpu_));
      tables.back()->reserve(ids.size());
      tables.back()->assign({ids}, {});
    }
    finish();
    return tables;
  }

  // Milliseconds for each step, over fresh batches. The clock stops when `last` has finished.
  template <class Step, class Last>
  double time_round(Step step, Last last) {
    draw_ids();
    const auto start = std::chrono::steady_clock::now();
    for (std::size_t i = 0; i < kStepsPerRound; ++i) step(ids_ + i * step_ids());
    last();
    gpu::check(cudaStreamSynchronize(nullptr));
    const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
    finish();
    return took.count() / kStepsPerRound;
  }

  void copy() const {
    gpu::check(
        cudaMemcpyAsync(out_.data(), grads_, out_.size_bytes(), cudaMemcpyDeviceToDevice, nullptr));
  }

  // Of the first `count` ids of each table.
  void lookup(const Tables& tables, const Id* ids, std::size_t count, bool pooled = false) {
    const OnDevice ready = arrays_->mark();
    for (std::size_t t = 0; t < kTables; ++t) {
      const Batch batch{{{ids + t * workload_.ids, count}}, ready};
      float* const out = out_.data() + t * workload_.ids * kDim;
      pooled ? tables[t]->pool(batch, bags_, out) : tables[t]->read(batch, {out});
    }
    const auto queued = std::make_shared<std::promise<void>>();
    tables.back()->when_done(RowStore::Until::queued, [queued](auto&&) { queued->set_value(); });
    queued->get_future().wait();
  }

  // With the checks that a client makes.
  void push(const Tables& tables, const Id* ids, const Optimizer& optimizer) {
    const auto batch = gpu::make_batch(gpu_, {}, [] {});
    std::vector<DeviceTable> features(kTables, {kDim});
    for (std::size_t t = 0; t < kTables; ++t) {
      const std::size_t first = t * workload_.ids;
      features[t].features.push_back({{ids + first, workload_.ids}, {}, grads_ + first * kDim});
    }
    std::vector<DeviceDistinct> distinct = batch->find_distinct(features).value();
    if (!batch->sum_gradients(distinct)) throw invalid_argument("a gradient is not finite");
    const UpdateRule rule = update_rule(optimizer, optimizer.lr, ++steps_);
    for (std::size_t t = 0; t < kTables; ++t) {
      tables[t]->reserve(distinct[t].ids.size());
      tables[t]->update({{distinct[t].ids}, OnDevice()}, distinct[t].sums.data(), rule);
      distinct_ids_ += distinct[t].ids.size();
    }
    tables.back()->when_done(RowStore::Until::finished, [kept = std::move(distinct)](auto&&) {});
  }

  const Id* some_ids() const { return ids_; }
  double distinct_share() const {
    return static_cast<double>(distinct_ids_) / static_cast<double>(steps_ * step_ids());
  }

 private:
  std::size_t step_ids() const { return kTables * workload_.ids; }

  template <class T>
  std::span<const T> upload(const std::vector<T>& values) {
    void* const copy = arrays_->allocate(values.size() * sizeof(T) / sizeof(float)).data();
    arrays_->upload(copy, values.data(), values.size() * sizeof(T));
    return {static_cast<const T*>(copy), values.size()};
  }

  // A power law with exponent 1.05, from 1 to the number of rows.
  void draw_ids() {
    constexpr double kPower = 1 - 1.05;
    const double reach = std::pow(static_cast<double>(workload_.rows), kPower) - 1;
    std::uniform_real_distribution<double> uniform;
    std::vector<Id> ids(step_ids() * kStepsPerRound);
    for (Id& id : ids) id = static_cast<Id>(std::pow(uniform(random_) * reach + 1, 1 / kPower));
    arrays_->upload(ids_, ids.data(), ids.size() * sizeof(Id));
    gpu::check(cudaStreamSynchronize(nullptr));
  }

  void finish() {
    gpu_.queue().wait_until_finished();
    gpu_.queue().check_intact();
  }

  Workload workload_;
  std::mt19937_64 random_{1};
  gpu::Gpu gpu_;
  std::unique_ptr<DeviceBatch> arrays_;
  std::span<float> out_;
  Id* ids_;
  const float* grads_ = nullptr;
  BagLayout bags_;
  std::uint64_t steps_ = 0;
  std::size_t distinct_ids_ = 0;
};

void run(const Workload& workload) {
  gpu::start(0);
  Bench bench(workload);
  const Optimizer sgd = Optimizer::sgd(0.1);
  const Optimizer adam = Optimizer::adam(0.1);
  const Tables sgd_tables = bench.make_tables(sgd);
  const Tables adam_tables = bench.make_tables(adam);

  const auto nothing = [] {};
  const auto looking_up = [&](bool pooled) {
    return bench.time_round(
        [&](const Id* ids) { bench.lookup(sgd_tables, ids, workload.ids, pooled); }, nothing);
  };
  const auto training = [&](const Tables& tables, const Optimizer& optimizer) {
    return bench.time_round(
        [&](const Id* ids) {
          bench.lookup(tables, ids, workload.ids);
          bench.push(tables, ids, optimizer);
        },
        [&] { bench.lookup(tables, bench.some_ids(), 1); });
  };
  const std::array names{"device copy of the output", "lookup", "lookup and SGD", "lookup and Adam",
                         "lookup in bags of 10"};
  std::array<std::vector<double>, names.size()> times;
  for (std::size_t round = 0; round <= workload.rounds; ++round) {
    const std::array taken{bench.time_round([&](const Id*) { bench.copy(); }, nothing),
                           looking_up(false), training(sgd_tables, sgd),
                           training(adam_tables, adam), looking_up(true)};
    // The first round warms up.
    for (std::size_t i = 0; round > 0 && i < taken.size(); ++i) times.at(i).push_back(taken.at(i));
  }

  std::printf(
      "%zu tables of %zu rows, dim %u, float32. A step has %zu ids, %.0f%% of them distinct.\n",
      kTables, workload.rows, kDim, kTables * workload.ids, 100 * bench.distinct_share());
  std::printf("%-28s %9s %9s %9s %9s\n", "ms a step", "median", "least", "most", "x copy");
  for (std::vector<double>& each : times) std::sort(each.begin(), each.end());
  const auto median = [&](std::size_t i) { return times.at(i)[workload.rounds / 2]; };
  for (std::size_t i = 0; i < names.size(); ++i) {
    std::printf("%-28s %9.3f %9.3f %9.3f %9.2f\n", names.at(i), median(i), times.at(i).front(),
                times.at(i).back(), median(i) / median(0));
  }
}

}  // namespace
}  // namespace embank

int main(int count, char** arguments) {
  const std::optional<embank::Error> failure = embank::failure_of([&] {
    embank::Workload workload;
    const auto number = [&](int i) { return std::strtoull(arguments[i], nullptr, 10); };
    if (count == 4) workload = {number(1), number(2), number(3)};
    if ((count != 1 && count != 4) ||
        std::min({workload.rows, workload.ids, workload.rounds}) == 0) {
      throw embank::invalid_argument("usage: gpu-bench [ROWS_PER_TABLE IDS_PER_TABLE ROUNDS]");
    }
    embank::run(workload);
  });
  if (failure) std::fprintf(stderr, "%s\n", failure->what());
  return failure ? 1 : 0;
}
