#include "storage/checkpoint/checkpoint_folder.h"

#include <charconv>
#include <iomanip>
#include <set>

#include "storage/fs/damage.h"

namespace embank {
namespace {

std::optional<std::uint64_t> serial_in(const std::string& name) {
  std::uint64_t serial = 0;
  const auto [rest, problem] = std::from_chars(name.data(), name.data() + name.size(), serial);
  if (problem != std::errc() || !std::string_view(rest).starts_with("-v")) return std::nullopt;
  return serial;
}

// A checkpoint that a user has renamed, moved behind a link or added files to is never pruned.
bool is_as_written(FileSystem& files, const StoredCheckpoint& checkpoint) {
  const Manifest& manifest = checkpoint.manifest;
  std::set<std::string> own{kManifestName};
  for (const FileRecord& file : manifest.files()) own.insert(file.name);
  return checkpoint.directory.filename() ==
             CheckpointFolder::directory_name(manifest.serial, manifest.version) &&
         !files.is_link(checkpoint.directory) &&
         std::ranges::includes(own, files.list(checkpoint.directory));
}

}  // namespace

std::string CheckpointFolder::directory_name(std::uint64_t serial, Version version) {
  return concat(std::setfill('0'), std::setw(6), serial, "-v", version);
}

std::string CheckpointFolder::member_directory_name(std::uint64_t id, Version version,
                                                    NodeNumber node) {
  return concat(directory_name(0, version), "-", to_hex(id), "-node", node, kPartial);
}

CheckpointFolder::CheckpointFolder(ReadableFiles& files, Path folder, StoreIdentity store,
                                   ManifestCache* cache, std::uint64_t first_serial)
    : folder_(std::move(folder)) {
  for (const std::string& name : files.list(folder_)) {
    const Path path = folder_ / name;
    if (name == kRestoreNoteName) {
      note_ = parse_restore_note(path, reading(path, [&] { return files.read_all(path); }));
      last_serial_ = std::max(last_serial_, note_->last_serial);
      continue;
    }
    const std::optional<std::uint64_t> serial = serial_in(name);
    if (serial && *serial < first_serial) continue;
    // A checkpoint may have been renamed. What cannot be listed, such as lost+found, is not one.
    bool is_checkpoint = serial.has_value();
    if (!serial) failure_of([&] { is_checkpoint = has_name(files.list(path), kManifestName); });
    if (name.ends_with(kPartial) || !is_checkpoint) continue;
    last_serial_ = std::max(last_serial_, serial.value_or(0));
    try {
      const StoredCheckpoint& found = all_.emplace_back(StoredCheckpoint::at(files, path, cache));
      if (serial && found.manifest.serial != *serial) {
        all_.pop_back();
        throw damaged(path / kManifestName, "is of another checkpoint");
      }
      last_serial_ = std::max(last_serial_, found.manifest.serial);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::corrupt_checkpoint) throw;
      // A checkpoint that the store has just pruned is not damaged.
      if (has_name(files.list(folder_), name))
        unreadable_.push_back({serial.value_or(0), name, error});
    }
  }
  std::ranges::stable_sort(all_, {}, [](const auto& each) { return each.manifest.serial; });
  set_foreign_aside(std::move(store));
}

void CheckpointFolder::set_foreign_aside(StoreIdentity store) {
  // A store takes on the identity of a checkpoint that is copied in.
  for (const StoredCheckpoint& each : all_) {
    if (note_ && each.manifest.id == note_->checkpoint)
      store = {each.manifest.store, each.directory};
  }
  std::erase_if(all_, [&](const StoredCheckpoint& each) {
    const bool from_before = note_ && each.manifest.serial <= note_->last_serial;
    if (store.id == 0 || each.manifest.store == store.id || from_before) return false;
    unreadable_.push_back({0, each.directory.filename(),
                           damaged(each.directory / kManifestName, "is of another store than ",
                                   printable(store.known_from))});
    return true;
  });
}

const StoredCheckpoint* CheckpointFolder::newest_since_restore() const {
  if (all_.empty() || (note_ && all_.back().manifest.serial <= note_->last_serial)) return nullptr;
  return &all_.back();
}

