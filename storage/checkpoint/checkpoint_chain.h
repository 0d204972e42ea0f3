#pragma once

#include "base/progress.h"
#include "storage/checkpoint/manifest_cache.h"
#include "storage/checkpoint/row_files.h"

namespace embank {

// A checkpoint's directory, with its manifest read.
struct StoredCheckpoint {
  // Throws corrupt_checkpoint. With a cache, the manifest is only its commit request.
  static StoredCheckpoint at(ReadableFiles& files, const Path& directory,
                             ManifestCache* cache = nullptr);

  CheckpointInfo info() const;

  Path directory;
  Manifest manifest;
  std::uint64_t manifest_bytes = 0;
};

// A dense parameter's numbers: its slots lie one after another.
struct DenseValues {
  std::string name;
  Shape shape;
  Array<const float> values;
  Array<const float> slots;
};

// A checkpoint with its ancestors, back to a full one. While it lives, none of them is pruned.
// Whatever is wrong is thrown as corrupt_checkpoint. Safe for many threads.
class CheckpointChain {
 public:
  // Checks the manifests, and that every file has its size. One that comes from a cache cannot be
  // loaded.
  CheckpointChain(std::shared_ptr<ReadableFiles> files, const Path& directory,
                  ManifestCache* cache = nullptr);

  // Oldest first.
  const std::vector<StoredCheckpoint>& links() const { return links_; }
  const StoredCheckpoint& newest() const { return links_.back(); }
  std::uint64_t bytes() const;

  struct Part {
    const StoredShard* shard = nullptr;
    const FileRecord* file = nullptr;
  };
  // Of a table of the newest. There are none in a link from before it was created.
  std::vector<Part> parts(const StoredCheckpoint& link, const StoredTable& table) const;
  RowFile open(const StoredCheckpoint& link, const StoredTable& table, const Part& part) const;

  // Those that live on that node.
  std::vector<DenseValues> dense(const ClusterMap& cluster = {}, NodeNumber node = 0) const;
  Extra extra() const;

  // Reads every byte.
  void verify(Progress& progress) const;
  // The same of the tables' files alone.
  void verify_rows(Progress& progress) const;

 private:
  using LinkFile = std::pair<const StoredCheckpoint*, FileRecord>;

  void verify(const std::vector<LinkFile>& all, Progress& progress) const;
  StoredCheckpoint parent_of(const StoredCheckpoint& child, ManifestCache* cache) const;

  std::shared_ptr<ReadableFiles> files_;
  std::vector<StoredCheckpoint> links_;
  std::vector<std::shared_ptr<void>> pins_;
};

FileRecord write_dense(FileSystem& files, const Path& directory, const Manifest& manifest,
                       const std::vector<DenseValues>& parameters, const ClusterMap& cluster,
                       NodeNumber node);

}  // namespace embank
