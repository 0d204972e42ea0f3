#include "tests/fuzz/sealing.h"

#include "storage/checkpoint/manifest.h"
#include "tests/fuzz/mutations.h"

namespace embank::fuzz {
namespace {

void set_tensor_checksums(Json& header, std::string_view data) {
  Json labels = header.at("__metadata__");
  labels.erase("epoch");
  labels.erase("version");
  for (const auto& item : header.items()) {
    failure_of([&] {
      const Json& offsets = item.value().at("data_offsets");
      const std::uint64_t begin = as_count(offsets.at(0), 0, data.size());
      const std::uint64_t end = as_count(offsets.at(1), begin, data.size());
      labels["xxh3:" + item.key()] = to_hex(checksum(bytes_of(data.substr(begin, end - begin))));
    });
  }
  header["__metadata__"] = labels;
}

void set_file_record(Json& json, const FileRecord& record) {
  if (!json.is_structured()) return;
  if (json.contains("xxh3") && json.value("name", Json()) == record.name) {
    json["size"] = record.size;
    json["xxh3"] = to_hex(record.checksum);
  }
  for (Json& child : json) set_file_record(child, record);
}

}  // namespace

void reseal_json(std::string& text) {
  const std::string ending = "\"\n}\n";
  const std::size_t sealed_bytes = to_hex(0).size() + ending.size();
  if (text.size() < sealed_bytes) return;
  text.resize(text.size() - sealed_bytes);
  text += to_hex(checksum(bytes_of(text))) + ending;
}

void reseal_tensor_file(Archive& archive, const std::string& path) {
  constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);
  std::string& file = archive.files.at(path);
  if (file.size() < kLengthBytes || word_at(file, 0) > file.size() - kLengthBytes) return;
  std::string text = file.substr(kLengthBytes, word_at(file, 0));
  const std::string data = file.substr(kLengthBytes + text.size());
  failure_of([&] {
    Json header = parse_long_json(text);
    set_tensor_checksums(header, data);
    text = to_text(header);
  });
  text.insert(0, word_bytes(text.size()));
  file = text + data;

  failure_of([&] {
    std::string& manifest = archive.files.at(Path(path).replace_filename(kManifestName));
    Json json = parse_long_json(manifest);
    set_file_record(json, {Path(path).filename(), file.size(), checksum(bytes_of(text))});
    manifest = to_text(json, 0) + "\n";
    reseal_json(manifest);
  });
}

}  // namespace embank::fuzz
