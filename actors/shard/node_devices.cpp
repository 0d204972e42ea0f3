#include "actors/shard/node_devices.h"

#include "core/model/errors.h"
#include "core/specs/spec_rules.h"
#include "gpu/gpus.h"

namespace embank {
namespace {

struct Found {
  std::vector<Device> gpus;
  std::vector<std::string> problems;
};

// The GPUs that pass their self-check: just the one for "cuda:N", and otherwise all.
Found find_gpus(const std::string& name) {
  Found found;
  const auto succeeds = [&](auto step) {
    const std::optional<Error> failure = failure_of(step);
    if (failure) found.problems.emplace_back(failure->what());
    return !failure;
  };
  const std::optional<Device> only = gpu_number(name);
  int end = only.value_or(-1) + 1;
  if (!only) succeeds([&] { end = gpu::count(); });
  for (Device device = only.value_or(0); device < end; ++device) {
    if (succeeds([&] { gpu::start(device); })) found.gpus.push_back(device);
  }
  return found;
}

std::string refusal(const std::string& device, const std::string& why) {
  return concat("device ", quote(device), " is not available: ", why);
}

}  // namespace

NodeDevices::NodeDevices(const std::vector<std::string>& names) : restricted_(!names.empty()) {
  for (const std::string& name : names) {
    Found found = name == "cpu" ? Found{{kCpu}} : find_gpus(name);
    if (found.gpus.empty()) {
      why_no_gpu_ = join(found.problems, "; ");
      if (name != "auto") throw invalid_argument(refusal(name, why_no_gpu_));
      found = {{kCpu},
               {concat("tables live on the CPU, as there is no usable GPU: ", why_no_gpu_)}};
    }
    for (const Device device : found.gpus) {
      if (std::count(defaults_.begin(), defaults_.end(), device) == 0) defaults_.push_back(device);
    }
    warnings_.insert(warnings_.end(), found.problems.begin(), found.problems.end());
  }
  if (defaults_.empty()) defaults_ = {kCpu};
}

Placement NodeDevices::placement(const std::string& device) const {
  Placement found = find_placement(device);
  if (std::ranges::any_of(found.devices, [](Device each) { return each != kCpu; }))
    used_gpus_ = true;
  return found;
}

Placement NodeDevices::find_placement(const std::string& device) const {
  if (device == "auto") return {defaults_};
  if (device == "cpu") return {{kCpu}};
  if (!restricted_) {
    const Found found = find_gpus(device);
    return {found.gpus, refusal(device, join(found.problems, "; "))};
  }
  std::vector<Device> gpus;
  std::vector<std::string> names;
  for (const Device own : defaults_) {
    if (own != kCpu && gpu_number(device).value_or(own) == own) gpus.push_back(own);
    names.push_back(device_name(own));
  }
  return {gpus,
          refusal(device, !why_no_gpu_.empty() ? why_no_gpu_
                                               : concat("this node's devices are ", join(names)))};
}

}  // namespace embank
