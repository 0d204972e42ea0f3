// What flows between the shards and the checkpointer while one checkpoint is written.
#pragma once

#include "storage/checkpoint/checkpoint_chain.h"

namespace embank {

struct SnapshotPiece;

struct Snapshot {
  bool full = false;
  std::function<void(SnapshotPiece)> send;  // From any thread.
};

// A piece of a checkpoint, from one source: a shard, the dense parameters or the log.
struct SnapshotPiece {
  enum class Kind : std::uint8_t {
    saved,    // Rows that were about to change.
    drained,  // The answer to a DrainTask.
    last,     // The answer to a DrainTask, after which the source has no more.
  };

  std::shared_ptr<Snapshot> snapshot;
  std::size_t source = 0;
  Kind kind = Kind::saved;
  std::optional<Error> failure;
  Rows rows;
  std::shared_ptr<Ages> ages;  // Of a table with retention.
  std::size_t bytes = 0;       // Of the rows and their ages.
  std::vector<Array<const Id>> removed;
  std::vector<DenseValues> dense;
  std::uint64_t log_segment = 0;
  std::size_t row_index_end = 0;
  Version applied = 0;  // The last change that the source had applied at the marker.
};

// A checkpoint's marker: the source's state at this task is what the checkpoint will hold.
struct MarkTask {
  std::shared_ptr<Snapshot> snapshot;
  std::size_t source = 0;
};

// Asks for the source's next piece of the checkpoint.
struct DrainTask {
  std::shared_ptr<Snapshot> snapshot;
};

// The checkpoint is over. If it was not published, what it held goes into the next.
struct SettleTask {
  bool published = false;
};

}  // namespace embank
