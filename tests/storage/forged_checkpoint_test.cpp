// Files of a checkpoint that match their checksums, and that no store wrote.
#include "core/specs/spec_json.h"
#include "storage/checkpoint/manifest.h"
#include "tests/support/checks.h"
#include "tests/support/memory_files.h"

namespace embank::testing {
namespace {

Manifest parse_edited_manifest(const std::string& from, const std::string& to) {
  Manifest manifest{.serial = 2, .version = 9, .history = History{{Epoch{1}}}, .last_table_id = 1};
  StoredTable& table = manifest.tables.emplace_back();
  table.id = 1;
  table.spec = parse_spec("t", R"({"dim": 1, "shards": 1})");
  table.steps = 3;
  table.recent_steps = StepHistory({{2, 2, 3}}, 0);
  table.shards.push_back({0, kPartitions, 5, 0, {FileRecord{"rows", 800}}});

  std::string text = to_file_text(manifest);
  text.replace(text.find(from), from.size(), to);
  const std::size_t digits = text.rfind('"') - to_hex(0).size();
  text.replace(digits, to_hex(0).size(), to_hex(checksum(bytes_of(text).first(digits))));
  return parse_manifest("/manifest.json", text);
}

TEST_CASE("a manifest's numbers must be whole, and such that a store can have written them") {
  CHECK(parse_edited_manifest("\"rows\": 5", "\"rows\": 100").tables.at(0).rows() == 100);
  for (const auto& edit : std::vector<std::array<std::string, 2>>{
           {"\"serial\": 2", "\"serial\": 1e300"},
           {"\"serial\": 2", "\"serial\": 18446744073709551615"},
           {"\"version\": 9", "\"version\": -1"},
           {"\"last_table_id\": 1", "\"last_table_id\": 18446744073709551615"},
           {"\"clock\": 0", "\"clock\": 13835058055282163713"},
           {"4096", "4294971392"},
           {"\"rows\": 5", "\"rows\": 4000000000"},
           {"2+2x3", "2+0x3"},
           {"2+2x3", "2+2x0"},
           {"2+2x3", "2+2x3 6+0x1"},
           {"2+2x3", "2+2x5"},
           {"2+2x3", "2+9223372036854775808x3"}}) {
    INFO(edit[1]);
    check_refused(ErrorKind::corrupt_checkpoint, "/manifest.json is damaged",
                  [&] { parse_edited_manifest(edit[0], edit[1]); });
  }
}

void open_tensor_file(std::string header, bool intact) {
  const std::uint64_t length = header.size();
  header.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
  MemoryFiles files;
  files.create("/file");
  files.content("/file") = header;
  const FileRecord record{"file", header.size(), intact ? checksum(bytes_of(header)) : 0};
  const TensorFile file(files, "/", record, {});
}

TEST_CASE("a tensor file's header cannot overflow the stack or a number") {
  constexpr std::size_t kDepth = 200'000;
  const std::string deep =
      R"({"__metadata__":)" + std::string(kDepth, '[') + std::string(kDepth, ']') + "}";
  check_refused(ErrorKind::corrupt_checkpoint, "nested", [&] { open_tensor_file(deep, true); });
  check_refused(ErrorKind::corrupt_checkpoint, "checksum", [&] { open_tensor_file(deep, false); });
  check_refused(ErrorKind::corrupt_checkpoint, "whole number", [] {
    open_tensor_file(R"({"__metadata__": {"xxh3:0": "0"},
                         "0": {"dtype": "U8", "shape": [1e300], "data_offsets": [0, 0]}})",
                     true);
  });
}

}  // namespace
}  // namespace embank::testing
