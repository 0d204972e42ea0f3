// The files of one shard in a checkpoint. Their rows come in chunks, in no order.
#pragma once

#include "storage/checkpoint/manifest.h"
#include "storage/retention/retention.h"

namespace embank {

// Small enough to stay in the cache between the shard, the checksum and the file.
inline constexpr std::size_t kChunkBytes = std::size_t{1} << 20;

std::size_t rows_per_chunk(const TableSpec& spec);

// A prefix for file names that keeps the files of a cluster's nodes apart.
std::string file_prefix(const ClusterMap& cluster, NodeNumber node);

class RowFileWriter {
 public:
  // `expected_chunks` only sizes the first file's header.
  RowFileWriter(FileSystem& files, Path directory, const Manifest& manifest,
                const StoredTable& table, const ClusterMap& cluster, NodeNumber node,
                std::uint32_t shard, std::size_t expected_chunks);

  // The rows come with all their slots. Without `last_steps`, each counts as just changed.
  void add(const Rows& rows, std::span<const std::uint64_t> last_steps = {});
  void add_pending(const PendingIds& more);
  void add_removed(std::span<const Id> ids);
  StoredShard finish();

 private:
  void write_chunk(const Rows& rows, std::span<const std::uint64_t> last_steps);
  void write_gathered();
  void write_pending();
  void write_removed();
  void write_group(std::vector<TensorFileWriter::Tensor> tensors);

  FileSystem& files_;
  Path directory_;
  Labels labels_;
  TableSpec spec_;
  std::string stem_;
  StoredShard shard_;
  std::optional<TensorFileWriter> file_;
  std::size_t groups_per_file_;
  std::size_t next_group_ = 0;
  std::vector<Rows> gathered_;  // Rows that are still too few for a chunk of their own.
  std::size_t gathered_rows_ = 0;
  std::vector<std::uint64_t> gathered_steps_;
  PendingIds pending_;
  std::vector<Id> removed_;
};

// Reads one of a shard's files. Damage is thrown as corrupt_checkpoint. Safe for many threads.
class RowFile {
 public:
  struct Chunk {
    std::string prefix;
    std::size_t rows = 0;
    std::size_t bytes = 0;  // An estimate, for progress.
  };

  RowFile(ReadableFiles& files, const Path& directory, const Manifest& manifest, TableSpec spec,
          const FileRecord& record);

  const std::vector<Chunk>& chunks() const { return chunks_; }
  const std::vector<Chunk>& removals() const { return removals_; }
  const std::vector<Chunk>& pendings() const { return pendings_; }

  Array<const Id> removed(const Chunk& removal) const;
  Array<const Id> ids(const Chunk& chunk) const;
  PendingIds pending(const Chunk& pending) const;
  // Empty if the file has none.
  Array<const std::uint64_t> last_steps(const Chunk& chunk) const;
  // The result has no ids: ids() reads those.
  Rows rows(const Chunk& chunk, bool with_slots) const;

 private:
  TensorFile file_;
  TableSpec spec_;
  std::vector<Chunk> chunks_;
  std::vector<Chunk> removals_;
  std::vector<Chunk> pendings_;
};

}  // namespace embank
