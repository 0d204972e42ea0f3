#pragma once

#include "storage/rows/row_store.h"

namespace embank {

// The ids that a shard's next incremental checkpoint must list as removed.
//
// A shard cannot tell whether a removed row is in an earlier checkpoint, so it notes them all, and
// ids that come and go would make the list grow without end. Once the list is longer than the
// shard, it therefore takes in every id that is still stored. It then covers all that an earlier
// checkpoint can hold, and needs no more entries. The next increment must then have every row.
class RemovedIds {
 public:
  // What a checkpoint has to write.
  struct List {
    std::vector<Array<const Id>> chunks;
    std::size_t size = 0;
    bool covers_all = false;
  };

  void add(std::span<const Id> ids);

  // Call it before each change, with the number of ids that the change removes by name. If the list
  // is too long, this reads all ids of `rows`, and waits for a GPU.
  void keep_bounded(RowStore& rows, std::size_t coming);

  // A checkpoint begins, and takes the ids so far.
  void mark();
  const List& marked() const { return marked_; }
  // That checkpoint is over. If it was not published, its ids go into the next.
  void settle(bool published);

 private:
  void close_chunk();

  List marked_;
  List recent_;
  std::vector<Id> open_chunk_;  // Counted in `recent_`.
};

}  // namespace embank
