#pragma once

#include "client/device/device_groups.h"

namespace embank {

// The lookups of a pull that lie on one stream of a GPU.
//
// A table with one shard on that GPU writes straight into the results. For any other, each distinct
// row is fetched once, from a GPU or through the host, and then repeated or pooled here.
class DevicePull {
 public:
  // Checks the lookups, and adds their parts to `read`. It must outlive the read.
  DevicePull(DeviceGroups stream, const std::vector<Lookup>& lookups, Read& read);

  void finish(const ReadReply& reply);

 private:
  struct Fetch {
    const FeatureGroup* group = nullptr;
    std::span<float> rows;
    std::optional<std::size_t> host_part;
  };

  void fetch_distinct(const std::vector<DeviceTable>& tables, Read& read);

  DeviceGroups stream_;
  std::vector<Fetch> fetches_;
};

}  // namespace embank
