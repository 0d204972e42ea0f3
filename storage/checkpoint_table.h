#pragma once

#include <mutex>

#include "storage/checkpoint_chain.h"
#include "storage/id_index.h"

namespace embank {

// A table of a checkpoint, read where it lies. The first call reads and indexes the ids; rows are
// read a chunk at a time. Safe for many threads.
class CheckpointTable {
 public:
  // The chain must outlive it.
  CheckpointTable(const CheckpointChain& chain, const StoredTable& table)
      : chain_(chain), table_(table) {}

  const StoredTable& stored() const { return table_; }
  std::uint64_t size();

  // `out` has room for the rows, and for all slots or none. Other ids read as their initial values.
  void read(std::span<const Id> ids, const Rows& out);
  void contains(std::span<const Id> ids, std::uint8_t* out);

  // The rows of the next chunk that may have some of this shard. Start with cursor 0, and go on
  // until it is 0 again.
  Rows scan(std::uint32_t shard, std::uint64_t& cursor);

 private:
  // The rows of all chunks of the chain are numbered through.
  struct Chunk {
    std::shared_ptr<const RowFile> file;
    const RowFile::Chunk* own = nullptr;
    const StoredShard* shard = nullptr;
    Place first_row = 0;
  };

  void build_index();

  const CheckpointChain& chain_;
  const StoredTable& table_;
  std::mutex mutex_;
  std::optional<IdIndex> index_;
  std::vector<Chunk> chunks_;
};

}  // namespace embank
