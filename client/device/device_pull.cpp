#include "client/device/device_pull.h"

namespace embank {
namespace {

DeviceTable table_with_results(const FeatureGroup& group, const std::vector<Lookup>& lookups) {
  DeviceTable table = device_table(group);
  for (std::size_t i = 0; i < group.members.size(); ++i) {
    const auto& [feature, out, numbering] = lookups[group.members[i]];
    if (!out) throw table_error(feature.table, "ids on a GPU need an `out` there");
    check_matrix(group.spec(), "out", out->size(), feature.rows(), table.dim);
    table.features[i].out = out->data();
  }
  return table;
}

ReadPart part_on_device(const FeatureGroup& group, std::span<const Id> ids, std::span<float> out,
                        DevicePart device) {
  return {.table = group.table.info->ref(),
          .ids = Array<const Id>::borrow(ids),
          .out = Array<float>::borrow(out),
          .device = std::move(device)};
}

}  // namespace

DevicePull::DevicePull(DeviceGroups stream, const std::vector<Lookup>& lookups, Read& read)
    : stream_(std::move(stream)) {
  std::vector<const FeatureGroup*> direct_groups;
  std::vector<DeviceTable> direct;
  std::vector<DeviceTable> others;
  for (const FeatureGroup* group : stream_.groups) {
    // Only the host knows which rows have expired.
    const bool beside = group->table.info->devices == std::vector{stream_.stream.device} &&
                        !group->spec().ttl_steps;
    (beside ? direct : others).push_back(table_with_results(*group, lookups));
    beside ? direct_groups.push_back(group) : fetches_.push_back({group});
  }
  if (!stream_.batch->is_valid(direct)) {
    check_on_host(stream_);
    throw_unexplained();
  }
  if (!others.empty()) fetch_distinct(others, read);
  if (direct.empty()) return;

  const OnDevice ready = stream_.batch->mark();
  for (std::size_t t = 0; t < direct.size(); ++t) {
    const FeatureGroup& group = *direct_groups[t];
    for (std::size_t i = 0; i < group.members.size(); ++i) {
      const DeviceFeature& feature = direct[t].features[i];
      read.parts.push_back(part_on_device(group, feature.ids, *lookups[group.members[i]].out,
                                          {ready, 0, feature.bags}));
    }
  }
}

void DevicePull::fetch_distinct(const std::vector<DeviceTable>& tables, Read& read) {
  DeviceBatch& batch = *stream_.batch;
  const auto distinct = batch.find_distinct(tables);
  if (!distinct) {
    check_on_host(stream_);
    throw_unexplained();
  }
  for (std::size_t t = 0; t < tables.size(); ++t) {
    fetches_[t].rows = batch.allocate((*distinct)[t].ids.size() * tables[t].dim);
  }
  std::vector<Array<const Id>> for_host;
  for (std::size_t t = 0; t < tables.size(); ++t) {
    if (!takes_device_arrays(*fetches_[t].group)) for_host.push_back((*distinct)[t].ids);
  }
  for_host = batch.all_on_host(for_host);
  auto next_on_host = for_host.begin();
  const OnDevice ready = batch.mark();
  for (std::size_t t = 0; t < tables.size(); ++t) {
    const FeatureGroup& group = *fetches_[t].group;
    const std::span<const Id> ids = (*distinct)[t].ids;
    const std::size_t dim = tables[t].dim;
    if (!takes_device_arrays(group)) {
      fetches_[t].host_part = read.parts.size();
      read.parts.push_back(
          {group.table.info->ref(), *next_on_host++, {}, dim * sizeof(float), true});
      continue;
    }
    std::size_t first = 0;
    for (std::uint32_t shard = 0; shard < tables[t].shards; ++shard) {
      const std::size_t count = (*distinct)[t].shard_sizes[shard];
      read.parts.push_back(part_on_device(group, ids.subspan(first, count),
                                          fetches_[t].rows.subspan(first * dim, count * dim),
                                          {ready, shard}));
      first += count;
    }
  }
}

void DevicePull::finish(const ReadReply& reply) {
  for (std::size_t t = 0; t < fetches_.size(); ++t) {
    const Fetch& fetch = fetches_[t];
    if (fetch.host_part) {
      const Array<float>& rows = reply.parts[*fetch.host_part].rows.rows;
      stream_.batch->upload(fetch.rows.data(), rows.data(), fetch.rows.size_bytes());
    }
    stream_.batch->spread_rows(t, fetch.rows.data());
  }
}

}  // namespace embank
