// The hashes here are part of the format: they decide where a row lives and what it starts as.
#pragma once

#include <cstdint>

#include "base/host_device.h"

namespace embank {

inline constexpr std::uint32_t kPartitionBits = 12;
inline constexpr std::uint32_t kPartitions = 1U << kPartitionBits;

// SplitMix64's output function: a bijection in which every bit affects every other.
EMBANK_HOST_DEVICE std::uint64_t mix64(std::uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// An independent stream of random bits for each `index` under one `key`.
EMBANK_HOST_DEVICE std::uint64_t derive_key(std::uint64_t key, std::uint64_t index) {
  return mix64(key + mix64(index));
}

EMBANK_HOST_DEVICE std::uint32_t partition_of(std::int64_t id) {
  return static_cast<std::uint32_t>(mix64(static_cast<std::uint64_t>(id)) >> (64 - kPartitionBits));
}

// Each shard owns a contiguous range of partitions. In a table with fewer partition bits, the
// partitions that share those top bits count as one, and all go to the shard of the first.
EMBANK_HOST_DEVICE std::uint32_t shard_of(std::int64_t id, std::uint32_t shards,
                                          std::uint32_t partition_bits = kPartitionBits) {
  const std::uint32_t unused = kPartitionBits - partition_bits;
  return (partition_of(id) >> unused << unused) * shards / kPartitions;
}

// Drawn once per process. It salts the tables in memory, so that no set of ids is slow everywhere.
// No result depends on it.
std::uint64_t process_salt();

// The hash of in-memory hash tables. It is cheaper than mix64, and only its top 32 bits are good.
inline std::uint64_t salted_hash(std::int64_t id, std::uint64_t salt) {
  const std::uint64_t bits = (static_cast<std::uint64_t>(id) ^ salt) * 0x9e3779b97f4a7c15;
  return (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93;
}

std::uint64_t random_bits();

}  // namespace embank
