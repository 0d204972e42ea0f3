// Copies one checkpoint's directory from any files to any other.
#pragma once

#include "storage/checkpoint/checkpoint_chain.h"

namespace embank {

struct CopyTuning {
  std::size_t threads = 1;  // Each copies one file at a time, and holds one piece.
  std::size_t piece_bytes = std::size_t{1} << 20;
  // In an object store a file exists only once it is synced. Elsewhere it is read back first, while
  // the disk is still writing it.
  bool syncs_before_reading = false;
};

struct CopiedCheckpoint {
  std::uint64_t written_bytes = 0;  // 0 if a whole copy was there.
  bool was_there = false;           // Whether the directory was, whole or not.
};

// Makes the directory `to` a whole and durable copy of `from`, without its ancestors. The caller
// must have the folder of `to` to itself, and must know that `to` is no other checkpoint.
//
// A file that is already there stays if it matches its checksums. Every other is written under a
// name that ends in kPartial, and read back. A new directory gets its name after its manifest, so a
// failure or a kill publishes nothing, and the next call goes on from the files that are whole.
//
// `progress` advances by from.info().bytes. Damage in the source is thrown as corrupt_checkpoint.
CopiedCheckpoint copy_checkpoint(ReadableFiles& source, const StoredCheckpoint& from,
                                 FileSystem& files, const Path& to, Progress& progress,
                                 const CopyTuning& tuning = {});

}  // namespace embank