std::vector<const StoredCheckpoint*> CheckpointFolder::current() const {
  const StoredCheckpoint* const newest = newest_since_restore();
  const History history = newest != nullptr ? newest->manifest.history
                          : note_           ? note_->history
                                            : History();
  std::vector<const StoredCheckpoint*> found;
  for (const StoredCheckpoint& each : all_) {
    const bool copy = !found.empty() && found.back()->manifest.id == each.manifest.id;
    if (!copy && history.contains(each.manifest.stamp())) found.push_back(&each);
  }
  return found;
}

void CheckpointFolder::check_newest_is_readable() const {
  const StoredCheckpoint* const newest = newest_since_restore();
  const std::uint64_t known = newest != nullptr ? newest->manifest.serial
                              : note_           ? note_->last_serial
                                                : 0;
  for (const Unreadable& each : unreadable_) {
    if (each.serial > known || all_.empty()) throw Error(each.error);
  }
}

CheckpointFolder::Origin CheckpointFolder::origin() const {
  check_newest_is_readable();
  if (const StoredCheckpoint* const newest = newest_since_restore()) {
    return {newest, newest->manifest.history, newest->manifest.log_segment, newest->manifest.id};
  }
  if (!note_) return {};
  const std::uint64_t key = note_->history.current();
  if (!note_->checkpoint) return {nullptr, note_->history, note_->log_segment, key};
  if (has(*note_->checkpoint))
    return {with_id(*note_->checkpoint), note_->history, note_->log_segment, key};
  if (!unreadable_.empty()) throw Error(unreadable_.back().error);
  const Error gone =
      damaged(folder_ / kRestoreNoteName, "says that the store went on from checkpoint ",
              to_hex(*note_->checkpoint), ", which is not there");
  const std::vector<const StoredCheckpoint*> earlier = current();
  if (earlier.empty()) {
    throw Error(gone.kind(), concat(gone.what(), ". Put it back, or move the folder aside"));
  }
  const Manifest& instead = earlier.back()->manifest;
  return {earlier.back(), instead.history, instead.log_segment, instead.id,
          concat(gone.what(), ", so it takes that of version ", instead.version)};
}

std::vector<const StoredCheckpoint*> CheckpointFolder::kept(std::size_t keep) const {
  std::vector<const StoredCheckpoint*> found = current();
  std::array<std::size_t, 2> left{};
  for (const StoredCheckpoint* each : found) ++left.at(each->manifest.automatic ? 1 : 0);
  std::vector<const StoredCheckpoint*> newest;
  for (const StoredCheckpoint* each : found) {
    if (left.at(each->manifest.automatic ? 1 : 0)-- <= keep) newest.push_back(each);
  }
  return newest;
}

const StoredCheckpoint& CheckpointFolder::find(const WhichCheckpoint& which) const {
  for (const StoredCheckpoint& each : all_) {
    if (to_hex(each.manifest.id) == which.id) return each;
  }
  const std::vector<const StoredCheckpoint*> candidates = current();
  if (which.id.empty() && !which.version) check_newest_is_readable();
  for (auto each = candidates.rbegin(); which.id.empty() && each != candidates.rend(); ++each) {
    if (which.version.value_or((*each)->manifest.version) == (*each)->manifest.version)
      return **each;
  }
  for (auto each = unreadable_.rbegin(); each != unreadable_.rend(); ++each) {
    if (!which.version || each->name.ends_with(concat("-v", *which.version)))
      throw Error(each->error);
  }
  std::vector<std::string> versions;
  versions.reserve(candidates.size());
  for (const StoredCheckpoint* each : candidates)
    versions.push_back(concat(each->manifest.version));
  throw Error(ErrorKind::not_found,
              concat("there is no checkpoint ", which.id.empty() ? "" : quote(which.id) + " ",
                     which.version ? concat("of version ", *which.version, " ") : "", "in ",
                     printable(folder_.string()),
                     versions.empty() ? "" : ", which has versions " + join(versions)));
}

std::optional<std::string> CheckpointFolder::newest_name() const {
  std::optional<std::string> name;
  std::uint64_t highest = note_ ? note_->last_serial : 0;
  if (const StoredCheckpoint* const newest = newest_since_restore()) {
    name = newest->directory.filename();
    highest = newest->manifest.serial;
  }
  for (const Unreadable& each : unreadable_) {
    if (each.serial > highest) std::tie(highest, name) = std::tie(each.serial, each.name);
  }
  if (name || !note_ || !note_->checkpoint) return name;
  if (has(*note_->checkpoint)) return with_id(*note_->checkpoint)->directory.filename();
  // Without its manifest, the one that was restored cannot be told from others that have none.
  for (const Unreadable& each : unreadable_) {
    if (each.serial > 0) name = each.name;
  }
  return name;
}

