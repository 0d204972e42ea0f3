#pragma once

#include <mutex>

#include "storage/checkpoint/checkpoint_chain.h"
#include "storage/rows/id_index.h"

namespace embank {

// A table of a checkpoint, read from its files a chunk at a time. The ids in the increments are
// indexed at the first call, and those in the full checkpoint only at the first lookup, so a scan
// takes little memory. Safe for many threads.
class CheckpointTable {
 public:
  // The chain must outlive it.
  CheckpointTable(const CheckpointChain& chain, const StoredTable& table)
      : chain_(chain), table_(table) {}

  const StoredTable& stored() const { return table_; }
  std::uint64_t size();

  // `out` has room for the rows, and for all slots or none. An absent id reads as initial values.
  void read(std::span<const Id> ids, const Rows& out);
  void contains(std::span<const Id> ids, std::uint8_t* out);

  // The rows of the next chunk that may have some of this shard. Start with cursor 0, and go on
  // until it is 0 again.
  Rows scan(std::uint32_t shard, std::uint64_t& cursor);

  // For a reader of the whole table: each row is in one of the chunks, and a chunk may be empty.
  // With Parts::ids, the result's dim is 0.
  enum class Parts : std::uint8_t { ids, rows, rows_and_slots };
  std::size_t chunk_count();
  Rows read_chunk(std::size_t number, Parts parts);

 private:
  // Rows are numbered consecutively across all chunks of the chain.
  struct Chunk {
    std::shared_ptr<const RowFile> file;
    const RowFile::Chunk* own = nullptr;
    const StoredShard* shard = nullptr;
    RowIndex first_row = 0;
  };

  void open();
  void index_first_link();
  std::vector<RowIndex> find(std::span<const Id> ids) const;
  // The chunk's rows that no later checkpoint changed or removed, and that `keeps` by their ids.
  template <class Keeps>
  Rows current_rows(const Chunk& chunk, Parts parts, Keeps keeps) const;

  const CheckpointChain& chain_;
  const StoredTable& table_;
  std::mutex mutex_;
  std::vector<Chunk> chunks_;
  std::size_t first_link_chunks_ = 0;  // Of the oldest checkpoint that has rows.
  std::optional<IdIndex> first_link_;
  // The increments' ids, with the removed ones. It overrides `first_link_`.
  std::optional<IdIndex> later_;
  std::optional<std::uint64_t> size_;
};

}  // namespace embank
