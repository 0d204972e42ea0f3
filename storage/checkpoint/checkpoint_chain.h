#pragma once

#include "base/progress.h"
#include "storage/checkpoint/manifest_cache.h"
#include "storage/checkpoint/row_files.h"

namespace embank {

struct StoredCheckpoint {
  // Throws corrupt_checkpoint. With a cache, the manifest is only a summary: see ManifestCache.
  static StoredCheckpoint at(ReadableFiles& files, const Path& directory,
                             ManifestCache* cache = nullptr);

  CheckpointInfo info() const;

  // Keeps it from being pruned while the result lives, and checks that every file has its size.
  std::shared_ptr<void> pin(ReadableFiles& files) const;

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

// Merges consecutive checkpoints into the state of the newest. This is the one place that knows the
// rule: a checkpoint overrides its ancestors, and its rows override its own removals, because an id
// may have been removed and then added again. Damage is thrown as corrupt_checkpoint.
class ChainReader {
 public:
  struct ShardFile {
    const StoredShard* shard = nullptr;
    std::uint64_t bytes = 0;
    RowFile rows;
  };

  // Receives one table, a checkpoint at a time.
  struct TableSink {
    // If false, each call overrides the earlier calls. If true, the first call to name an id wins.
    bool newest_first = false;
    std::function<bool(const StoredShard&)> skips;  // Optional. Such a shard's files stay closed.
    std::function<void(const Array<const Id>&)> remove;
    // `is_oldest` is true for the first checkpoint that has the table.
    std::function<void(const std::vector<ShardFile>& files, bool is_oldest)> store;
  };

  // `links` are oldest first. They and `files` must outlive it.
  ChainReader(ReadableFiles& files, std::span<const StoredCheckpoint> links)
      : files_(files), links_(links), current_(&links.back()) {}

  std::span<const StoredCheckpoint> links() const { return links_; }

  // `table` is one of the newest checkpoint's.
  void merge(const StoredTable& table, const TableSink& sink);

  // The newest link that has files of dense parameters, or null.
  const StoredCheckpoint* dense_link() const;
  // Calls take(parameter, its slots) for each dense parameter that lives on that node.
  void read_dense(const ClusterMap& cluster, NodeNumber node,
                  const std::function<void(Tensor, Array<float>)>& take);

  // After an exception: the link that was being read.
  const StoredCheckpoint& current_link() const { return *current_; }

 private:
  ReadableFiles& files_;
  std::span<const StoredCheckpoint> links_;
  const StoredCheckpoint* current_;
};

// A checkpoint with its ancestors, back to a full one. While it lives, none of them is pruned.
// Whatever is wrong is thrown as corrupt_checkpoint. Safe for many threads.
class CheckpointChain {
 public:
  // Checks the manifests and the sizes of all files. A chain read through a cache cannot be loaded.
  CheckpointChain(std::shared_ptr<ReadableFiles> files, const Path& directory,
                  ManifestCache* cache = nullptr);

  // Oldest first.
  const std::vector<StoredCheckpoint>& links() const { return links_; }
  const StoredCheckpoint& newest() const { return links_.back(); }
  ReadableFiles& files() const { return *files_; }
  std::uint64_t bytes() const;
  // Whether the next checkpoint should be a full one. That keeps a restore from reading more than
  // about three times the rows, or opening many files.
  bool is_long() const;

  // The chain must outlive it.
  ChainReader reader() const { return {*files_, links_}; }

  std::vector<DenseValues> dense(const ClusterMap& cluster = {}, NodeNumber node = 0) const;
  Extra extra() const;

  // Checks files against their checksums. `rows` limits that to the newest checkpoint's tables.
  enum class Scope : std::uint8_t { everything, rows };
  void verify(Progress& progress, Scope scope = Scope::everything) const;

 private:
  StoredCheckpoint parent_of(const StoredCheckpoint& child, ManifestCache* cache) const;

  std::shared_ptr<ReadableFiles> files_;
  std::vector<StoredCheckpoint> links_;
  std::vector<std::shared_ptr<void>> pins_;
};

FileRecord write_dense(FileSystem& files, const Path& directory, const Manifest& manifest,
                       const std::vector<DenseValues>& parameters, const ClusterMap& cluster,
                       NodeNumber node);

}  // namespace embank
