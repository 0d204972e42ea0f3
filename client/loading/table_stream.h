#pragma once

#include "core/requests/change.h"
#include "storage/checkpoint/checkpoint_chain.h"
#include "storage/rows/id_index.h"

namespace embank {

// Reads a table of a checkpoint once, as the parts of the assigns that would build it again. Each
// id comes once, as the newest checkpoint of the chain has it. Only the ids of the increments are
// kept in memory. Damage is thrown as corrupt_checkpoint. For one thread at a time.
class TableStream {
 public:
  struct Wanted {
    bool slots = false;
    bool ages = false;  // The rows' last steps, and the pending ids.
  };

  // The chain must outlive it. The parts name the table `target`.
  TableStream(const CheckpointChain& chain, const StoredTable& table, Wanted wanted,
              TableRef target);

  // The parts of one assign of at most that many bytes. None at the end.
  std::vector<TablePart> next(std::size_t most_bytes);

 private:
  // Rows or pending ids in a file. Or, with no file, ids that a checkpoint removed.
  struct Chunk {
    std::shared_ptr<const RowFile> file;
    const RowFile::Chunk* own = nullptr;
    bool is_pending = false;
    bool is_oldest = false;  // Whether it is of the first checkpoint that has the table.
    Array<const Id> removed;
  };

  void list_chunks(const std::vector<ChainReader::ShardFile>& files, bool is_oldest);
  Array<const std::uint64_t> shifted(std::span<const std::uint64_t> steps) const;
  TablePart read(const Chunk& chunk) const;
  // Leaves out the ids that a newer checkpoint changed or removed.
  TablePart read_current(const Chunk& chunk);
  RoutedIds take_unseen(std::span<const Id> ids, bool remember);

  Wanted wanted_;
  TableRef target_;
  // A draft's clock cannot be behind its steps, as that of a table can after a merge. The last
  // steps are moved on by as much, so that the rows keep their ages.
  std::uint64_t clock_shift_;
  std::vector<Chunk> chunks_;  // Each overrides those after it.
  std::size_t next_chunk_ = 0;
  IdIndex seen_;                  // The ids that the increments read so far have, or removed.
  std::vector<TablePart> ahead_;  // Read, and not yet given out.
};

}  // namespace embank
