#pragma once

#include <memory>
#include <string>
#include <vector>

#include "embank/data.h"

namespace embank {

// A GPU's number, or kCpu.
using Device = int;
inline constexpr Device kCpu = -1;

inline std::string device_name(Device device) {
  return device == kCpu ? "cpu" : "cuda:" + std::to_string(device);
}

// Says that some arrays lie in a GPU's memory, where the host cannot read them.
struct OnDevice {
  DeviceStream stream;
  // A CUDA event that marks when the arrays may be used. Null if they are complete.
  std::shared_ptr<void> ready;
};

// Where the shards of a new table may go.
struct Placement {
  std::vector<Device> devices;
  std::string why_none;
  std::uint32_t shards = 1;  // For a table that does not say. It is set when the change is planned.
};

}  // namespace embank
