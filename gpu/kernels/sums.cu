#include "core/kernels/matrix_kernels.h"
#include "gpu/kernels/features.cuh"
#include "gpu/kernels/numbers.cuh"
#include "gpu/kernels/sums.h"

namespace embank::gpu {
namespace {

// A thread has the loads of this many gradients in flight before it adds the first.
constexpr unsigned kTermsAtOnce = 4;
constexpr unsigned kThreadsPerBag = 8;

__global__ void terms_kernel(Features features, const std::uint32_t* ranks, Term* terms,
                             std::uint32_t* flag) {
  for_own_features(features, [&](const FeatureView& feature) {
    const std::uint32_t* const own_ranks = ranks + feature.first_entry;
    if (feature.offsets == nullptr) {
      return for_own_items(feature.count, [&](std::size_t i) {
        terms[own_ranks[i]] = {feature.grads + i * feature.dim, 1};
      });
    }
    for_own_items(feature.bags * kThreadsPerBag, [&](std::size_t item) {
      const std::size_t bag = item / kThreadsPerBag;
      const auto lane = static_cast<unsigned>(item % kThreadsPerBag);
      const std::int64_t first = feature.offsets[bag];
      const std::int64_t end = feature.offsets[bag + 1];
      const float* const grad = feature.grads + bag * feature.dim;
      const float divisor = bag_divisor(feature.combiner, feature.weights, first, end);
      for (std::int64_t i = first + lane; i < end; i += kThreadsPerBag) {
        terms[own_ranks[i]] = {grad, entry_share(feature.weights, i, divisor)};
      }
      // An empty bag's gradient reaches no sum, so it is checked here.
      for (unsigned column = lane; first == end && column < feature.dim; column += kThreadsPerBag) {
        if (!is_finite(grad[column])) raise_flag(flag);
      }
    });
  });
}

// Adds term_at(first) to term_at(end - 1), in order.
template <unsigned kWidth, class TermAt>
__device__ Pack<float, kWidth> add_terms(Pack<float, kWidth> sum, std::uint32_t first,
                                         std::uint32_t end, unsigned column, TermAt term_at) {
  for (std::uint32_t next = first; next < end; next += kTermsAtOnce) {
    Term terms[kTermsAtOnce];
    Pack<float, kWidth> grads[kTermsAtOnce];
#pragma unroll
    for (unsigned t = 0; t < kTermsAtOnce; ++t) {
      if (next + t < end) terms[t] = term_at(next + t);
    }
#pragma unroll
    for (unsigned t = 0; t < kTermsAtOnce; ++t) {
      if (next + t < end) grads[t] = load<kWidth>(terms[t].grad + column);
    }
#pragma unroll
    for (unsigned t = 0; t < kTermsAtOnce; ++t) {
      if (next + t >= end) break;
      sum = make_pack<float, kWidth>(
          [&](unsigned k) { return sum.at[k] + terms[t].share * grads[t].at[k]; });
    }
  }
  return sum;
}

// The run that starts at rank `first`, of an id whose ranks end at `end`.
template <unsigned kWidth>
__device__ Pack<float, kWidth> sum_of_run(const Term* terms, std::uint32_t first, std::uint32_t end,
                                          unsigned column) {
  return add_terms(make_pack<float, kWidth>([](unsigned) { return kEmptySum; }), first,
                   end - first < kRunLength ? end : first + kRunLength, column,
                   [&](std::uint32_t rank) { return terms[rank]; });
}

// Every run of an id but its first gets a team of its own. Such runs start at least kRunLength
// apart, so each window of that many ranks holds the start of at most one.
template <unsigned kWidth>
__global__ void later_runs_kernel(SortedEntries sorted, const Term* terms, Stretch stretch,
                                  Teams teams, float* run_sums) {
  const std::size_t window = teams.number();
  if (stretch.first_rank + window * kRunLength >= stretch.end_rank) return;
  const auto window_start = static_cast<std::uint32_t>(stretch.first_rank + window * kRunLength);
  const std::uint32_t number = sorted.counted[window_start] - 1;
  const std::uint32_t start = sorted.starts[number];
  const std::uint32_t end = sorted.starts[number + 1];
  const std::uint32_t first =
      start + (window_start - start + kRunLength - 1) / kRunLength * kRunLength;
  if (first == start || first >= end) return;
  const unsigned dim = stretch.dim;
  for (unsigned column = teams.lane() * kWidth; column < dim; column += teams.size() * kWidth) {
    store(sum_of_run<kWidth>(terms, first, end, column), run_sums + window * dim + column);
  }
}

template <unsigned kWidth>
__global__ void __launch_bounds__(kBlockThreads, 4)
    sums_kernel(const std::uint32_t* starts, const Term* terms, Stretch stretch, Teams teams,
                const float* run_sums, float* sums, std::uint32_t* flag) {
  const std::size_t row = teams.number();
  if (row >= stretch.end_number - stretch.first_number) return;
  const std::uint32_t start = starts[stretch.first_number + row];
  const std::uint32_t end = starts[stretch.first_number + row + 1];
  const std::uint32_t next_window = (start - stretch.first_rank) / kRunLength + 1;
  const std::uint32_t later_runs = (end - start - 1) / kRunLength;
  const unsigned dim = stretch.dim;
  for (unsigned column = teams.lane() * kWidth; column < dim; column += teams.size() * kWidth) {
    const Pack<float, kWidth> sum =
        add_terms(sum_of_run<kWidth>(terms, start, end, column), next_window,
                  next_window + later_runs, column, [&](std::size_t window) {
                    return Term{run_sums + window * dim, 1};
                  });
    store(sum, sums + row * dim + column);
    bool finite = true;
#pragma unroll
    for (unsigned k = 0; k < kWidth; ++k) finite = finite && is_finite(sum.at[k]);
    if (!finite) raise_flag(flag);
  }
}

}  // namespace

void list_terms(cudaStream_t stream, const Features& features, const std::uint32_t* ranks,
                Term* terms, std::uint32_t* flag) {
  launch_on_features(terms_kernel, stream, features, ranks, terms, flag);
}

void sum_terms(cudaStream_t stream, const SortedEntries& sorted, const Term* terms,
               const Stretch& stretch, float* sums, std::uint32_t* flag, const Allocate& allocate) {
  const std::size_t ranks = stretch.end_rank - stretch.first_rank;
  const std::size_t rows = stretch.end_number - stretch.first_number;
  // Only with this many duplicates can an id have a second run.
  const std::size_t windows = ranks - rows < kRunLength ? 0 : (ranks - 1) / kRunLength + 1;
  auto* const run_sums = static_cast<float*>(allocate(windows * stretch.dim * sizeof(float)));
  with_packs(stretch.dim, stretch.aligned, [&](auto pack, Teams teams) {
    launch(later_runs_kernel<decltype(pack)::value>, stream, teams.threads_for(windows), sorted,
           terms, stretch, teams, run_sums);
    launch(sums_kernel<decltype(pack)::value>, stream, teams.threads_for(rows), sorted.starts,
           terms, stretch, teams, run_sums, sums, flag);
  });
}

}  // namespace embank::gpu
