// The C++ client's calls, beside a hash map in the same process: calls-bench ADDRESS
//
// The map is what a user would write instead: a row and its Adagrad slots for each id. The node at
// ADDRESS gets a table named "calls-bench", which is dropped at the end.
#include <embank/client.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <iomanip>
#include <iostream>
#include <numeric>
#include <random>
#include <unordered_map>

namespace embank {
namespace {

constexpr std::uint32_t kDim = 64;
constexpr std::size_t kRows = 1'000'000;
constexpr float kLr = 0.01F;
constexpr float kEps = 1e-10F;

using Ids = std::span<const Id>;
using Call = std::function<void(Ids)>;

class MapTable {
 public:
  explicit MapTable(Ids ids) {
    records_.reserve(ids.size());
    for (const Id id : ids) records_[id];
  }

  void pull(Ids ids, float* out) const {
    for (const Id id : ids) out = std::ranges::copy(records_.at(id).row, out).out;
  }

  // The ids must be distinct.
  void push(Ids ids, const float* grads) {
    for (const Id id : ids) {
      Record& record = records_.at(id);
      for (std::size_t i = 0; i < kDim; ++i, ++grads) {
        record.sums[i] += *grads * *grads;
        record.row[i] -= kLr * *grads / (std::sqrt(record.sums[i]) + kEps);
      }
    }
  }

 private:
  struct Record {
    std::array<float, kDim> row{};
    std::array<float, kDim> sums{};
  };

  std::unordered_map<Id, Record> records_;
};

// The mean over fresh batches, which are slices of `ids`.
double microseconds(const Call& call, Ids ids, std::size_t size) {
  const std::size_t batches = std::min<std::size_t>(ids.size() / size, 2000);
  const auto start = std::chrono::steady_clock::now();
  for (std::size_t i = 0; i < batches; ++i) call(ids.subspan(i * size, size));
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  return time.count() / static_cast<double>(batches);
}

void compare(const char* name, const Call& ours, const Call& theirs, Ids ids, std::size_t size) {
  constexpr std::size_t kRounds = 5;
  const std::size_t each = ids.size() / kRounds;
  std::array<std::array<double, kRounds>, 2> times{};
  for (std::size_t round = 0; round < kRounds; ++round) {
    times[0][round] = microseconds(ours, ids.subspan(round * each, each), size);
    times[1][round] = microseconds(theirs, ids.subspan(round * each, each), size);
  }
  for (auto& side : times) std::ranges::sort(side);
  const double own = times[0][kRounds / 2];
  const double other = times[1][kRounds / 2];
  std::cout << std::setw(14) << name << std::setw(8) << size << std::setw(12) << own
            << std::setw(12) << other << std::setw(8) << own / other << "\n";
}

void run(const std::string& address) {
  const Store store = Store::connect(address);
  const Table table = store.create_table(
      {.name = "calls-bench", .dim = kDim, .optimizer = Optimizer::adagrad(kLr)});
  std::vector<Id> ids(kRows);
  std::iota(ids.begin(), ids.end(), 0);
  std::mt19937_64 random(std::random_device{}());
  std::ranges::shuffle(ids, random);
  constexpr std::size_t kLargest = 20'000;
  const std::vector<float> grads(kLargest * kDim, 0.01F);
  for (std::size_t first = 0; first < kRows; first += kLargest)
    table.assign(Ids(ids).subspan(first, kLargest), grads);
  MapTable map(ids);
  std::ranges::shuffle(ids, random);

  std::vector<float> out(grads.size());
  const Call pull = [&](Ids some) { table.pull(some); };
  const Call map_pull = [&](Ids some) { map.pull(some, out.data()); };
  const Call step = [&](Ids some) {
    table.pull(some);
    table.push(some, std::span(grads).first(some.size() * kDim));
  };
  const Call map_step = [&](Ids some) {
    map.pull(some, out.data());
    map.push(some, grads.data());
  };
  std::cout << "over " << store.transport() << "\n"
            << "          call     ids   embank us      map us   ratio\n"
            << std::fixed << std::setprecision(2);
  for (const std::size_t size : {std::size_t{16}, std::size_t{1000}, kLargest}) {
    compare("pull", pull, map_pull, ids, size);
    compare("pull and push", step, map_step, ids, size);
  }
  store.drop_table(table.name());
}

}  // namespace
}  // namespace embank

int main(int count, char** words) {
  if (count != 2) {
    std::cerr << "usage: calls-bench ADDRESS\n";
    return 2;
  }
  try {
    embank::run(words[1]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
