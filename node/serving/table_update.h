#pragma once

#include "base/assert.h"
#include "core/model/errors.h"
#include "node/serving/served_version.h"
#include "storage/checkpoint/checkpoint_chain.h"

namespace embank {

// The host memory that a follower holds while it loads a checkpoint beside what it serves.
class MemoryTally {
 public:
  MemoryTally(std::uint64_t limit, std::uint64_t served) : limit_(limit), served_(served) {}

  std::uint64_t total() const { return served_ + taken_; }

  // Throws out_of_capacity.
  void check(std::uint64_t bytes) const {
    if (total() + bytes <= limit_) return;
    throw Error(
        ErrorKind::out_of_capacity,
        concat("it does not fit into the node's memory limit of ", format_bytes(limit_),
               served_ > 0 ? concat(" beside the ", format_bytes(served_), " that are served") : "",
               ". Raise memory under [[node]]",
               served_ > 0 ? ", or restart the follower, which then loads it alone" : ""));
  }
  void take(std::uint64_t bytes) {
    check(bytes);
    taken_ += bytes;
  }
  void give_back(std::uint64_t bytes) {
    EMBANK_ASSERT(bytes <= taken_);
    taken_ -= bytes;
  }

 private:
  std::uint64_t limit_;
  std::uint64_t served_;
  std::uint64_t taken_ = 0;
};

// What the tables of a version share while they are loaded.
struct Loading {
  ChainReader& reader;
  FairMutex& reads;
  Progress& progress;
  MemoryTally memory;
};

enum class UpdateKind : std::uint8_t {
  fill,     // The table's stores are new, and take the rows themselves.
  change,   // Its stores are served, and the files say what has changed.
  compare,  // Its stores are served, and the files say all that there is.
};

// Brings a table of the next version to what the reader's checkpoints hold, and changes nothing
// that is served. Afterwards its stores have room for its overlays. Throws Error.
void update_table(ServedTable& table, const StoredTable& stored, UpdateKind kind, Loading& loading);

}  // namespace embank
