// One file of the log: a signature, and then checksummed records.
#pragma once

#include "storage/fs/file_system.h"
#include "storage/wal/log_records.h"

namespace embank {

// The directory of a write-ahead log, which holds its numbered segments.
class LogFolder {
 public:
  LogFolder(FileSystem& files, Path folder) : files_(&files), folder_(std::move(folder)) {}

  FileSystem& files() const { return *files_; }
  const Path& path() const { return folder_; }
  Path segment(std::uint64_t number) const { return file(number, ".log"); }

  // Tells this log from every other. 0 if it has none yet.
  std::uint64_t id() const;
  Path id_file() const { return folder_ / "id"; }
  // Gives it the id `random`, unless it has one.
  std::uint64_t ensure_id(std::uint64_t random) const;

  // The numbers of the segments that are there, in order.
  std::vector<std::uint64_t> segments() const { return numbers(".log"); }
  // The highest number that a segment has had, even if its file is gone.
  std::uint64_t newest() const;

  // Leaves a mark by which the loss of this segment would be noticed.
  void mark_newest(std::uint64_t number) const;
  bool has_mark() const { return !numbers(".newest").empty(); }
  // Syncs a segment that has been published, and its name.
  void make_durable(std::uint64_t number) const;
  void remove_before(std::uint64_t number) const;
  // Moves the earlier segments into a folder beside this one, which is named for the first of them.
  void set_aside_before(std::uint64_t number) const;
  // Makes the log end at that offset of that segment; segment 0 empties it. Returns the folder that
  // keeps what was cut off, if there was anything.
  std::optional<Path> cut_back(std::uint64_t number, std::uint64_t end) const;

 private:
  std::vector<std::uint64_t> numbers(std::string_view suffix) const;
  Path file(std::uint64_t number, std::string_view suffix) const;
  LogFolder make_folder_aside(const std::vector<std::uint64_t>& numbers) const;
  void move_to(const LogFolder& aside, const std::vector<std::uint64_t>& numbers) const;

  FileSystem* files_;
  Path folder_;
};

class SegmentWriter {
 public:
  static constexpr std::size_t kHeaderBytes = 40;

  // Starts a segment under a temporary name. With `syncs`, only sync() makes a record settled.
  SegmentWriter(const LogFolder& folder, const SegmentStart& start, bool syncs);

  // Throws what the constructor would, and leaves nothing behind.
  static void try_out(const LogFolder& folder, const SegmentStart& start);

  // Gives the segment its final name. `durably` needs a sync() first. A failure leaves either name.
  void publish(bool durably);

  // Also allocates `spare` more bytes, so that they can be appended even if the disk fills. If this
  // fails, the segment is as good as before. Each byte of the body is read once, so the record
  // matches its checksum even if the caller's arrays change meanwhile. `on_certain` is called
  // before a large record's last write, if only a failure of the disk can stop that.
  void append(const RecordBody& body, std::uint64_t spare,
              const std::function<void()>& on_certain = {});
  // Allocates `spare` bytes beyond the last record.
  void keep_room(std::uint64_t spare);
  void sync();

  bool is_deleted() const { return file_->is_deleted(); }
  bool is_at_its_path() const { return file_->is_at_its_path(); }
  std::uint64_t free_bytes() const { return file_->free_bytes(); }

  const SegmentStart& start() const { return start_; }
  std::uint64_t end() const { return end_; }

 private:
  LogFolder folder_;
  SegmentStart start_;
  bool syncs_;
  Path partial_;
  std::unique_ptr<WritableFile> file_;
  std::uint64_t end_ = 0;
  std::uint64_t allocated_ = 0;
  std::uint64_t synced_ = 0;
  bool is_published_ = false;
};

// Reads a segment's records in order. Damage to its start is thrown as corrupt_checkpoint.
class SegmentReader {
 public:
  struct Record {
    RecordType type = RecordType::start;
    Array<const std::byte> body;
  };

  SegmentReader(ReadableFiles& files, Path path);

  const SegmentStart& start() const { return start_; }
  // Where the records that next() has given end.
  std::uint64_t offset() const { return offset_; }

  // Returns nothing at the end, and at the first record that is incomplete or damaged.
  std::optional<Record> next();

  // What follows the last whole record: zeros, a write that a crash cut short, or records that were
  // written after the unreadable one was settled, which means that the file is damaged.
  enum class Rest : std::uint8_t { nothing, torn, more_records };
  Rest rest() const;

  // Goes on to the next record whose header is whole. False if there is none.
  bool skip_damage();

 private:
  // Calls wanted(header, its offset) for the whole headers from `from` on, until it says true.
  template <class Wanted>
  Rest search(std::uint64_t from, Wanted wanted) const;

  ReadableFiles& files_;
  Path path_;
  std::uint64_t size_;
  SegmentStart start_;
  std::uint64_t offset_ = 0;
};

}  // namespace embank
