#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace embank {

enum class TrainingMode : std::uint8_t { async, sync };

// The [training] section of the configuration.
struct TrainingSettings {
  TrainingMode mode = TrainingMode::async;
  std::uint32_t grads_to_wait = 1;
  std::optional<std::uint64_t> max_staleness;  // No limit if absent.
  bool staleness_modulation = false;
};

// What a store needs to know of its configuration.
struct StoreSettings {
  std::string node_name = "embank";
  std::uint32_t shards = 1;          // For a table that does not say.
  bool shards_given = false;         // If not, a table on GPUs gets one shard on each.
  std::vector<std::string> devices;  // See NodeDevices.
  TrainingSettings training;
  std::uint64_t max_push_bytes = std::uint64_t{2} << 30;
};

}  // namespace embank
