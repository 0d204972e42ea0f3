#pragma once

#include "node/serving/overlay.h"
#include "storage/checkpoint/manifest.h"

namespace embank {

struct ServedShard {
  std::shared_ptr<RowStore> rows;    // Shared with the versions before and after.
  std::shared_ptr<Overlay> overlay;  // Null if `rows` are of this version.
  ShardUsage usage;
};

struct ServedTable {
  TableInfo info;              // With the trainer's spec, but this node's shards and device.
  TableSpec row_spec;          // The spec of its row stores: no slots, and no retention.
  std::uint32_t scan_tag = 0;  // Changes whenever its rows get new indices.
  std::vector<ServedShard> shards;
};

// A version of a store, and the history that leads to it.
struct Lineage {
  History history;
  Version version = 0;

  Stamp stamp() const { return {history.current(), version}; }
  bool includes(Stamp other) const { return other.version <= version && history.contains(other); }
};

// What a follower serves of one checkpoint. It does not change once it is served, but its row
// stores do, and are used only under the lock that reads take.
struct ServedVersion {
  std::string name;  // The name of the checkpoint's directory.
  Path directory;
  std::uint64_t id = 0;
  std::uint64_t serial = 0;
  std::uint64_t store = 0;
  std::string created;
  Lineage lineage;
  std::vector<ServedTable> tables;
  std::map<std::string, std::size_t> table_numbers;
  Contents contents;
  std::optional<Version> dense_changed_at;  // Set if there are dense parameters.
  std::vector<Tensor> dense_values;
  std::uint64_t memory = 0;  // The host memory that it takes, in bytes.

  const ServedTable* find(const std::string& table) const;
  // Throws not_found. `id` is 0, or the one that the client expects.
  const ServedTable& table(const std::string& table, TableId id = 0) const;
  std::vector<std::shared_ptr<Overlay>> overlays() const;
  bool has_overlays() const { return !overlays().empty(); }

  // This version with its overlays written into the stores. No earlier version may be read after.
  std::shared_ptr<ServedVersion> folded(FairMutex& reads, Progress& progress) const;
};

// A follower's replies from one version, without their stamps. They throw Error, and need the lock
// that reads take.
void answer(const ServedVersion& served, const Describe& request, Description& reply);
void answer(const ServedVersion& served, const Read& request, ReadReply& reply);
void answer(const ServedVersion& served, const ReadDense& request, DenseReply& reply);

// The version must have no overlays.
void answer(const ServedVersion& served, const Scan& request, ScanReply& reply);

// Only a create_table that changes nothing succeeds.
void answer(const ServedVersion& served, const Change& request, ChangeReply& reply);

}  // namespace embank
