// Turns the gradients of a push into one checked row for each distinct id.
#pragma once

#include "client/device/device_groups.h"

namespace embank {

TablePart sum_gradients(const FeatureGroup& group, const std::vector<Gradient>& gradients,
                        NodeNumber nodes);

// For gradients on a GPU: gives the parts of each group. They stay on the GPU, one part for each
// shard, if `may_stay` is set and the table can take them there.
std::vector<std::vector<TablePart>> sum_gradients(const DeviceGroups& stream,
                                                  const std::vector<Gradient>& gradients,
                                                  bool may_stay);

}  // namespace embank
