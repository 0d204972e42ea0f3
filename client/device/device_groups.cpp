#include "client/device/device_groups.h"

namespace embank {

std::unique_ptr<DeviceBatch> begin_batch(const Accelerator& accelerator, DeviceStream stream,
                                         const CallContext& context) {
  return accelerator.begin(stream, [deadline = context.deadline, stream] {
    deadline.check_interrupt();
    if (!deadline.passed()) return;
    throw Error(ErrorKind::timeout,
                concat("the caller's stream on ", device_name(stream.device), " was still busy ",
                       "after ", deadline.timeout_seconds(), " s, so nothing was changed"));
  });
}

std::vector<DeviceGroups> group_by_stream(const GroupedFeatures& grouped, const Session& session,
                                          const CallContext& context) {
  std::vector<DeviceGroups> streams;
  for (const FeatureGroup& group : grouped.on_devices) {
    const DeviceStream stream = group.features.front()->stream.value();
    auto own = std::find_if(streams.begin(), streams.end(),
                            [&](const DeviceGroups& other) { return other.stream == stream; });
    if (own == streams.end()) {
      const Accelerator* const accelerator = session.options().accelerator;
      if (accelerator == nullptr) {
        throw table_error(group.spec().name, "this client cannot use arrays on a GPU");
      }
      own = streams.insert(own, {stream, begin_batch(*accelerator, stream, context)});
    }
    own->groups.push_back(&group);
  }
  // Adjacent tables of the same kind and dim share their kernel launches and copies.
  const auto key = [](const FeatureGroup* group) {
    return std::pair(takes_device_arrays(*group), group->spec().dim);
  };
  for (DeviceGroups& stream : streams) std::ranges::stable_sort(stream.groups, {}, key);
  return streams;
}

bool takes_device_arrays(const FeatureGroup& group) {
  const std::vector<Device>& devices = group.table.info->devices;
  // Retention is decided on the host, which needs the ids.
  return !group.spec().has_retention() && !devices.empty() &&
         std::count(devices.begin(), devices.end(), kCpu) == 0;
}

DeviceTable device_table(const FeatureGroup& group) {
  const TableSpec& spec = group.spec();
  DeviceTable table{spec.dim, spec.vocabulary_size,
                    takes_device_arrays(group) ? spec.shards.value() : 1};
  for (const Feature* feature : group.features) {
    table.features.push_back({feature->ids});
    if (feature->offsets) table.features.back().bags = bag_layout(*feature, spec.combiner);
  }
  return table;
}

HostFeature::HostFeature(const Feature& on_device, DeviceBatch& batch)
    : ids(batch.on_host(on_device.ids)), feature(on_device) {
  feature.stream.reset();
  feature.ids = ids;
  if (feature.offsets) feature.offsets = offsets = batch.on_host(*feature.offsets);
  if (feature.weights) feature.weights = weights = batch.on_host(*feature.weights);
}

void check_on_host(const DeviceGroups& stream) {
  for (const FeatureGroup* group : stream.groups) {
    for (const Feature* feature : group->features) {
      check_feature(HostFeature(*feature, *stream.batch).feature, group->spec());
    }
  }
}

void throw_unexplained() {
  throw invalid_argument(
      "the GPU found a fault in this call's arrays that is no longer there: did another stream "
      "change them during the call?");
}

}  // namespace embank
