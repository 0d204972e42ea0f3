#include "tests/support/memory_files.h"

#include <cstring>

#include "core/model/errors.h"

namespace embank::testing {

using Lock = std::lock_guard<std::mutex>;

class MemoryFiles::File final : public WritableFile {
 public:
  File(MemoryFiles& files, Path path, NodePtr node)
      : files_(files), path_(std::move(path)), node_(std::move(node)) {}

  // One that fails has written half.
  void write(std::uint64_t offset, std::span<const Bytes> pieces) override {
    const Lock stalled(files_.write_stall_);
    const Lock lock(files_.mutex_);
    std::string all;
    for (const Bytes piece : pieces)
      all.append(reinterpret_cast<const char*>(piece.data()), piece.size());
    const std::optional<Error> failure =
        failure_of([&] { files_.count(path_, offset + all.size() > node_->bytes.size()); });
    if (failure) all.resize(all.size() / 2);
    node_->bytes.resize(std::max(node_->bytes.size(), offset + all.size()));
    node_->bytes.replace(offset, all.size(), all);
    if (failure) throw Error(*failure);
  }

  void allocate(std::uint64_t offset, std::uint64_t bytes) override {
    const Lock lock(files_.mutex_);
    files_.count(path_, true);
    node_->bytes.resize(std::max(node_->bytes.size(), offset + bytes));
  }

  bool keeps_allocated_room() override { return true; }

  void truncate(std::uint64_t size) override {
    const Lock lock(files_.mutex_);
    files_.count(path_);
    node_->bytes.resize(size);
  }

  bool is_deleted() override {
    const Lock lock(files_.mutex_);
    return node_->is_deleted;
  }

  bool is_at_its_path() override {
    const Lock lock(files_.mutex_);
    return files_.find(path_) == node_;
  }

  void start_sync() override {}

  void sync() override {
    const Lock stalled(files_.stall_);
    const Lock lock(files_.mutex_);
    files_.count(path_);
    ++files_.syncs_;
    node_->synced_bytes = node_->bytes;
  }

