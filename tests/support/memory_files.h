#pragma once

#include <map>
#include <mutex>
#include <random>

#include "storage/fs/file_system.h"

namespace embank::testing {

// Files in memory, whose operations can be made to fail, and which can lose power.
class MemoryFiles final : public FileSystem {
 public:
  struct Fault {
    std::size_t at = 0;  // Counts the operations, from 1.
    bool lasts = false;  // All later ones fail too.
    bool disk_full = false;
  };

  MemoryFiles();

  void set_fault(Fault fault);
  // Nothing under that directory can grow. An empty path ends that.
  void fill_disk(const Path& directory);
  bool fault_was_met() const;
  std::size_t syncs() const;

  // While these are held, sync() or write() waits.
  std::unique_lock<std::mutex> stall_writes() { return std::unique_lock(write_stall_); }
  std::unique_lock<std::mutex> stall_syncs() { return std::unique_lock(stall_); }

  // What a crash of the process leaves.
  std::shared_ptr<MemoryFiles> after_kill() const;
  // With seed 0, all that was not synced is lost. Others keep some of it.
  std::shared_ptr<MemoryFiles> after_power_loss(std::uint64_t seed) const;

  std::vector<Path> all_files() const;
  std::string& content(const Path& file);

  std::uint64_t size(const Path& file) override;
  std::size_t read(const Path& file, std::uint64_t offset, std::span<std::byte> out) override;
  std::vector<std::string> list(const Path& directory) override;
  std::unique_ptr<WritableFile> create(const Path& file) override;
  std::unique_ptr<WritableFile> reopen(const Path& file) override;
  bool make_directory(const Path& directory) override;
  void rename(const Path& from, const Path& to) override;
  void remove(const Path& path) override;
  bool is_link(const Path&) override { return false; }
  void sync_directory(const Path& directory) override;
  std::shared_ptr<void> pin(const Path&) override { return nullptr; }
  std::shared_ptr<void> claim(const Path&) override { return std::make_shared<int>(); }
  std::shared_ptr<void> lock(const Path&) override { return std::make_shared<int>(); }

 private:
  class File;
  struct Node;
  using NodePtr = std::shared_ptr<Node>;
  struct Node {
    bool is_directory = false;
    std::string bytes;
    std::string synced_bytes;
    std::map<std::string, NodePtr> names;
    std::map<std::string, NodePtr> synced_names;
    bool is_deleted = false;
  };

  // Counts an operation, and throws if it is to fail.
  void count(const Path& path, bool takes_room = false);
  NodePtr find(const Path& path) const;
  NodePtr get(const Path& path) const;
  static NodePtr copy(const Node& node);
  static NodePtr survivor(const Node& node, std::mt19937_64* random);

  mutable std::mutex mutex_;
  std::mutex stall_;
  std::mutex write_stall_;
  NodePtr root_;
  Fault fault_;
  Path full_;
  std::size_t operations_ = 0;
  std::size_t syncs_ = 0;
};

}  // namespace embank::testing
