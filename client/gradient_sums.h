// Turns the gradients of a push into one checked row for each distinct id.
#pragma once

#include "client/device/device_groups.h"

namespace embank {

std::optional<std::size_t> find_not_finite(std::span<const float> values);

// Completes the sums, and says whether all are finite.
bool finish_finite(GradientSums& sums);

// How often each of the numbers below `ids` appears.
Array<const std::uint32_t> count_each(std::span<const std::uint32_t> numbers, std::size_t ids);

// Adds one feature's gradients to the sums that `numbers` gives for its ids.
void add_gradient(GradientSums& sums, const std::uint32_t* numbers, const Gradient& gradient,
                  const TableSpec& spec);

// If the group had duplicates, `positions` is set to where each of its ids is in the result.
TablePart sum_gradients(const FeatureGroup& group, const std::vector<Gradient>& gradients,
                        NodeNumber nodes, Array<const std::uint32_t>* positions = nullptr);

// For gradients on a GPU: gives the parts of each group. They stay on the GPU, one part for each
// shard, if `may_stay` is set and the table can take them there.
std::vector<std::vector<TablePart>> sum_gradients(const DeviceGroups& stream,
                                                  const std::vector<Gradient>& gradients,
                                                  bool may_stay);

}  // namespace embank
