#include <fcntl.h>
#include <linux/magic.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <unistd.h>

#include <climits>
#include <mutex>
#include <set>
#include <utility>

#include "core/model/errors.h"
#include "storage/fs/direct_pace.h"
#include "storage/fs/file_system.h"
#include "storage/fs/write_behind.h"

namespace embank {
namespace {

[[noreturn]] void fail(const char* verb, const Path& path, int number = errno) {
  const bool full = number == ENOSPC || number == EDQUOT || number == EFBIG;
  throw Error(full               ? ErrorKind::out_of_capacity
              : number == ENOENT ? ErrorKind::not_found
                                 : ErrorKind::unavailable,
              concat("cannot ", verb, " ", printable(path.string()), ": ",
                     std::generic_category().message(number)));
}

class LocalFile final : public WritableFile {
 public:
  // O_NONBLOCK, so that a pipe in a file's place is an error and not a hang.
  LocalFile(Path path, int flags) : path_(std::move(path)) {
    descriptor_ = static_cast<int>(
        TEMP_FAILURE_RETRY(open(path_.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0660)));
    if (descriptor_ < 0) fail("open", path_);
  }
  LocalFile(const LocalFile&) = delete;
  LocalFile& operator=(const LocalFile&) = delete;
  ~LocalFile() override { close(); }

  void close() { ::close(std::exchange(descriptor_, -1)); }

  int descriptor() const { return descriptor_; }

  void write(std::uint64_t offset, std::span<const Bytes> pieces) override {
    behind_&& pieces.size() == 1 ? stream(offset, pieces[0]) : write_cached(offset, pieces);
  }

  // For a file whose bytes will not be read soon. Only whole pages go directly, so that no page is
  // written in both ways.
  void stream(std::uint64_t offset, Bytes bytes) {
    constexpr std::size_t kLeastDirect = std::size_t{1} << 20;
    // The page cache then takes pages in blocks of this size. Larger ones are seldom recycled.
    constexpr std::size_t kMostCached = std::size_t{512} << 10;
    const auto cache = [&](std::size_t count) {
      const Bytes piece = bytes.first(count);
      write_cached(std::exchange(offset, offset + count), {&piece, 1});
      bytes = bytes.subspan(count);
    };
    const auto page = static_cast<std::size_t>(getpagesize());
    const bool lines_up = reinterpret_cast<std::uintptr_t>(bytes.data()) % page == offset % page;
    if (bytes.size() >= kLeastDirect && lines_up && pace_.allows(bytes.size())) {
      cache((page - offset % page) % page);
      const std::size_t count = bytes.size() / page * page;
      if (write_directly(offset, bytes.first(count))) {
        offset += count;
        bytes = bytes.subspan(count);
      }
    }
    if (bytes.size() <= kMostCached) return cache(bytes.size());
    while (!bytes.empty()) cache(std::min(bytes.size(), kMostCached - offset % kMostCached));
  }

  // False if the file system cannot, or the write fails. The page cache then has its turn.
  bool write_directly(std::uint64_t offset, Bytes bytes) {
    const auto start = std::chrono::steady_clock::now();
    const iovec whole{const_cast<std::byte*>(bytes.data()), bytes.size()};
    const bool is_written =
        fcntl(descriptor_, F_SETFL, O_DIRECT) == 0 &&
        pwritev(descriptor_, &whole, 1, static_cast<off_t>(offset)) == std::ssize(bytes);
    fcntl(descriptor_, F_SETFL, O_NONBLOCK);
    is_written ? pace_.took(bytes.size(), std::chrono::steady_clock::now() - start)
               : pace_.failed();
    return is_written;
  }

