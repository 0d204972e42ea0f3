#include "storage/checkpoint/tensor_file.h"

#include <nlohmann/json.hpp>

#include "base/assert.h"
#include "base/running_checksum.h"
#include "core/specs/options.h"
#include "storage/fs/damage.h"

namespace embank {
namespace {

constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);
constexpr std::uint64_t kMostHeaderBytes = 100'000'000;  // As in the safetensors library.
// Write-out is started only this often, or each write would wait for the last one's page. A smaller
// file stays in the page cache, where a follower finds it. A larger one gives its pages back as it
// goes: see storage/fs/write_behind.h.
constexpr std::uint64_t kWriteOutBytes = std::uint64_t{4} << 20;
const std::string kChecksumPrefix = "xxh3:";

std::uint64_t natural(const nlohmann::json& number) {
  expect(number.is_number_unsigned(), "a tensor's shape or offset is not a whole number");
  return number;
}

}  // namespace

TensorFileWriter::TensorFileWriter(FileSystem& files, Path path, Labels labels, std::size_t groups,
                                   std::size_t tensors, std::size_t rank)
    : files_(files), path_(std::move(path)), labels_(std::move(labels)), groups_left_(groups) {
  constexpr std::size_t kPerTensor = 192;
  constexpr std::size_t kPerAxis = 16;
  const std::size_t most = kLengthBytes + 32 + nlohmann::json(labels_).dump().size() +
                           groups * (tensors + 1) * (kPerTensor + rank * kPerAxis);
  header_bytes_ = (most + 63) / 64 * 64;
  files_.create(path_);
}

void TensorFileWriter::add(const std::vector<Tensor>& group) {
  const std::uint64_t start = data_bytes_;
  std::vector<Bytes> pieces;
  const auto append = [&](const Tensor& tensor) {
    const std::uint64_t end = data_bytes_ + tensor.bytes.size();
    entries_.emplace_back(tensor.name, TensorEntry{tensor.dtype, tensor.shape, data_bytes_, end,
                                                   checksum(tensor.bytes)});
    pieces.push_back(tensor.bytes);
    data_bytes_ = end;
  };
  // The format allows no gaps, so a tensor of zeros aligns each group.
  static constexpr std::array<std::byte, 8> kZeros{};
  if (const std::size_t gap = (8 - data_bytes_ % 8) % 8; gap > 0) {
    append({concat("padding.", entries_.size()), "U8", {gap}, {kZeros.data(), gap}});
  }
  for (const Tensor& tensor : group) append(tensor);
  --groups_left_;
  const auto file = files_.reopen(path_);
  file->write(header_bytes_ + start, pieces);
  if (start / kWriteOutBytes == data_bytes_ / kWriteOutBytes) return;
  file->start_sync();
  constexpr std::uint64_t kUnderway = 3 * kWriteOutBytes;
  if (data_bytes_ > kUnderway) file->release(data_bytes_ - kUnderway);
}

FileRecord TensorFileWriter::finish() {
  nlohmann::json header;
  for (const auto& [name, entry] : entries_) {
    labels_[kChecksumPrefix + name] = to_hex(entry.checksum);
    header[name] = {
        {"dtype", entry.dtype}, {"shape", entry.shape}, {"data_offsets", {entry.begin, entry.end}}};
  }
  header["__metadata__"] = labels_;
  const std::uint64_t length = header_bytes_ - kLengthBytes;
  std::string text =
      std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + header.dump();
  EMBANK_ASSERT(text.size() <= header_bytes_);
  text.resize(header_bytes_, ' ');
  const Bytes bytes = bytes_of(text);
  const auto file = files_.reopen(path_);
  file->write(0, {&bytes, 1});
  data_bytes_ < kWriteOutBytes ? file->start_sync() : file->release(header_bytes_ + data_bytes_);
  return {path_.filename(), header_bytes_ + data_bytes_, checksum(bytes)};
}

void check_size(ReadableFiles& files, const Path& directory, const FileRecord& record) {
  const Path path = directory / record.name;
  const std::uint64_t size = reading(path, [&] { return files.size(path); });
  if (size == record.size) return;
  throw damaged(path, "has ", size, " bytes, but its manifest says ", record.size);
}