 private:
  MemoryFiles& files_;
  Path path_;
  NodePtr node_;
};

MemoryFiles::MemoryFiles() : root_(std::make_shared<Node>(Node{true})) {}

void MemoryFiles::set_fault(Fault fault) {
  const Lock lock(mutex_);
  fault_ = fault;
  operations_ = 0;
}

void MemoryFiles::fill_disk(const Path& directory) {
  const Lock lock(mutex_);
  full_ = directory;
}

bool MemoryFiles::fault_was_met() const {
  const Lock lock(mutex_);
  return fault_.at > 0 && operations_ >= fault_.at;
}

std::size_t MemoryFiles::syncs() const {
  const Lock lock(mutex_);
  return syncs_;
}

void MemoryFiles::count(const Path& path, bool takes_room) {
  if (takes_room && !full_.empty() && path.native().starts_with(full_.native())) {
    throw Error(ErrorKind::out_of_capacity, concat("there is no room for ", path.string()));
  }
  if (fault_.disk_full && !takes_room) return;
  ++operations_;
  if (fault_.at == 0 || operations_ < fault_.at || (operations_ > fault_.at && !fault_.lasts))
    return;
  throw Error(fault_.disk_full ? ErrorKind::out_of_capacity : ErrorKind::unavailable,
              concat("cannot use ", path.string(), ": a planted fault"));
}

MemoryFiles::NodePtr MemoryFiles::find(const Path& path) const {
  NodePtr node = root_;
  for (const Path& name : path.relative_path()) {
    const auto child = node->names.find(name);
    if (child == node->names.end()) return nullptr;
    node = child->second;
  }
  return node;
}

MemoryFiles::NodePtr MemoryFiles::get(const Path& path) const {
  if (NodePtr node = find(path)) return node;
  throw Error(ErrorKind::not_found, concat("there is no ", path.string()));
}

MemoryFiles::NodePtr MemoryFiles::copy(const Node& node) {
  auto twin = std::make_shared<Node>(node);
  std::map<NodePtr, NodePtr> twins;
  for (auto* names : {&twin->names, &twin->synced_names}) {
    for (auto& [name, child] : *names) {
      if (!twins.contains(child)) twins[child] = copy(*child);
      child = twins[child];
    }
  }
  return twin;
}

// A directory is as it was synced, or as it is. A file's sectors are each the one or the other.
MemoryFiles::NodePtr MemoryFiles::survivor(const Node& node, std::mt19937_64* random) {
  constexpr std::size_t kSector = 64;
  const auto lucky = [&] { return random != nullptr && (*random)() % 2 == 0; };
  auto left = std::make_shared<Node>(Node{node.is_directory, node.synced_bytes});
  if (lucky()) left->bytes.resize(node.bytes.size());
  for (std::size_t at = 0; at < std::min(left->bytes.size(), node.bytes.size()); at += kSector) {
    const std::size_t size = std::min({kSector, left->bytes.size() - at, node.bytes.size() - at});
    if (lucky()) left->bytes.replace(at, size, node.bytes, at, size);
  }
  for (const auto& [name, child] : lucky() ? node.names : node.synced_names) {
    left->names[name] = survivor(*child, random);
  }
  left->synced_bytes = left->bytes;
  left->synced_names = left->names;
  return left;
}

std::shared_ptr<MemoryFiles> MemoryFiles::after_kill() const {
  const Lock lock(mutex_);
  auto files = std::make_shared<MemoryFiles>();
  files->root_ = copy(*root_);
  return files;
}

std::shared_ptr<MemoryFiles> MemoryFiles::after_power_loss(std::uint64_t seed) const {
  const Lock lock(mutex_);
  std::mt19937_64 random(seed);
  auto files = std::make_shared<MemoryFiles>();
  files->root_ = survivor(*root_, seed != 0 ? &random : nullptr);
  return files;
}

std::vector<Path> MemoryFiles::all_files() const {
  const Lock lock(mutex_);
  std::vector<Path> files;
  for (std::vector<Path> left{"/"}; !left.empty();) {
    const Path path = left.back();
    left.pop_back();
    if (!get(path)->is_directory) files.push_back(path);
    for (const auto& child : get(path)->names) left.push_back(path / child.first);
  }
  return files;
}

std::string& MemoryFiles::content(const Path& file) {
  return get(file)->bytes;
}

std::uint64_t MemoryFiles::size(const Path& file) {
  const Lock lock(mutex_);
  count(file);
  return get(file)->bytes.size();
}

std::size_t MemoryFiles::read(const Path& file, std::uint64_t offset, std::span<std::byte> out) {
  const Lock lock(mutex_);
  count(file);
  const std::string& bytes = get(file)->bytes;
  if (offset >= bytes.size() || out.empty()) return 0;
  return bytes.copy(reinterpret_cast<char*>(out.data()), out.size(), offset);
}

std::vector<std::string> MemoryFiles::list(const Path& directory) {
  const Lock lock(mutex_);
  count(directory);
  std::vector<std::string> names;
  if (const NodePtr node = find(directory)) {
    for (const auto& child : node->names) names.push_back(child.first);
  }
  return names;
}

std::unique_ptr<WritableFile> MemoryFiles::create(const Path& file) {
  const Lock lock(mutex_);
  count(file, true);
  NodePtr& node = get(file.parent_path())->names[file.filename()];
  if (!node) node = std::make_shared<Node>();
  node->bytes.clear();
  return std::make_unique<File>(*this, file, node);
}

std::unique_ptr<WritableFile> MemoryFiles::reopen(const Path& file) {
  const Lock lock(mutex_);
  count(file);
  return std::make_unique<File>(*this, file, get(file));
}

bool MemoryFiles::make_directory(const Path& directory) {
  const Lock lock(mutex_);
  const bool exists = find(directory) != nullptr;
  count(directory, !exists);
  if (!exists)
    get(directory.parent_path())->names[directory.filename()] = std::make_shared<Node>(Node{true});
  return !exists;
}

void MemoryFiles::rename(const Path& from, const Path& to) {
  const Lock lock(mutex_);
  count(from);
  const NodePtr node = get(from);
  if (find(to) && !get(to)->names.empty()) throw Error(ErrorKind::unavailable, "it is not empty");
  get(from.parent_path())->names.erase(from.filename());
  get(to.parent_path())->names[to.filename()] = node;
}

void MemoryFiles::remove(const Path& path) {
  const Lock lock(mutex_);
  count(path);
  if (!get(path)->names.empty()) throw Error(ErrorKind::unavailable, "it is not empty");
  get(path)->is_deleted = true;
  get(path.parent_path())->names.erase(path.filename());
}

void MemoryFiles::sync_directory(const Path& directory) {
  const Lock lock(mutex_);
  count(directory);
  get(directory)->synced_names = get(directory)->names;
}

}  // namespace embank::testing
