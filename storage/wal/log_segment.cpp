#include "storage/wal/log_segment.h"

#include <charconv>
#include <cstring>
#include <iomanip>

#include "base/running_checksum.h"
#include "storage/fs/damage.h"

namespace embank {
namespace {

constexpr std::uint64_t kLogFormatVersion = 2;
constexpr std::uint32_t kRecordMark = 0x52424d45;  // "EMBR"

struct Signature {
  std::array<char, 8> name{'e', 'm', 'b', 'a', 'n', 'k', 'L', 'G'};
  std::uint64_t version = kLogFormatVersion;
};

struct Header {
  std::uint32_t mark = kRecordMark;
  RecordType type = RecordType::start;
  std::uint64_t size = 0;
  std::uint64_t settled = 0;  // When this was written, no crash could tear what lay before here.
  std::uint64_t body_checksum = 0;
  std::uint64_t own_checksum = 0;

  // Seeded, so that nothing within a record's body, and no record from elsewhere, passes for one.
  std::uint64_t checksum_at(std::uint64_t offset, const SegmentStart& start) const {
    const std::uint64_t seed =
        offset == sizeof(Signature) ? 0 : start.epoch + start.number + offset;
    return checksum({reinterpret_cast<const std::byte*>(this), offsetof(Header, own_checksum)},
                    seed);
  }
  bool is_valid_at(std::uint64_t offset, const SegmentStart& start) const {
    return mark == kRecordMark && own_checksum == checksum_at(offset, start);
  }
};
static_assert(sizeof(Header) == SegmentWriter::kHeaderBytes);

// A large record is copied, summed and written in slices. Each write waits for the disk, so they
// are few.
constexpr std::uint64_t kSliceBytes = std::uint64_t{16} << 20;
// A byte's place in a slice equals its offset in the file modulo this, which direct I/O needs.
constexpr std::uint64_t kLargestPage = std::uint64_t{64} << 10;
// A smaller record is written whole, with its header.
constexpr std::uint64_t kMostUnsliced = std::uint64_t{1} << 20;
// The page cache is given back in steps of this.
constexpr std::uint64_t kReleaseBytes = std::uint64_t{1} << 20;

template <class T>
std::span<std::byte> raw(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

}  // namespace

Path LogFolder::file(std::uint64_t number, std::string_view suffix) const {
  return folder_ / concat(std::setfill('0'), std::setw(8), number, suffix);
}

std::vector<std::uint64_t> LogFolder::numbers(std::string_view suffix) const {
  std::vector<std::uint64_t> found;
  for (const std::string& name : files_->list(folder_)) {
    std::uint64_t number = 0;
    std::from_chars(name.data(), name.data() + name.size(), number);
    if (file(number, suffix).filename() == name) found.push_back(number);
  }
  std::sort(found.begin(), found.end());
  return found;
}

std::uint64_t LogFolder::newest() const {
  std::uint64_t highest = 0;
  for (const char* suffix : {".log", ".newest"}) {
    for (const std::uint64_t number : numbers(suffix)) highest = std::max(highest, number);
  }
  return highest;
}

void LogFolder::mark_newest(std::uint64_t number) const {
  const std::vector<std::uint64_t> marks = numbers(".newest");
  marks.empty() ? void(files_->create(file(number, ".newest")))
                : files_->rename(file(marks.back(), ".newest"), file(number, ".newest"));
}

void LogFolder::make_durable(std::uint64_t number) const {
  files_->reopen(segment(number))->sync();
  files_->sync_directory(folder_);
}

void LogFolder::remove_before(std::uint64_t number) const {
  for (const std::uint64_t old : segments()) {
    if (old < number) files_->remove(segment(old));
  }
}

std::uint64_t LogFolder::id() const {
  const std::string text = files_->read_if_there(id_file()).value_or("");
  std::uint64_t id = 0;
  std::from_chars(text.data(), text.data() + text.size(), id, 16);
  return id;
}

std::uint64_t LogFolder::ensure_id(std::uint64_t random) const {
  if (const std::uint64_t found = id()) return found;
  files_->replace(id_file(), bytes_of(to_hex(random)));
  return random;
}

// A log that was cut back reuses segment numbers, so the first choice of a name may be taken.
LogFolder LogFolder::make_folder_aside(const std::vector<std::uint64_t>& numbers) const {
  const std::string name =
      concat(folder_.string(), "-abandoned-", segment(numbers.front()).stem().string());
  for (int attempt = 1; true; ++attempt) {
    LogFolder aside(*files_, attempt == 1 ? name : concat(name, "-", attempt));
    const std::vector<std::uint64_t> taken = aside.segments();
    if (std::ranges::find_first_of(taken, numbers) != taken.end()) continue;
    files_->make_directories(aside.path());
    return aside;
  }
}

// The newest goes first, so that after a crash the rest goes to the same folder.
void LogFolder::move_to(const LogFolder& aside, const std::vector<std::uint64_t>& numbers) const {
  for (auto each = numbers.rbegin(); each != numbers.rend(); ++each) {
    files_->rename(segment(*each), aside.segment(*each));
  }
  files_->sync_directory(aside.path());
  files_->sync_directory(folder_);
}

void LogFolder::set_aside_before(std::uint64_t number) const {
  std::vector<std::uint64_t> abandoned = segments();
  std::erase_if(abandoned, [&](std::uint64_t each) { return each >= number; });
  if (!abandoned.empty()) move_to(make_folder_aside(abandoned), abandoned);
}

std::optional<Path> LogFolder::cut_back(std::uint64_t number, std::uint64_t end) const {
  std::vector<std::uint64_t> touched = segments();
  std::erase_if(touched, [&](std::uint64_t each) { return each < number; });
  std::optional<Path> location;
  if (!touched.empty()) {
    const LogFolder aside = make_folder_aside(touched);
    location = aside.path();
    if (number > 0) files_->copy(segment(number), aside.segment(number));
    std::erase(touched, number);
    move_to(aside, touched);
  }
  // Until the mark has gone back too, a start sees that segments are missing.
  if (number > 0) {
    const auto kept = files_->reopen(segment(number));
    kept->truncate(end);
    kept->sync();
    mark_newest(number);
  }
  for (const std::uint64_t mark : numbers(".newest")) {
    if (mark != number) files_->remove(file(mark, ".newest"));
  }
  files_->sync_directory(folder_);
  return location;
}

SegmentWriter::SegmentWriter(const LogFolder& folder, const SegmentStart& start, bool syncs)
    : folder_(folder),
      start_(start),
      syncs_(syncs),
      partial_(folder.path() / "next.partial"),
      file_(folder.files().create(partial_)) {
  Signature signature;
  const Bytes bytes = raw(signature);
  file_->write(0, {&bytes, 1});
  allocated_ = end_ = bytes.size();
  append(encode(start), 0);
}

void SegmentWriter::try_out(const LogFolder& folder, const SegmentStart& start) {
  const Path written = SegmentWriter(folder, start, false).partial_;
  folder.files().remove(written);
}

void SegmentWriter::publish(bool durably) {
  FileSystem& files = folder_.files();
  files.rename(partial_, folder_.segment(start_.number));
  if (durably) files.sync_directory(folder_.path());
  file_ = files.reopen(folder_.segment(start_.number));  // For its name in errors.
  is_published_ = true;
  failure_of([&] { folder_.mark_newest(start_.number); });
}

void SegmentWriter::append(const RecordBody& body, std::uint64_t spare,
                           const std::function<void()>& on_certain) {
  Header header{.type = body.type, .settled = syncs_ ? synced_ : end_};
  header.size = body.fields.size();
  for (const Bytes array : body.arrays) header.size += array.size();
  const std::uint64_t size = sizeof header + header.size;
  keep_room(size + spare);
  // While a change is written its caller waits, and so a core is free for the earlier ones.
  if (body.type == RecordType::change && is_published_)
    file_->release_in_background(end_ - end_ % kReleaseBytes);

  const auto write = [this](std::uint64_t offset, Bytes bytes) {
    file_->write(offset, {&bytes, 1});
  };
  const bool is_one_slice = size <= kMostUnsliced;
  const auto slice = Array<std::byte>::uninitialized(
      is_one_slice ? size : std::min(size + kLargestPage, kSliceBytes));
  std::uint64_t offset = end_ + sizeof header;
  std::size_t filled = is_one_slice ? sizeof header : offset % kLargestPage;
  const auto write_slice = [&] {
    const Bytes fresh =
        Bytes(slice.data(), std::exchange(filled, 0)).subspan(offset % kLargestPage);
    write(std::exchange(offset, offset + fresh.size()), fresh);
  };
  RunningChecksum sum;
  const auto add = [&](Bytes left) {
    while (!left.empty()) {
      // So little that the checksum finds it in the CPU's cache.
      const std::size_t count = std::min({left.size(), slice.size() - filled, kLargestPage});
      std::memcpy(&slice[filled], left.data(), count);
      sum.add({&slice[filled], count});
      left = left.subspan(count);
      filled += count;
      if (!is_one_slice && filled == kSliceBytes) write_slice();
    }
  };
  add(bytes_of(body.fields));
  for (const Bytes array : body.arrays) add(array);
  header.body_checksum = sum.finish();
  header.own_checksum = header.checksum_at(end_, start_);
  if (is_one_slice) {
    std::memcpy(slice.data(), &header, sizeof header);
    write(end_, slice);
  } else {
    if (on_certain && file_->keeps_allocated_room()) on_certain();
    // The header goes last. Until then a reader sees a torn tail.
    write_slice();
    write(end_, raw(header));
  }
  end_ += size;
}

void SegmentWriter::keep_room(std::uint64_t spare) {
  constexpr std::uint64_t kMostAhead = std::uint64_t{4} << 20;
  const std::uint64_t needed = end_ + spare;
  if (needed <= allocated_) return;
  const auto extend = [&](std::uint64_t size) {
    file_->allocate(allocated_, size - allocated_);
    allocated_ = size;
  };
  if (failure_of([&] { extend(needed + std::min(needed / 16, kMostAhead)); })) extend(needed);
}

void SegmentWriter::sync() {
  file_->sync();
  synced_ = end_;
}

SegmentReader::SegmentReader(ReadableFiles& files, Path path)
    : files_(files),
      path_(std::move(path)),
      size_(reading(path_, [&] { return files.size(path_); })) {
  reading(path_, [&] {
    Signature signature;
    offset_ = files_.read(path_, 0, raw(signature));
    expect(offset_ == sizeof signature && signature.name == Signature().name,
           "it is not a log of embank");
    // Version 2 only adds to version 1, so one decoder reads both.
    if (signature.version == 0 || signature.version > kLogFormatVersion) {
      throw damaged(path_, "has format version ", signature.version,
                    ", and this release reads up to ", kLogFormatVersion,
                    ": it needs a newer embank");
    }
    const std::optional<Record> first = next();
    expect(first && first->type == RecordType::start,
           "its first record does not match its checksum");
    start_ = decode_start(first->body);
  });
}

std::optional<SegmentReader::Record> SegmentReader::next() {
  Header header;
  if (files_.read(path_, offset_, raw(header)) != sizeof header ||
      !header.is_valid_at(offset_, start_) || header.size > size_ - offset_ - sizeof header) {
    return std::nullopt;
  }
  const auto body = Array<std::byte>::uninitialized(header.size);
  if (files_.read(path_, offset_ + sizeof header, body) != body.size() ||
      checksum(body) != header.body_checksum) {
    return std::nullopt;
  }
  offset_ += sizeof header + header.size;
  return Record{header.type, body};
}

template <class Wanted>
SegmentReader::Rest SegmentReader::search(std::uint64_t from, Wanted wanted) const {
  constexpr std::size_t kWindow = std::size_t{1} << 20;
  std::vector<std::byte> bytes(std::min<std::uint64_t>(kWindow + sizeof(Header), size_ - offset_));
  bool all_zero = true;
  for (std::uint64_t first = from; first < size_; first += kWindow) {
    const std::span window = std::span(bytes).first(files_.read(path_, first, bytes));
    all_zero =
        all_zero && std::ranges::all_of(window, [](std::byte b) { return b == std::byte(); });
    for (std::size_t at = 0; !all_zero && at + sizeof(Header) <= window.size(); at += 8) {
      Header header;
      std::memcpy(&header, &window[at], sizeof header);
      if (header.is_valid_at(first + at, start_) && wanted(header, first + at))
        return Rest::more_records;
    }
  }
  return all_zero ? Rest::nothing : Rest::torn;
}

SegmentReader::Rest SegmentReader::rest() const {
  return search(offset_,
                [&](const Header& header, std::uint64_t) { return header.settled > offset_; });
}

bool SegmentReader::skip_damage() {
  const auto go_to = [&](const Header&, std::uint64_t offset) {
    if (offset + sizeof(Header) > size_) return false;  // The file has grown since it was opened.
    offset_ = offset;
    return true;
  };
  return search(offset_ + 8, go_to) == Rest::more_records;
}

}  // namespace embank