TensorFile::TensorFile(ReadableFiles& files, const Path& directory, const FileRecord& record,
                       const Labels& labels)
    : files_(files), path_(directory / record.name) {
  check_size(files, directory, record);
  reading(path_, [&] {
    std::uint64_t length = 0;
    files.read(path_, 0, std::as_writable_bytes(std::span(&length, 1)));
    expect(length <= kMostHeaderBytes && kLengthBytes + length <= record.size,
           "it is not a safetensors file");
    std::string text(data_start_ = kLengthBytes + length, '\0');
    files.read(path_, 0, std::as_writable_bytes(std::span(text)));
    const bool intact = checksum(bytes_of(text)) == record.checksum;
    const std::string_view json = std::string_view(text).substr(kLengthBytes);
    // Copying or comparing JSON recurses.
    const bool shallow = !is_nested_too_deeply(json);
    expect(shallow || !intact, "its header is nested too deeply");
    auto header = shallow ? nlohmann::json::parse(json, nullptr, intact) : nlohmann::json();
    // The labels are read even if the checksum fails, so that the error can say whose file this is.
    const bool labelled = header.is_object() && header.contains("__metadata__");
    const nlohmann::json own = labelled ? header["__metadata__"] : nlohmann::json::object();
    for (const auto& [key, wanted] : labels) {
      if (!own.contains(key) || own[key] == wanted) continue;
      throw damaged(path_, "does not belong here: its ", key, " is ",
                    printable(own[key].get<std::string>()), ", not ", wanted);
    }
    expect(intact, "its header does not match the manifest's checksum");
    header.erase("__metadata__");
    for (const auto& item : header.items()) {
      const nlohmann::json& offsets = item.value().at("data_offsets");
      const std::string digits = own.at(kChecksumPrefix + item.key());
      TensorEntry& entry = entries_[item.key()];
      entry.dtype = item.value().at("dtype");
      for (const auto& extent : item.value().at("shape")) entry.shape.push_back(natural(extent));
      entry.begin = natural(offsets.at(0));
      entry.end = natural(offsets.at(1));
      entry.checksum = std::stoull(digits, {}, 16);
      expect(entry.begin <= entry.end && entry.end <= record.size - data_start_,
             "a tensor lies outside it");
    }
  });
}

void TensorFile::verify(std::size_t piece_bytes,
                        const std::function<void(std::size_t)>& advance) const {
  std::multimap<std::pair<std::uint64_t, std::uint64_t>, const std::string*> in_order;
  std::uint64_t data_bytes = 0;
  for (const auto& [name, entry] : entries_) {
    in_order.emplace(std::pair(entry.begin, entry.end), &name);
    data_bytes = std::max(data_bytes, entry.end);
  }
  const auto buffer =
      Array<std::byte>::uninitialized(std::min<std::uint64_t>(piece_bytes, data_bytes));
  // The buffer holds the data from `start` to `end`.
  std::uint64_t start = 0;
  std::uint64_t end = 0;
  const auto fill_from = [&](std::uint64_t offset) {
    const std::size_t size = std::min<std::uint64_t>(buffer.size(), data_bytes - offset);
    reading(path_, [&] {
      expect(files_.read(path_, data_start_ + offset, {buffer.data(), size}) == size,
             "it was cut short while it was being read");
    });
    start = offset;
    end = offset + size;
    advance(size);
  };
  RunningChecksum sum;
  for (const auto& [range, name] : in_order) {
    for (std::uint64_t offset = range.first; offset < range.second;) {
      if (offset < start || offset >= end) fill_from(offset);
      const std::size_t size = std::min(range.second, end) - offset;
      sum.add({buffer.data() + (offset - start), size});
      offset += size;
    }
    if (sum.finish() == entries_.at(*name).checksum) continue;
    throw damaged(path_, "is damaged: tensor ", quote(*name), " does not match its checksum");
  }
}

Array<std::byte> TensorFile::read(const std::string& name) const {
  return reading(path_, [&] {
    const TensorEntry& entry = entries_.at(name);
    auto bytes = Array<std::byte>::uninitialized(entry.end - entry.begin);
    if (files_.read(path_, data_start_ + entry.begin, bytes) != bytes.size() ||
        checksum(bytes) != entry.checksum) {
      throw invalid_argument("tensor ", quote(name), " does not match its checksum");
    }
    return bytes;
  });
}

void TensorFile::check_layout(const std::string& name, std::string_view dtype, const Shape& shape,
                              std::size_t item_bytes) const {
  std::uint64_t bytes = item_bytes;
  for (const std::uint64_t extent : shape) bytes *= extent;
  const auto found = entries_.find(name);
  if (found != entries_.end() && found->second.dtype == dtype && found->second.shape == shape &&
      found->second.end - found->second.begin == bytes) {
    return;
  }
  throw damaged(path_, "has no tensor ", quote(name), " of ", dtype, " ", format_shape(shape));
}

}  // namespace embank
