#include "client/summed_gradient.h"

#include <atomic>

#include "base/parallel.h"
#include "client/gradient_sums.h"
#include "core/cluster/routing.h"

namespace embank {
namespace {

// Calls visit(number, is_first_appearance) for each id of the batch.
template <class Visit>
void visit_appearances(const Distinct& distinct, Visit visit) {
  std::vector<std::uint8_t> seen(distinct.ids.size());
  for (const std::uint32_t number : distinct.numbers) {
    visit(number, seen[number] == 0);
    seen[number] = 1;
  }
}

Distinct number_by_shard(std::span<const Id> ids, const Numbering& numbering) {
  return order_by_shard(find_distinct({&ids, 1}), numbering.shards, numbering.partition_bits);
}

RoutedIds without_padding(std::span<const Id> ids, Id padding) {
  const auto kept = Array<Id>::uninitialized(ids.size());
  const auto positions = Array<std::uint32_t>::uninitialized(ids.size());
  std::size_t count = 0;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    kept[count] = ids[i];
    positions[count] = static_cast<std::uint32_t>(i);
    count += ids[i] != padding ? 1 : 0;
  }
  return {kept.slice(0, count), positions.slice(0, count)};
}

// Sums the rows of the distinct ids `first` to `first + count - 1`. Each id still gets its rows in
// the batch's order, so the bits do not depend on how the ids are divided among threads.
bool sum_range(const Distinct& distinct, std::uint32_t first, std::uint32_t count, Selection batch,
               const GradientToSum& gradient, float* values) {
  GradientSums sums(values + std::size_t{first} * gradient.dim, count, gradient.dim);
  if (count == distinct.ids.size()) {
    add_gradients(sums, distinct.numbers.data(), batch, gradient.rows);
    return finish_finite(sums);
  }
  const auto numbers = Array<std::uint32_t>::uninitialized(batch.size());
  const auto positions = Array<std::uint32_t>::uninitialized(batch.size());
  std::size_t size = 0;
  for (std::size_t i = 0; i < batch.size(); ++i) {
    const std::uint32_t number = distinct.numbers[i] - first;
    numbers[size] = number;
    positions[size] = static_cast<std::uint32_t>(batch.position(i));
    size += number < count ? 1 : 0;
  }
  add_gradients(sums, numbers.data(), {batch.ids.first(size), positions.data()}, gradient.rows);
  return finish_finite(sums);
}

bool sum_rows(const Distinct& distinct, Selection batch, const GradientToSum& gradient,
              bool may_divide, float* values) {
  const std::size_t bytes = batch.size() * gradient.dim * sizeof(float);
  const std::size_t ranges = may_divide ? parallel_width(bytes) : 1;
  const auto start = [&](std::size_t range) {
    return static_cast<std::uint32_t>(distinct.ids.size() * range / ranges);
  };
  std::atomic<bool> is_finite = true;
  parallel_for(ranges, bytes, [&](std::size_t i) {
    if (!sum_range(distinct, start(i), start(i + 1) - start(i), batch, gradient, values))
      is_finite = false;
  });
  return is_finite;
}

bool sum_bags(const Distinct& distinct, const GradientToSum& gradient, float* values) {
  const Feature& feature = *gradient.feature;
  const BagLayout bags = bag_layout(feature, feature.combiner.value());
  for (std::size_t bag = 0; bag < feature.rows(); ++bag) {
    // An empty bag's gradient reaches no sum.
    const bool is_empty = bags.offsets[bag] == bags.offsets[bag + 1];
    if (is_empty && find_not_finite({gradient.rows.row(bag), gradient.dim})) return false;
  }
  GradientSums sums(values, distinct.ids.size(), gradient.dim);
  add_bag_gradients(sums, distinct.numbers.data(), bags, gradient.rows);
  return finish_finite(sums);
}

std::optional<SummedGradient> sum_one(const GradientToSum& gradient, bool may_divide) {
  const Feature& feature = *gradient.feature;
  const Numbering& numbering = *gradient.numbering;
  const RoutedIds taken = gradient.padding ? without_padding(feature.ids, *gradient.padding)
                                           : RoutedIds{Array<const Id>::borrow(feature.ids), {}};
  const Distinct distinct = numbering.distinct && !gradient.padding
                                ? *numbering.distinct
                                : number_by_shard(taken.ids, numbering);
  const auto values = Array<float>::uninitialized(distinct.ids.size() * gradient.dim);
  const bool is_finite =
      feature.offsets ? sum_bags(distinct, gradient, values.data())
                      : sum_rows(distinct, taken.selection(), gradient, may_divide, values.data());
  if (!is_finite) return std::nullopt;
  return SummedGradient{distinct, gradient.dim, values};
}

}  // namespace

SummedGradient SummedGradient::times(float factor) const {
  if (!(std::abs(factor) <= 1)) throw invalid_argument("sums cannot be scaled by ", factor);
  const auto scaled = Array<float>::uninitialized(values.size());
  std::ranges::transform(values, scaled.begin(), [factor](float each) { return each * factor; });
  return {distinct, dim, scaled};
}

Rows SummedGradient::in_batch_order() const {
  const std::size_t count = distinct.ids.size();
  const auto order = Array<std::uint32_t>::uninitialized(count + 1);
  std::size_t size = 0;
  visit_appearances(distinct, [&](std::uint32_t number, bool is_first) {
    order[size] = number;
    size += is_first ? 1 : 0;
  });
  const auto ids = Array<Id>::uninitialized(count);
  for (std::size_t i = 0; i < count; ++i) ids[i] = distinct.ids[order[i]];
  const auto rows = Array<float>::uninitialized(values.size());
  expand_rows(values.data(), {order.data(), count}, dim, rows.data(), Writes::cached);
  return {ids, dim, rows};
}

Array<const Id> SummedGradient::repeats() const {
  const auto ids = Array<Id>::uninitialized(distinct.numbers.size() - distinct.ids.size());
  std::size_t size = 0;
  visit_appearances(distinct, [&](std::uint32_t number, bool is_first) {
    if (!is_first) ids[size++] = distinct.ids[number];
  });
  return ids;
}

std::vector<std::optional<SummedGradient>> sum_ahead(std::span<const GradientToSum> gradients) {
  std::size_t bytes = 0;
  for (const GradientToSum& each : gradients)
    bytes += each.feature->ids.size() * each.dim * sizeof(float);
  std::vector<std::optional<SummedGradient>> sums(gradients.size());
  parallel_for(gradients.size(), bytes,
               [&](std::size_t i) { sums[i] = sum_one(gradients[i], gradients.size() == 1); });
  return sums;
}

}  // namespace embank