  void write_cached(std::uint64_t offset, std::span<const Bytes> pieces) {
    std::vector<iovec> left;
    for (const Bytes piece : pieces) {
      if (!piece.empty()) left.push_back({const_cast<std::byte*>(piece.data()), piece.size()});
    }
    for (std::size_t first = 0; first < left.size();) {
      const auto count = static_cast<int>(std::min<std::size_t>(left.size() - first, IOV_MAX));
      const ssize_t written =
          TEMP_FAILURE_RETRY(pwritev(descriptor_, &left[first], count, static_cast<off_t>(offset)));
      if (written <= 0) fail("write", path_, written == 0 ? ENOSPC : errno);
      offset += written;
      for (auto done = static_cast<std::size_t>(written); done > 0;) {
        const std::size_t taken = std::min(done, left[first].iov_len);
        left[first] = {static_cast<std::byte*>(left[first].iov_base) + taken,
                       left[first].iov_len - taken};
        done -= taken;
        if (left[first].iov_len == 0) ++first;
      }
    }
  }

  void allocate(std::uint64_t offset, std::uint64_t bytes) override {
    int status = EINTR;
    while (status == EINTR) {
      status = posix_fallocate(descriptor_, static_cast<off_t>(offset), static_cast<off_t>(bytes));
    }
    if (status != 0) fail("write", path_, status);
  }

  bool keeps_allocated_room() override {
    struct statfs disk {};
    return fstatfs(descriptor_, &disk) == 0 &&
           (disk.f_type == EXT4_SUPER_MAGIC || disk.f_type == XFS_SUPER_MAGIC);
  }

  void truncate(std::uint64_t size) override {
    if (TEMP_FAILURE_RETRY(ftruncate(descriptor_, static_cast<off_t>(size))) != 0) {
      fail("shorten", path_);
    }
  }

  void start_sync() override { sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE); }

  void sync() override {
    if (TEMP_FAILURE_RETRY(fdatasync(descriptor_)) != 0) fail("sync", path_);
  }

  void release(std::uint64_t end) override {
    const int number = end > 0 ? write_out_and_drop(descriptor_, end) : 0;
    if (number != 0) fail("sync", path_, number);
  }

  void release_in_background(std::uint64_t end) override {
    // Without a descriptor or a thread to spare, the pages just stay until the next attempt.
    if (!behind_ && end > 0) {
      failure_of([&] {
        LocalFile again(path_, O_RDONLY);
        behind_.emplace(again.descriptor_);
        again.descriptor_ = -1;
      });
    }
    if (behind_) behind_->advance(end);
  }

  std::uint64_t free_bytes() override {
    struct statvfs disk {};
    return fstatvfs(descriptor_, &disk) == 0 ? std::uint64_t{disk.f_bavail} * disk.f_frsize : 0;
  }

  // Not fstat, which also asks for the times: NFS then writes out all that it has buffered.
  bool is_deleted() override {
    struct statx found {};
    return statx(descriptor_, "", AT_EMPTY_PATH, STATX_NLINK, &found) == 0 && found.stx_nlink == 0;
  }

  bool is_at_its_path() override {
    struct stat opened {};
    struct stat named {};
    return fstat(descriptor_, &opened) == 0 && stat(path_.c_str(), &named) == 0 &&
           opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
  }

 private:
  Path path_;
  int descriptor_;
  std::optional<WriteBehind> behind_;
  DirectPace pace_;
};

// These locks belong to an open file. A lock that belongs to the process would end as soon as any
// of its code closed that file, as copying the directory does. A forked child shares open files,
// and would keep the lock past its parent's death, so it closes them at once.
class HeldLocks {
 public:
  HeldLocks();

  std::shared_ptr<void> take(const Path& file) {
    const std::lock_guard guard(mutex_);
    auto opened = std::make_unique<LocalFile>(file, O_RDWR | O_CREAT);
    if (!set_lock(*opened, F_WRLCK)) {
      if (errno == EACCES || errno == EAGAIN) return nullptr;
      fail("lock", file);
    }
    held_.insert(opened.get());
    return {opened.release(), [this](LocalFile* locked) {
              const std::lock_guard relock(mutex_);
              // A child that was started without fork's handlers may still have the file open.
              set_lock(*locked, F_UNLCK);
              held_.erase(locked);
              delete locked;
            }};
  }

