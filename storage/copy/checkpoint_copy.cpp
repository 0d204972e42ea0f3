#include "storage/copy/checkpoint_copy.h"

#include <mutex>
#include <thread>
#include <utility>

#include "storage/fs/damage.h"

namespace embank {
namespace {

// Like parallel_for, but for tasks that mostly wait, so that there may be more threads than cores.
void run_on_threads(std::size_t count, std::size_t threads,
                    const std::function<void(std::size_t)>& task) {
  std::atomic<std::size_t> next = 0;
  std::mutex mutex;
  std::exception_ptr first_failure;
  const auto work = [&] {
    try {
      for (std::size_t i = next++; i < count; i = next++) task(i);
    } catch (...) {
      next = count;
      const std::lock_guard lock(mutex);
      if (!first_failure) first_failure = std::current_exception();
    }
  };
  std::vector<std::jthread> helpers;
  for (std::size_t i = 1; i < std::min(threads, count); ++i) helpers.emplace_back(work);
  work();
  helpers.clear();
  if (first_failure) std::rethrow_exception(first_failure);
}

class CheckpointCopy {
 public:
  CheckpointCopy(ReadableFiles& source, const StoredCheckpoint& from, FileSystem& files,
                 const Path& to, Progress& progress, const CopyTuning& tuning)
      : source_(source),
        from_(from),
        files_(files),
        to_(to),
        progress_(progress),
        tuning_(tuning) {}

  CopiedCheckpoint run() {
    const std::string manifest = read_manifest();
    std::vector<FileRecord> records = from_.manifest.files();
    // With the largest first, the threads end at about the same time.
    std::ranges::stable_sort(records, std::greater(), &FileRecord::size);
    if (!is_repair_) files_.make_directory(directory_);
    found_ = files_.list(directory_);
    remove_leftovers(records);
    run_on_threads(records.size(), tuning_.threads, [&](std::size_t i) { provide(records[i]); });
    provide_manifest(manifest);
    files_.sync_directory(directory_);
    if (!is_repair_) files_.rename(directory_, to_);
    files_.sync_directory(to_.parent_path());
    return {written_bytes_, is_repair_};
  }

 private:
  std::string read_manifest() const {
    const Path file = from_.directory / kManifestName;
    std::string text = reading(file, [&] { return source_.read_all(file); });
    if (parse_manifest(file, text).id != from_.manifest.id) {
      throw damaged(file, "was replaced while it was being copied");
    }
    return text;
  }

  // What a user has added to a published checkpoint stays.
  void remove_leftovers(const std::vector<FileRecord>& records) {
    for (const std::string& name : found_) {
      const bool is_wanted = std::ranges::find(records, name, &FileRecord::name) != records.end();
      if (is_repair_ ? name.ends_with(kPartial) : !is_wanted) files_.remove(directory_ / name);
    }
  }

  // Gives the damage, if there is any. Any other failure is thrown.
  std::optional<Error> damage_in(ReadableFiles& files, const Path& directory,
                                 const FileRecord& record) const {
    try {
      TensorFile(files, directory, record, from_.manifest.labels())
          .verify(tuning_.piece_bytes, [&](std::size_t) { progress_.advance(0); });
      return std::nullopt;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::corrupt_checkpoint) throw;
      return error;
    }
  }

  void provide(const FileRecord& record) {
    const Path file = directory_ / record.name;
    if (std::ranges::binary_search(found_, record.name) && !damage_in(files_, directory_, record)) {
      // A run that was killed may have written it, and not synced it.
      if (!is_repair_) removing_on_failure(file, [&] { files_.reopen(file)->sync(); });
      return progress_.advance(record.size);
    }
    FileRecord staged = record;
    if (is_repair_) staged.name += kPartial;
    removing_on_failure(directory_ / staged.name, [&] { write_checked(record, staged); });
    if (is_repair_) files_.rename(directory_ / staged.name, file);
    written_bytes_ += record.size;
  }

  // After a sync that failed, a file may read back whole from the kernel's cache, and its next sync
  // may succeed, though the disk lacks it. So the next attempt must not find it.
  void removing_on_failure(const Path& file, const std::function<void()>& work) const {
    const std::optional<Error> failure = failure_of(work);
    if (!failure) return;
    failure_of([&] { files_.remove(file); });
    throw Error(*failure);
  }

  void write_checked(const FileRecord& record, const FileRecord& staged) const {
    const auto written = files_.create(directory_ / staged.name);
    transfer(record, *written);
    tuning_.syncs_before_reading ? written->sync() : written->start_sync();
    if (const std::optional<Error> damage = damage_in(files_, directory_, staged)) {
      // The source is hashed only now, because a whole copy proves that it is whole.
      throw damage_in(source_, from_.directory, record).value_or(not_as_written(*damage));
    }
    written->sync();
  }

  void transfer(const FileRecord& record, WritableFile& to) const {
    constexpr unsigned kSyncEveryBits = 23;
    const Path file = from_.directory / record.name;
    const auto buffer =
        Array<std::byte>::uninitialized(std::min<std::uint64_t>(record.size, tuning_.piece_bytes));
    for (std::uint64_t offset = 0; offset < record.size;) {
      const std::span out(buffer.data(),
                          std::min<std::uint64_t>(buffer.size(), record.size - offset));
      if (reading(file, [&] { return source_.read(file, offset, out); }) != out.size()) {
        throw damaged(file, "is shorter than its manifest says");
      }
      const Bytes piece = out;
      to.write(offset, {&piece, 1});
      const std::uint64_t start = std::exchange(offset, offset + piece.size());
      if (start >> kSyncEveryBits != offset >> kSyncEveryBits) to.start_sync();
      progress_.advance(piece.size());
    }
  }

  void provide_manifest(const std::string& text) {
    const Path file = directory_ / kManifestName;
    if (!is_repair_ || files_.read_if_there(file) != text) {
      files_.sync_directory(directory_);
      files_.replace(file, bytes_of(text));
      if (files_.read_all(file) != text) throw not_as_written(damaged(file, "is damaged"));
      written_bytes_ += text.size();
    }
    progress_.advance(text.size());
  }

  static Error not_as_written(const Error& damage) {
    return {ErrorKind::unavailable,
            concat("the copy does not read back as it was written: ", damage.what())};
  }

  ReadableFiles& source_;
  const StoredCheckpoint& from_;
  FileSystem& files_;
  const Path& to_;
  Progress& progress_;
  const CopyTuning& tuning_;
  bool is_repair_ = has_name(files_.list(to_.parent_path()), to_.filename().native());
  Path directory_ = is_repair_ ? to_ : Path(to_.native() + kPartial);
  std::vector<std::string> found_;  // What directory_ held at the start.
  std::atomic<std::uint64_t> written_bytes_ = 0;
};

}  // namespace

CopiedCheckpoint copy_checkpoint(ReadableFiles& source, const StoredCheckpoint& from,
                                 FileSystem& files, const Path& to, Progress& progress,
                                 const CopyTuning& tuning) {
  return CheckpointCopy(source, from, files, to, progress, tuning).run();
}

}  // namespace embank
