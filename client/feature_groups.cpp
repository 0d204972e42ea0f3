#include "client/feature_groups.h"

#include "core/cluster/routing.h"
#include "core/kernels/row_format.h"

namespace embank {
namespace {

void check_offsets(const Feature& feature, std::span<const std::int64_t> offsets) {
  const auto refuse = [&](const auto&... why) {
    return table_error(feature.table, "bad offsets: ", why...);
  };
  if (offsets.empty()) throw refuse("there must be one more than there are bags, so at least one");
  if (feature.stream) return;
  if (offsets.front() != 0) throw refuse("the first must be 0, not ", offsets.front());
  const auto drop = std::is_sorted_until(offsets.begin(), offsets.end());
  if (drop != offsets.end()) {
    throw refuse("they must not decrease, but ", *(drop - 1), " is followed by ", *drop);
  }
  if (static_cast<std::size_t>(offsets.back()) != feature.ids.size()) {
    throw refuse("the last must be the number of ids, ", feature.ids.size(), ", not ",
                 offsets.back());
  }
}

void check_bags(const Feature& feature) {
  if (!feature.offsets) {
    if (feature.weights) throw table_error(feature.table, "weights need offsets");
    return;
  }
  check_offsets(feature, *feature.offsets);
  if (!feature.weights) return;
  if (feature.weights->size() != feature.ids.size()) {
    throw table_error(feature.table, "there are ", feature.weights->size(), " weights for ",
                      feature.ids.size(), " ids");
  }
  if (feature.stream) return;
  if (const auto bad = find_overflow(*feature.weights, overflow_threshold(DType::float32))) {
    throw table_error(feature.table, "weights must be finite, but weight ", *bad,
                      " is NaN or infinity");
  }
}

}  // namespace

Distinct FeatureGroup::by_shard(Distinct distinct, NodeNumber nodes) const {
  return order_by_shard(std::move(distinct), shards(nodes), partition_bits(spec()));
}

void check_feature(const Feature& feature, const TableSpec& spec) {
  check_bags(feature);
  if (!feature.stream) check_vocabulary(spec, feature.ids);
}

GroupedFeatures group_by_table(const std::vector<const Feature*>& features, KnownTables& tables,
                               const CallContext& context) {
  GroupedFeatures result;
  struct Seen {
    std::size_t group = 0;
    std::optional<DeviceStream> stream;
  };
  std::map<std::string_view, Seen> seen;
  for (std::size_t i = 0; i < features.size(); ++i) {
    const Feature& feature = *features[i];
    std::vector<FeatureGroup>& groups = feature.stream ? result.on_devices : result.groups;
    const auto [entry, first] =
        seen.try_emplace(feature.table, Seen{groups.size(), feature.stream});
    if (first) groups.push_back({tables.get(feature.table, context)});
    if (entry->second.stream != feature.stream) {
      throw table_error(feature.table,
                        "its features in one call must lie on one device and stream");
    }
    FeatureGroup& group = groups[entry->second.group];
    check_feature(feature, group.spec());
    group.members.push_back(i);
    group.features.push_back(&feature);
    group.ids.push_back(feature.ids);
    if (!feature.stream) result.row_bytes += feature.ids.size() * group.spec().dim * sizeof(float);
  }
  return result;
}

BagLayout bag_layout(const Feature& feature, Combiner by_default) {
  return {feature.offsets.value(), feature.weights ? feature.weights->data() : nullptr,
          feature.combiner.value_or(by_default)};
}

}  // namespace embank
