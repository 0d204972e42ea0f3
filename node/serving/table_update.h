#pragma once

#include "node/serving/memory_tally.h"
#include "node/serving/served_version.h"
#include "storage/checkpoint/checkpoint_chain.h"

namespace embank {

// Brings a table of the next version to what some checkpoints hold, and changes nothing that is
// served. They are read newest first, so the first that names an id decides it. Throws Error.
class TableUpdate {
 public:
  enum class Kind : std::uint8_t {
    fill,     // Its stores are new, and take the rows themselves.
    change,   // Its stores are served, and the files say what has changed.
    compare,  // Its stores are served, and the files say all that there is.
  };

  TableUpdate(ServedTable& table, Kind kind, FairMutex& reads, MemoryTally& memory,
              Progress& progress);

  // For `fill`: the table will have at least that many rows.
  void expect(std::uint64_t rows);

  void read(ChainReader& reader, const StoredTable& stored);

  // Afterwards the stores have room for the overlays.
  void finish();

 private:
  using Presence = std::array<std::uint8_t, IdIndex::kMaxBatch>;

  struct Counts {
    std::size_t kept = 0;  // Ids that are served and stay.
    std::size_t added = 0;
    std::size_t removed = 0;
  };

  void read_rows(const RowFile& file, bool is_oldest);
  template <class Take>
  void for_each_shard(const Array<const Id>& ids, std::optional<RowIndex> fate, Take take);
  Picks undecided(Selection batch, std::optional<RowIndex> fate);
  void fill(std::size_t shard, Selection batch, const float* rows);
  void set(std::size_t shard, Selection batch, const float* rows);
  void remove_if_stored(std::size_t shard, Selection batch);
  Presence look_up(std::size_t shard, Selection slice, float* rows = nullptr);
  void remove_unmentioned(std::size_t shard);
  void remove_stored(std::size_t shard, std::span<const Id> ids);
  Overlay& overlay(std::size_t shard);

  ServedTable& table_;
  Kind kind_;
  FairMutex& reads_;
  MemoryTally& memory_;
  Progress& progress_;
  IdIndex decided_;  // Maps each id that has been decided to kStays or kGoes.
  std::vector<Counts> counts_;
};

}  // namespace embank
