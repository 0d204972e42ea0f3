#pragma once

#include <atomic>

#include "core/requests/requests.h"

namespace embank {

// The devices of a node, from its `devices` setting. Safe to use from many threads.
class NodeDevices {
 public:
  // Starts and checks the GPUs that are named. Throws if one that is named explicitly cannot be
  // used. With no names, "auto" means the CPU, and a table may ask for any GPU.
  explicit NodeDevices(const std::vector<std::string>& names);

  // Where a table with `device = "auto"` goes.
  const std::vector<Device>& defaults() const { return defaults_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  // This may start a GPU, which takes a moment.
  Placement placement(const std::string& device) const;

  bool used_gpus() const { return used_gpus_; }

 private:
  Placement find_placement(const std::string& device) const;

  mutable std::atomic<bool> used_gpus_ = false;
  bool restricted_;
  std::vector<Device> defaults_;
  std::string why_no_gpu_;
  std::vector<std::string> warnings_;
};

}  // namespace embank
