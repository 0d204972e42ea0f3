#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/cluster/cluster_map.h"
#include "embank/jobs.h"
#include "embank/spec.h"

namespace embank {

// Which pushes wait for a round: none, all, or, where no file states a mode, those that name one.
enum class TrainingMode : std::uint8_t { async, sync, unstated };

inline constexpr std::uint32_t kMostRanks = 1 << 20;

// The [training] section of the configuration.
struct TrainingSettings {
  TrainingMode mode = TrainingMode::unstated;
  std::uint32_t grads_to_wait = 1;
  std::optional<std::uint64_t> max_staleness;  // No limit if absent.
  bool staleness_modulation = false;

  // The round that a push waits for, if any, given the one that it names and its client's rank. In
  // sync mode, those that name none count as job 0, and a missing rank comes out as too high.
  std::optional<Round> round_for(const std::optional<Round>& named,
                                 std::optional<std::uint32_t> rank) const {
    if (mode == TrainingMode::async) return std::nullopt;
    const Round round = named.value_or(Round{0, rank.value_or(grads_to_wait), grads_to_wait});
    return round.size > 1 ? std::optional(round) : std::nullopt;
  }
};

// What an acknowledged change survives: nothing past the last checkpoint, a crash of the process,
// or a loss of power.
enum class Durability : std::uint8_t { checkpoint, log, fsync };

inline const char* durability_name(Durability durability) {
  return std::array{"checkpoint", "log", "fsync"}.at(static_cast<std::size_t>(durability));
}

// Paths are absolute, or empty for none. With a data_dir there is always a checkpoint_dir.
struct StorageSettings {
  std::string data_dir;
  std::string checkpoint_dir;
  std::string restore;  // A checkpoint for an empty store to start from.
  // Consent for this start to go back to the newest state that can be reached.
  bool accept_loss = false;
  Durability durability = Durability::log;
  std::optional<std::uint64_t> max_log_bytes;  // Without it, the log may grow with the store.
  std::optional<std::chrono::milliseconds> every = std::chrono::minutes(10);
  std::optional<std::uint64_t> every_versions;
  std::uint64_t keep = 3;

  // The least size of the log that starts a checkpoint.
  std::uint64_t least_log_limit() const { return max_log_bytes.value_or(std::uint64_t{4} << 30); }
  bool has_checkpoints() const { return !checkpoint_dir.empty(); }
  bool logs_changes() const { return !data_dir.empty() && durability != Durability::checkpoint; }
};

// What a store needs to know of its configuration.
struct StoreSettings {
  std::string node_name = "embank";
  std::uint32_t shards = 1;          // For a table that does not say.
  bool shards_given = false;         // If not, a table on GPUs gets one shard on each.
  std::vector<std::string> devices;  // See NodeDevices.
  TrainingSettings training;
  std::uint64_t max_push_bytes = std::uint64_t{2} << 30;
  std::uint64_t max_tables = 16384;
  // For the parts that wait for a commit on a node of a cluster. It is max_bytes_in_flight.
  std::uint64_t max_prepared_bytes = std::uint64_t{1} << 30;
  std::uint64_t memory = ~std::uint64_t{0};  // For the tables of this node, in bytes.
  StorageSettings storage;
  std::vector<TableSpec> tables;  // To create at start.
  // By name, the JSON of the options that the configuration gives for those tables.
  std::map<std::string, std::string> stated_options;
  ClusterMap cluster;
  NodeNumber node = 0;  // This one.

  void forget_tables() {
    tables = {};
    stated_options = {};
  }

  bool leads() const { return node == cluster.lead(); }
  NodeRank node_rank() const { return cluster.rank_of(node); }
};

}  // namespace embank
