#include <hwy/targets.h>

#include <array>
#include <numeric>

#include "core/kernels/distinct.h"
#include "core/kernels/hash.h"
#include "core/kernels/id_kernels.h"
#include "core/kernels/matrix_kernels.h"
#include "core/kernels/row_kernels.h"
#include "core/specs/spec_json.h"
#include "tests/support/checks.h"

namespace embank {
namespace {

using namespace testing;

// Runs `work` on each instruction set that this machine has.
template <class Work>
void on_every_target(Work work) {
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    work();
  }
  hwy::SetSupportedTargetsForTest(0);
}

template <class Compute>
void check_same_on_every_target(Compute compute) {
  std::vector<std::vector<float>> results;
  on_every_target([&] { results.push_back(compute()); });
  REQUIRE(results.size() > 1);
  for (const auto& result : results) CHECK(same_bits(result, results.front()));
}

// Initial values, then three steps. Returns the rows and slots.
std::vector<float> train(const TableSpec& spec) {
  const RowFormat format = row_format(spec);
  const std::vector<Id> ids{0, -1, 77};
  std::vector<std::vector<std::byte>> memory(ids.size(),
                                             std::vector<std::byte>(format.record_bytes));
  const std::array records{memory[0].data(), memory[1].data(), memory[2].data()};
  write_records(format, records.data(), {ids}, {});
  for (std::uint64_t step = 1; step <= 3; ++step) {
    update_records(format, update_rule(spec.optimizer, 0.1, step), records.data(), {ids},
                   random_floats(ids.size() * spec.dim, step).data());
  }
  const std::size_t size = ids.size() * spec.dim;
  std::vector<float> result(4 * size);
  read_records(format, records.data(), {ids},
               {result.data(), {&result[size], &result[2 * size], &result[3 * size]}});
  return result;
}

TEST_CASE("every instruction set trains to the same bits") {
  for (const char* optimizer :
       {R"("sgd")", R"({"kind": "sgd", "momentum": 0.9, "nesterov": true, "weight_decay": 0.1})",
        R"({"kind": "sgd", "momentum": 0.9, "flavor": "tensorflow"})", R"("adagrad")",
        R"({"kind": "adagrad", "flavor": "tensorflow"})", R"("rowwise_adagrad")", R"("adam")",
        R"({"kind": "adam", "amsgrad": true, "slot_initial": {"m": "normal"}})", R"("ftrl")",
        R"({"kind": "ftrl", "lr_power": -0.3, "l1": 0.5})"}) {
    for (const char* dtype : {"float32", "float16", "bfloat16"}) {
      for (const int dim : {1, 7, 16, 61}) {
        const std::string text = concat(R"({"dim": )", dim, R"(, "dtype": ")", dtype,
                                        R"(", "optimizer": )", optimizer, "}");
        INFO(text);
        check_same_on_every_target([&] { return train(parse_spec("t", text)); });
      }
    }
  }
}

TEST_CASE("every instruction set pools and sums to the same bits") {
  constexpr std::size_t kDim = 37;
  const std::vector<std::uint32_t> numbers{0, 1, 0, 2, 2, 1, 0};
  const std::vector<std::int64_t> offsets{0, 3, 3, 7};
  const std::vector<float> weights = random_floats(numbers.size(), 1);
  const std::vector<float> rows = random_floats(3 * kDim, 2);
  for (const Combiner combiner : {Combiner::sum, Combiner::mean, Combiner::sqrtn}) {
    check_same_on_every_target([&] {
      std::vector<float> result(6 * kDim);
      const BagLayout bags{offsets, weights.data(), combiner};
      pool_rows(rows.data(), numbers.data(), bags, kDim, result.data());
      GradientSums sums(&result[3 * kDim], 3, kDim);
      add_bag_gradients(sums, numbers.data(), bags, {rows.data(), sums.dim});
      return result;
    });
  }
}

TEST_CASE("every instruction set finds shards and their positions") {
  std::vector<Id> ids(203);
  std::iota(ids.begin(), ids.end(), -100);
  std::vector<std::uint32_t> expected;
  for (std::uint32_t i = 0; i < ids.size(); ++i) {
    if (shard_of(ids[i], 3, 5) == 1) expected.push_back(i);
  }
  on_every_target([&] {
    std::vector<std::uint32_t> shards(ids.size());
    find_shards(ids, 3, 5, shards.data());
    std::vector<std::uint32_t> positions(expected.size() + kPositionsSlack);
    positions.resize(find_positions(shards, 1, positions.data()));
    CHECK(positions == expected);
  });
}

TEST_CASE("every instruction set finds an id in a bucket, and nothing else there") {
  const IdBucket full{{7, -1, 0, 9, 8}, {~10U, ~11U, ~12U, ~0x7fffffffU, ~0U}, 5};
  // Removals have left a second 7, and a 9.
  const IdBucket stale{{7, 7, 9}, {~10U}, 1};
  Id marks_as_id = 0;
  std::memcpy(&marks_as_id, full.marks.data(), sizeof marks_as_id);
  const std::vector<Id> ids{7, -1, 0, 9, 8, 6, marks_as_id, 7, 9, 0};
  std::vector<const IdBucket*> buckets(7, &full);
  buckets.resize(ids.size(), &stale);
  on_every_target([&] {
    std::vector<RowIndex> row_indices(ids.size());
    probe_buckets(buckets.data(), ids, row_indices.data());
    CHECK(row_indices == std::vector<RowIndex>{10, 11, 12, 0x7fffffff, 0, kNoRowIndex, kNoRowIndex,
                                               10, kNoRowIndex, kNoRowIndex});
  });
}

TEST_CASE("a NaN or an infinity is found at every position") {
  const float infinity = overflow_threshold(DType::float32);
  for (const float bad : {std::nanf(""), -std::nanf(""), infinity, -infinity}) {
    for (std::size_t at = 0; at < 41; ++at) {
      std::vector<float> values(41, -3e38F);
      CHECK_FALSE(find_overflow(values, infinity));
      values[at] = bad;
      CHECK(find_overflow(values, infinity) == at);
    }
  }
}

// Initial rows are never stored, and partitions decide where rows live: both are part of the
// format.
TEST_CASE("hashes and initial rows are those of every release") {
  CHECK(hash_id("users") == 5541857840182343273);
  CHECK(std::array{partition_of(0), partition_of(-1), partition_of(123456789)} ==
        std::array<std::uint32_t, 3>{3618, 3661, 547});
  const auto fingerprint = [](const char* initializer) {
    const RowFormat format = row_format(
        parse_spec("t", concat(R"({"dim": 4096, "initializer": ")", initializer, "\"}")));
    std::vector<float> row(format.dim);
    fill_initial(format.initial_row, -7, row.data(), row.size());
    return hash_id({reinterpret_cast<const char*>(row.data()), row.size() * sizeof(float)});
  };
  CHECK(fingerprint("uniform") == 1039521196541935321);
  CHECK(fingerprint("normal") == 3833895189579341550);
  CHECK(fingerprint("truncated_normal") == -490125445567018815);
}

}  // namespace
}  // namespace embank
