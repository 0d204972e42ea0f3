#include "tests/fuzz/archive.h"

#include "tests/fuzz/mutations.h"

namespace embank::fuzz {

Archive Archive::unpack(std::string_view input) {
  if (input.empty()) return {};
  Archive archive{static_cast<std::uint8_t>(input[0])};
  for (input.remove_prefix(1); input.starts_with('/');) {
    const std::string_view path = input.substr(0, input.find('\n'));
    const std::size_t start = path.size() + 1 + sizeof(std::uint64_t);
    const std::uint64_t size = word_at(input, path.size() + 1);
    if (start > input.size() || size > input.size() - start) break;
    archive.files.emplace(path, input.substr(start, size));
    input.remove_prefix(start + size);
  }
  return archive;
}

Archive Archive::of(testing::MemoryFiles& files) {
  Archive archive;
  for (const Path& path : files.all_files()) archive.files[path] = files.content(path);
  return archive;
}

Archive Archive::of_real_folder(const Path& folder) {
  Archive archive;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (!entry.is_regular_file()) continue;
    archive.files["/" / entry.path().lexically_relative(folder)] =
        local_file_system()->read_all(entry.path());
  }
  return archive;
}

std::string Archive::pack() const {
  std::string input(1, static_cast<char>(variant));
  for (const auto& [path, bytes] : files) {
    input.append(path).append("\n").append(word_bytes(bytes.size())).append(bytes);
  }
  return input;
}

std::shared_ptr<testing::MemoryFiles> Archive::in_memory() const {
  auto memory = std::make_shared<testing::MemoryFiles>();
  for (const auto& [path, bytes] : files) {
    memory->make_directories(Path(path).parent_path());
    memory->create(path);
    memory->content(path) = bytes;
  }
  return memory;
}

void Archive::mutate_layout(Dice& dice) {
  if (files.empty() || dice.one_in(2)) {
    variant ^= 1U << dice.below(8);
    return;
  }
  auto [path, bytes] = dice.pick(files);
  if (dice.one_in(3)) return void(files.erase(path));
  if (dice.one_in(2)) return dice.pick(files).second.swap(bytes);

  // A checkpoint is renamed whole.
  const std::size_t first = path.find("/0") + 1;
  if (first == 0) return;
  const std::size_t end = std::min(path.find_first_not_of("0123456789", first), path.size());
  std::string number = concat(awkward_number(path[end - 1] - '0', dice));
  number.insert(0, end - first - std::min(number.size(), end - first), '0');
  for (auto& [other, content] : std::exchange(files, {})) {
    const bool moves = other.starts_with(path.substr(0, end));
    files[moves ? path.substr(0, first) + number + other.substr(end) : other] = std::move(content);
  }
}

}  // namespace embank::fuzz