 private:
  static bool set_lock(const LocalFile& file, short type) {
    struct flock whole {};
    whole.l_type = type;
    return fcntl(file.descriptor(), F_OFD_SETLK, &whole) == 0;
  }

  std::mutex mutex_;
  std::set<LocalFile*> held_;
};

// Made as the program loads, so that no fork finds it half made, and never destroyed.
HeldLocks* const held_locks = new HeldLocks();

HeldLocks::HeldLocks() {
  pthread_atfork([] { held_locks->mutex_.lock(); }, [] { held_locks->mutex_.unlock(); },
                 [] {
                   for (LocalFile* file : held_locks->held_) file->close();
                   held_locks->mutex_.unlock();
                 });
}

class LocalFileSystem final : public FileSystem {
 public:
  std::uint64_t size(const Path& file) override {
    struct stat found {};
    if (stat(file.c_str(), &found) != 0) fail("open", file, errno == ENOTDIR ? ENOENT : errno);
    return static_cast<std::uint64_t>(found.st_size);
  }

  std::size_t read(const Path& file, std::uint64_t offset, std::span<std::byte> out) override {
    const LocalFile opened(file, O_RDONLY);
    std::size_t done = 0;
    while (done < out.size()) {
      const ssize_t got =
          TEMP_FAILURE_RETRY(pread(opened.descriptor(), out.data() + done, out.size() - done,
                                   static_cast<off_t>(offset + done)));
      if (got < 0) fail("read", file);
      if (got == 0) break;
      done += got;
    }
    return done;
  }

  std::vector<std::string> list(const Path& directory) override {
    std::error_code problem;
    std::vector<std::string> names;
    for (std::filesystem::directory_iterator entry(directory, problem), end; entry != end;
         entry.increment(problem)) {
      names.push_back(entry->path().filename());
    }
    if (problem && problem.value() != ENOENT && problem.value() != ENOTDIR) {
      fail("list", directory, problem.value());
    }
    std::sort(names.begin(), names.end());
    return names;
  }

  // A file system without locks protects no reader, but can still be read.
  std::shared_ptr<void> pin(const Path& file) override {
    auto opened = std::make_shared<LocalFile>(file, O_RDONLY);
    TEMP_FAILURE_RETRY(flock(opened->descriptor(), LOCK_SH));
    return opened;
  }

  std::shared_ptr<void> claim(const Path& file) override {
    auto opened = std::make_shared<LocalFile>(file, O_RDWR);
    const bool pinned = flock(opened->descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    return pinned ? nullptr : opened;
  }

  std::shared_ptr<void> lock(const Path& file) override { return held_locks->take(file); }

  std::unique_ptr<WritableFile> create(const Path& file) override {
    return std::make_unique<LocalFile>(file, O_WRONLY | O_CREAT | O_TRUNC);
  }

  std::unique_ptr<WritableFile> reopen(const Path& file) override {
    return std::make_unique<LocalFile>(file, O_RDWR);
  }

  bool make_directory(const Path& directory) override {
    if (mkdir(directory.c_str(), 0770) == 0) return true;
    const int number = errno;
    std::error_code ignored;
    if (std::filesystem::is_directory(directory, ignored)) return false;
    fail("make the directory", directory, number);
  }

  void rename(const Path& from, const Path& to) override {
    if (::rename(from.c_str(), to.c_str()) != 0) fail("rename", from);
  }

  void remove(const Path& path) override {
    if (::remove(path.c_str()) != 0) fail("remove", path);
  }

  bool is_link(const Path& path) override {
    std::error_code ignored;
    return std::filesystem::is_symlink(path, ignored);
  }

  void sync_directory(const Path& directory) override {
    const LocalFile opened(directory, O_RDONLY | O_DIRECTORY);
    // EINVAL means that this file system cannot sync a directory.
    if (TEMP_FAILURE_RETRY(fsync(opened.descriptor())) != 0 && errno != EINVAL) {
      fail("sync", directory);
    }
  }
};

}  // namespace

std::shared_ptr<FileSystem> local_file_system() {
  return std::make_shared<LocalFileSystem>();
}

}  // namespace embank
