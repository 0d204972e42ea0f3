// What pulls and pushes share when their arrays lie on a GPU.
#pragma once

#include "client/feature_groups.h"
#include "core/kernels/accelerator.h"

namespace embank {

// The tables of a call whose features lie on one stream.
struct DeviceGroups {
  DeviceStream stream;
  std::unique_ptr<DeviceBatch> batch;
  std::vector<const FeatureGroup*> groups;
};

// A batch whose waits end with the call.
std::unique_ptr<DeviceBatch> begin_batch(const Accelerator& accelerator, DeviceStream stream,
                                         const CallContext& context);

std::vector<DeviceGroups> group_by_stream(const GroupedFeatures& grouped, const Session& session,
                                          const CallContext& context);

// Whether the table's shards can take arrays that lie on a GPU. If not, the host passes them on.
bool takes_device_arrays(const FeatureGroup& group);

// The group's features, without gradients or results.
DeviceTable device_table(const FeatureGroup& group);

// A feature, copied to the host.
struct HostFeature {
  HostFeature(const Feature& on_device, DeviceBatch& batch);

  Array<const Id> ids;
  Array<const std::int64_t> offsets;
  Array<const float> weights;
  Feature feature;
};

// A GPU only says that something is wrong. These repeat the checks on the host, to throw the error
// that names the cause.
void check_on_host(const DeviceGroups& stream);
[[noreturn]] void throw_unexplained();

}  // namespace embank
