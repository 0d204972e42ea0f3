// safetensors files, written a tensor at a time. The header holds a checksum of each tensor, so
// the header's own checksum covers the file, and one tensor can be checked alone.
#pragma once

#include <map>

#include "embank/data.h"
#include "storage/fs/file_system.h"

namespace embank {

// A file, as its checkpoint's manifest records it.
struct FileRecord {
  std::string name;
  std::uint64_t size = 0;
  std::uint64_t checksum = 0;  // Of the header, with its length.
};

using Labels = std::map<std::string, std::string>;

struct TensorEntry {
  std::string dtype;
  Shape shape;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::uint64_t checksum = 0;
};

// Writes one file. It holds no descriptor between calls, so there can be one for every shard.
class TensorFileWriter {
 public:
  struct Tensor {
    std::string name;  // At most 32 plain characters.
    std::string dtype;
    Shape shape;
    Bytes bytes;
  };

  // The header gets room for that many calls of add(), each with up to `tensors` of `rank` axes.
  TensorFileWriter(FileSystem& files, Path path, Labels labels, std::size_t groups,
                   std::size_t tensors, std::size_t rank);

  bool is_full() const { return groups_left_ == 0; }
  void add(const std::vector<Tensor>& group);
  // The file is then complete, but not synced.
  FileRecord finish();

 private:
  FileSystem& files_;
  Path path_;
  Labels labels_;
  std::size_t groups_left_;
  std::uint64_t header_bytes_;
  std::uint64_t data_bytes_ = 0;
  std::vector<std::pair<std::string, TensorEntry>> entries_;
};

// Reads one file. Damage is thrown as corrupt_checkpoint. Safe for many threads.
class TensorFile {
 public:
  // Reads the header, which must have these labels.
  TensorFile(ReadableFiles& files, const Path& directory, const FileRecord& record,
             const Labels& labels);

  const Path& path() const { return path_; }
  const std::map<std::string, TensorEntry>& entries() const { return entries_; }

  // Checks every tensor, reading the file from front to back in pieces of that size. `advance` is
  // told the size of each.
  void verify(std::size_t piece_bytes, const std::function<void(std::size_t)>& advance) const;

  Array<std::byte> read(const std::string& name) const;

  template <class T>
  Array<T> read(const std::string& name, std::string_view dtype, const Shape& shape) const {
    check_layout(name, dtype, shape, sizeof(T));
    const Array<std::byte> bytes = read(name);
    return {bytes.owner(), reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

 private:
  void check_layout(const std::string& name, std::string_view dtype, const Shape& shape,
                    std::size_t item_bytes) const;

  ReadableFiles& files_;
  Path path_;
  std::uint64_t data_start_ = 0;
  std::map<std::string, TensorEntry> entries_;
};

// Throws unless the file is there and has its size.
void check_size(ReadableFiles& files, const Path& directory, const FileRecord& record);

}  // namespace embank