const StoredCheckpoint* CheckpointFolder::with_id(std::uint64_t id) const {
  const auto found = std::ranges::find(all_, id, [](const auto& each) { return each.manifest.id; });
  return found != all_.end() ? &*found : nullptr;
}

std::vector<std::string> CheckpointFolder::problems() const {
  std::vector<std::string> texts;
  texts.reserve(unreadable_.size());
  for (const Unreadable& each : unreadable_) texts.emplace_back(each.error.what());
  return texts;
}

void CheckpointFolder::prune(FileSystem& files, std::size_t keep) const {
  std::set<const StoredCheckpoint*> unwanted;
  for (const StoredCheckpoint* each : current()) {
    if (is_as_written(files, *each)) unwanted.insert(each);
  }
  for (const StoredCheckpoint* each : kept(keep)) unwanted.erase(each);
  std::set<std::uint64_t> needed;
  for (auto each = all_.rbegin(); each != all_.rend(); ++each) {
    const bool may_go = unwanted.contains(&*each) && !needed.contains(each->manifest.id);
    if (const auto claim = may_go ? files.claim(each->directory / kManifestName) : nullptr) {
      // A crash must not leave half of it under its name, or bring it back without its parent.
      files.rename(each->directory, each->directory.string() + kPartial);
      files.sync_directory(folder_);
    } else if (each->manifest.parent) {
      needed.insert(each->manifest.parent->id);
    }
  }
  clear_partial(files, folder_);
}

void CheckpointFolder::clear_partial(FileSystem& files, const Path& folder, std::uint64_t spared) {
  for (const std::string& name : files.list(folder)) {
    if (!serial_in(name) || !name.ends_with(kPartial) || files.is_link(folder / name)) continue;
    if (spared != 0 && name.find(to_hex(spared)) != std::string::npos) continue;
    failure_of([&] { files.remove_directory(folder / name); });
  }
}

void add_extra(FileSystem& files, const Path& partial, Manifest& manifest, const Extra& extra) {
  if (extra.empty()) return;
  TensorFileWriter file(files, partial / "extra.safetensors", manifest.labels(), extra.size(), 1,
                        1);
  for (const auto& [name, bytes] : extra) {
    file.add({{concat(manifest.extra_names.size()), "U8", {bytes.size()}, bytes}});
    manifest.extra_names.push_back(name);
  }
  manifest.extra_file = file.finish();
}

StoredCheckpoint publish_checkpoint(FileSystem& files, const Path& directory,
                                    const Manifest& manifest) {
  const Path partial = directory.string() + kPartial;
  const std::string text = to_file_text(manifest);
  // What a reader would refuse, such as partitions that are not covered once, is not published.
  parse_manifest(partial / kManifestName, text);
  const Bytes bytes = bytes_of(text);
  const auto file = files.create(partial / kManifestName);
  file->write(0, {&bytes, 1});
  file->sync();
  files.sync_directory(partial);
  files.rename(partial, directory);
  files.sync_directory(directory.parent_path());
  return {directory, manifest, text.size()};
}

bool are_files_of_a_checkpoint(const std::vector<std::string>& names) {
  const auto is_tensor_file = [](const std::string& name) {
    return name.ends_with(".safetensors");
  };
  const auto holds_checkpoints = [](const std::string& name) {
    return name == "checkpoints" || serial_in(name).has_value();
  };
  return has_name(names, kManifestName) || (std::ranges::any_of(names, is_tensor_file) &&
                                            std::ranges::none_of(names, holds_checkpoints));
}

Path locate_checkpoint(ReadableFiles& files, const Path& path) {
  Path location = normal_path(path);
  if (location.filename() == kManifestName) location = location.parent_path();
  const std::vector<std::string> names = files.list(location);
  if (are_files_of_a_checkpoint(names)) return location;
  if (has_name(names, "checkpoints") && has_name(names, "lock")) location /= "checkpoints";
  return CheckpointFolder(files, location).find({}).directory;
}

}  // namespace embank
