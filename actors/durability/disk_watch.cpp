#include "actors/durability/disk_watch.h"

#include <utility>

#include "base/text.h"

namespace embank {
namespace {

// One sync may have to write a whole file, and shows no progress meanwhile.
Clock::duration time_on_a_slow_disk(std::uint64_t bytes) {
  constexpr std::uint64_t kBytesPerMillisecond = 16 << 10;
  constexpr std::uint64_t kMostBytes = std::uint64_t{1} << 30;
  return std::chrono::milliseconds(std::min(bytes, kMostBytes) / kBytesPerMillisecond);
}

class WatchedFile final : public WritableFile {
  // Calls a method of the file, which may have to move this many bytes.
  auto forward(std::uint64_t bytes, auto method, const auto&... arguments) {
    const DiskWatch::Operation operation(watch_, path_, bytes);
    return ((*file_).*method)(arguments...);
  }

 public:
  WatchedFile(DiskWatch& watch, Path path, std::unique_ptr<WritableFile> file,
              std::uint64_t unsynced)
      : watch_(watch), path_(std::move(path)), file_(std::move(file)), unsynced_(unsynced) {}
  WatchedFile(const WatchedFile&) = delete;
  WatchedFile& operator=(const WatchedFile&) = delete;

  // A network file system writes a file out as it is closed.
  ~WatchedFile() override {
    const DiskWatch::Operation operation(watch_, path_, unsynced_);
    file_.reset();
  }

  void write(std::uint64_t offset, std::span<const Bytes> pieces) override {
    std::uint64_t bytes = 0;
    for (const Bytes piece : pieces) bytes += piece.size();
    unsynced_ += bytes;
    forward(bytes, &WritableFile::write, offset, pieces);
  }

  void allocate(std::uint64_t offset, std::uint64_t bytes) override {
    forward(bytes, &WritableFile::allocate, offset, bytes);
  }
  bool keeps_allocated_room() override { return forward(0, &WritableFile::keeps_allocated_room); }
  void truncate(std::uint64_t size) override { forward(0, &WritableFile::truncate, size); }
  bool is_deleted() override { return forward(0, &WritableFile::is_deleted); }
  bool is_at_its_path() override { return forward(0, &WritableFile::is_at_its_path); }
  void start_sync() override { forward(unsynced_, &WritableFile::start_sync); }
  void sync() override { forward(std::exchange(unsynced_, 0), &WritableFile::sync); }
  void release(std::uint64_t end) override { forward(unsynced_, &WritableFile::release, end); }
  void release_in_background(std::uint64_t end) override {
    forward(0, &WritableFile::release_in_background, end);
  }
  std::uint64_t free_bytes() override { return forward(0, &WritableFile::free_bytes); }

 private:
  DiskWatch& watch_;
  Path path_;
  std::unique_ptr<WritableFile> file_;
  std::uint64_t unsynced_;
};

class WatchedFileSystem final : public FileSystem {
  auto forward(auto method, const Path& path, const auto&... more) {
    const DiskWatch::Operation operation(watch_, path);
    return ((*files_).*method)(path, more...);
  }

 public:
  WatchedFileSystem(DiskWatch& watch, std::shared_ptr<FileSystem> files)
      : watch_(watch), files_(std::move(files)) {}

  std::unique_ptr<WritableFile> create(const Path& file) override {
    return std::make_unique<WatchedFile>(watch_, file, forward(&FileSystem::create, file), 0);
  }

  // Any part of the file may still be on its way to the disk.
  std::unique_ptr<WritableFile> reopen(const Path& file) override {
    std::unique_ptr<WritableFile> opened = forward(&FileSystem::reopen, file);
    return std::make_unique<WatchedFile>(watch_, file, std::move(opened), size(file));
  }

  std::size_t read(const Path& file, std::uint64_t offset, std::span<std::byte> out) override {
    const DiskWatch::Operation operation(watch_, file, out.size());
    return files_->read(file, offset, out);
  }

  std::uint64_t size(const Path& file) override { return forward(&FileSystem::size, file); }
  std::vector<std::string> list(const Path& directory) override {
    return forward(&FileSystem::list, directory);
  }
  std::shared_ptr<void> pin(const Path& file) override { return forward(&FileSystem::pin, file); }
  bool make_directory(const Path& directory) override {
    return forward(&FileSystem::make_directory, directory);
  }
  void rename(const Path& from, const Path& to) override { forward(&FileSystem::rename, from, to); }
  void remove(const Path& path) override { forward(&FileSystem::remove, path); }
  bool is_link(const Path& path) override { return forward(&FileSystem::is_link, path); }
  void sync_directory(const Path& directory) override {
    forward(&FileSystem::sync_directory, directory);
  }
  std::shared_ptr<void> claim(const Path& file) override {
    return forward(&FileSystem::claim, file);
  }
  std::shared_ptr<void> lock(const Path& file) override { return forward(&FileSystem::lock, file); }

 private:
  DiskWatch& watch_;
  std::shared_ptr<FileSystem> files_;
};

}  // namespace

DiskWatch::Operation::Operation(DiskWatch& watch, const Path& path, std::uint64_t bytes)
    : watch_(watch), path_(path), start_(Clock::now()), bytes_(bytes) {
  const std::lock_guard lock(watch_.mutex_);
  next_ = std::exchange(watch_.newest_, this);
}

DiskWatch::Operation::~Operation() {
  const std::lock_guard lock(watch_.mutex_);
  Operation** link = &watch_.newest_;
  while (*link != this) link = &(*link)->next_;
  *link = next_;
}

std::shared_ptr<FileSystem> DiskWatch::watched(std::shared_ptr<FileSystem> files) {
  return std::make_shared<WatchedFileSystem>(*this, std::move(files));
}

std::optional<std::string> DiskWatch::stall(Clock::duration patience, const Path& directory) const {
  const std::lock_guard lock(mutex_);
  for (const Operation* each = newest_; each != nullptr; each = each->next_) {
    const Clock::duration taken = Clock::now() - each->start_;
    if (taken < patience + time_on_a_slow_disk(each->bytes_)) continue;
    if (!each->path_.native().starts_with(directory.native())) continue;
    return concat("the disk has not answered for ",
                  std::chrono::round<std::chrono::seconds>(taken).count(), " s at ",
                  printable(each->path_.string()));
  }
  return std::nullopt;
}

}  // namespace embank
