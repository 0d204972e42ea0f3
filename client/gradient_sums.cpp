#include "client/gradient_sums.h"

#include "client/summed_gradient.h"
#include "core/kernels/row_format.h"

namespace embank {
namespace {

// Throws for the first id of the batch whose sum is not finite.
void refuse_sums(const TableSpec& spec, const Distinct& distinct, std::span<const float> sums) {
  for (const std::size_t number : distinct.numbers) {
    if (find_not_finite(sums.subspan(number * spec.dim, spec.dim))) {
      throw gradient_not_finite(spec.name, distinct.ids[number]);
    }
  }
}

// The GPU has summed the duplicates without counting them.
Array<const std::uint32_t> count_on_host(const FeatureGroup& group, std::span<const Id> distinct,
                                         DeviceBatch& batch) {
  std::vector<Array<const Id>> copies;
  std::vector<std::span<const Id>> all{distinct};
  for (const Feature* feature : group.features) {
    all.emplace_back(copies.emplace_back(batch.on_host(feature->ids)));
  }
  const Distinct numbered = find_distinct(all);
  if (numbered.ids.size() != distinct.size()) throw_unexplained();
  return count_each(std::span(numbered.numbers).subspan(distinct.size()), distinct.size());
}

// Throws the error that the same gradients would get on the host.
[[noreturn]] void refuse_gradients(const DeviceGroups& stream,
                                   const std::vector<Gradient>& gradients) {
  check_on_host(stream);
  for (const FeatureGroup* group : stream.groups) {
    FeatureGroup copy{group->table};
    std::vector<std::pair<HostFeature, Array<const float>>> arrays;
    std::vector<Gradient> copies;
    for (const std::size_t member : group->members) {
      const auto& [feature, values] =
          arrays.emplace_back(HostFeature(gradients[member].feature, *stream.batch),
                              stream.batch->on_host(gradients[member].values));
      copy.members.push_back(copies.size());
      copy.ids.push_back(feature.feature.ids);
      copies.push_back({feature.feature, values});
    }
    sum_gradients(copy, copies, 1);
  }
  throw_unexplained();
}

DeviceTable table_with_gradients(const FeatureGroup& group,
                                 const std::vector<Gradient>& gradients) {
  DeviceTable table = device_table(group);
  for (std::size_t i = 0; i < group.members.size(); ++i) {
    const auto& [feature, grads, summed] = gradients[group.members[i]];
    check_matrix(group.spec(), "the gradients", grads.size(), feature.rows(), table.dim);
    table.features[i].grads = grads.data();
  }
  return table;
}

// The number of each id that the group's features named, before any was summed ahead.
Array<const std::uint32_t> numbers_as_named(const FeatureGroup& group,
                                            const std::vector<Gradient>& gradients,
                                            const Distinct& distinct) {
  const auto is_summed = [&](std::size_t member) { return gradients[member].summed != nullptr; };
  if (std::ranges::none_of(group.members, is_summed)) return distinct.numbers;
  std::vector<std::uint32_t> named;
  const std::uint32_t* numbers = distinct.numbers.data();
  for (const std::size_t member : group.members) {
    const auto& [feature, grads, summed] = gradients[member];
    if (summed == nullptr) {
      named.insert(named.end(), numbers, numbers + feature.ids.size());
    } else {
      for (const std::uint32_t own : summed->distinct.numbers) named.push_back(numbers[own]);
    }
    numbers += feature.ids.size();
  }
  return Array<const std::uint32_t>::copy_of(named);
}

// Unless they are `wanted_as_named`, the result's numbers may leave out repeats.
SummedGradient sum_members(const FeatureGroup& group, const std::vector<Gradient>& gradients,
                           NodeNumber nodes, bool wanted_as_named) {
  const TableSpec& spec = group.spec();
  for (const std::size_t member : group.members) {
    const auto& [feature, grads, summed] = gradients[member];
    check_matrix(spec, "the gradients", grads.size(), feature.rows(), spec.dim);
    if (summed != nullptr && group.members.size() == 1) return *summed;
    if (!feature.offsets) continue;
    // An empty bag's gradient reaches no sum, so it is checked here.
    if (const auto bad = find_not_finite(grads)) {
      throw table_error(spec.name, "the gradient for bag ", *bad / spec.dim,
                        " is not finite: it has a NaN or infinity");
    }
  }
  Distinct distinct = group.by_shard(find_distinct(group.ids), nodes);
  const auto values = Array<float>::uninitialized(distinct.ids.size() * spec.dim);
  GradientSums sums(values.data(), distinct.ids.size(), spec.dim);
  const std::uint32_t* numbers = distinct.numbers.data();
  for (const std::size_t member : group.members) {
    add_gradient(sums, numbers, gradients[member], spec);
    numbers += gradients[member].feature.ids.size();
  }
  if (!finish_finite(sums)) refuse_sums(spec, distinct, values);
  if (wanted_as_named) distinct.numbers = numbers_as_named(group, gradients, distinct);
  return {distinct, spec.dim, values};
}

}  // namespace

std::optional<std::size_t> find_not_finite(std::span<const float> values) {
  return find_overflow(values, overflow_threshold(DType::float32));
}

bool finish_finite(GradientSums& sums) {
  sums.finish();
  // A NaN or infinity survives any sum, and large gradients can add up to one.
  constexpr double kSurelyFinite = 1e37;
  return sums.bound < kSurelyFinite || !find_not_finite({sums.sums, sums.counts.size() * sums.dim});
}

Array<const std::uint32_t> count_each(std::span<const std::uint32_t> numbers, std::size_t ids) {
  const auto counts = Array<std::uint32_t>::uninitialized(ids);
  std::ranges::fill(counts, 0);
  for (const std::uint32_t number : numbers) ++counts[number];
  return counts;
}

void add_gradient(GradientSums& sums, const std::uint32_t* numbers, const Gradient& gradient,
                  const TableSpec& spec) {
  const auto& [feature, grads, summed] = gradient;
  if (feature.offsets) {
    add_bag_gradients(sums, numbers, bag_layout(feature, spec.combiner), {grads.data(), sums.dim});
  } else {
    add_gradients(sums, numbers, {feature.ids}, {grads.data(), sums.dim});
  }
}

TablePart sum_gradients(const FeatureGroup& group, const std::vector<Gradient>& gradients,
                        NodeNumber nodes, Array<const std::uint32_t>* positions) {
  const bool counts_ids = group.spec().admit_after > 1;
  const auto [distinct, dim, values] =
      sum_members(group, gradients, nodes, counts_ids || positions != nullptr);
  TablePart part{group.table.info->ref(), distinct.ids, values};
  if (counts_ids && distinct.had_duplicates()) {
    part.counts = count_each(distinct.numbers, distinct.ids.size());
  }
  if (positions != nullptr && distinct.had_duplicates()) *positions = distinct.numbers;
  return part;
}

std::vector<std::vector<TablePart>> sum_gradients(const DeviceGroups& stream,
                                                  const std::vector<Gradient>& gradients,
                                                  bool may_stay) {
  DeviceBatch& batch = *stream.batch;
  std::vector<DeviceTable> tables;
  tables.reserve(stream.groups.size());
  for (const FeatureGroup* group : stream.groups) {
    tables.push_back(table_with_gradients(*group, gradients));
  }
  auto distinct = batch.find_distinct(tables);
  if (!distinct || !batch.sum_gradients(*distinct)) refuse_gradients(stream, gradients);

  const auto stays = [&](std::size_t t) {
    return may_stay && takes_device_arrays(*stream.groups[t]);
  };
  std::vector<Array<const Id>> host_ids;
  std::vector<Array<const float>> host_sums;
  for (std::size_t t = 0; t < tables.size(); ++t) {
    if (stays(t)) continue;
    host_ids.push_back((*distinct)[t].ids);
    host_sums.push_back((*distinct)[t].sums);
  }
  host_ids = batch.all_on_host(host_ids);
  host_sums = batch.all_on_host(host_sums);

  std::vector<std::vector<TablePart>> parts(tables.size());
  std::size_t on_host = 0;
  for (std::size_t t = 0; t < tables.size(); ++t) {
    const TableRef table = stream.groups[t]->table.info->ref();
    const auto& [ids, shard_sizes, sums] = (*distinct)[t];
    if (!stays(t)) {
      parts[t].push_back({table, host_ids[on_host], host_sums[on_host]});
      if (stream.groups[t]->spec().admit_after > 1) {
        parts[t].back().counts = count_on_host(*stream.groups[t], host_ids[on_host], batch);
      }
      ++on_host;
      continue;
    }
    std::size_t first = 0;
    for (std::uint32_t shard = 0; shard < shard_sizes.size(); ++shard) {
      const std::size_t count = shard_sizes[shard];
      parts[t].push_back({.table = table,
                          .ids = ids.slice(first, count),
                          .values = sums.slice(first * tables[t].dim, count * tables[t].dim),
                          .device = DevicePart{OnDevice{{stream.stream.device}}, shard}});
      first += count;
    }
  }
  return parts;
}

}  // namespace embank
