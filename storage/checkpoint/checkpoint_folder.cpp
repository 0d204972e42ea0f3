#include "storage/checkpoint/checkpoint_folder.h"

#include <charconv>
#include <iomanip>
#include <set>

#include "storage/fs/damage.h"

namespace embank {
namespace {

constexpr std::size_t kRestoresToUndo = 3;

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

bool has_id(const std::vector<std::uint64_t>& ids, std::uint64_t id) {
  return std::ranges::find(ids, id) != ids.end();
}

bool is_among(const Checkpoints& checkpoints, const StoredCheckpoint& one) {
  return std::ranges::any_of(checkpoints, [&](const StoredCheckpoint* each) {
    return each->manifest.id == one.manifest.id;
  });
}

std::vector<std::string> tags_of(const Tags& tags, const StoredCheckpoint& checkpoint) {
  std::vector<std::string> own;
  for (const auto& [tag, id] : tags) {
    if (id == checkpoint.manifest.id) own.push_back(tag);
  }
  return own;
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
    if (name == kTagsName) {
      // Damaged tags must keep no store from starting, and no follower from serving.
      damaged_tags_ = failure_of([&] { tags_ = read_tags(files, folder_); });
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

Checkpoints CheckpointFolder::current() const {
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

const Tags& CheckpointFolder::tags() const {
  if (damaged_tags_) throw Error(*damaged_tags_);
  return tags_;
}

bool CheckpointFolder::is_tagged(const StoredCheckpoint& checkpoint) const {
  return !tags_of(tags_, checkpoint).empty();
}

Checkpoints CheckpointFolder::kept(std::size_t keep) const {
  Checkpoints found = current();
  const Checkpoints counted = kept_by_count(found, keep);
  std::erase_if(found, [&](const StoredCheckpoint* each) {
    return !is_among(counted, *each) && !is_tagged(*each);
  });
  return found;
}

Checkpoints CheckpointFolder::lasting() const {
  const Checkpoints saves = newest_saves(current());
  Checkpoints found = listed(SIZE_MAX, ListCheckpoints::Abandoned::kept);
  std::erase_if(found, [&](const StoredCheckpoint* each) {
    return !is_among(saves, *each) && !is_tagged(*each);
  });
  return found;
}

Checkpoints CheckpointFolder::listed(std::size_t keep, ListCheckpoints::Abandoned abandoned) const {
  using Abandoned = ListCheckpoints::Abandoned;
  tags();  // Without them, the list would lack checkpoints.
  const Checkpoints on_history = current();
  Checkpoints found;
  for (const StoredCheckpoint& each : all_) {
    if (abandoned == Abandoned::none || is_among(on_history, each) || is_among(found, each))
      continue;
    const std::uint64_t id = each.manifest.id;
    const bool undoes = std::ranges::any_of(recent_branches(), [&](const AbandonedBranch& branch) {
      return branch.last == id && has_id(branch.disposable, id);
    });
    if (abandoned == Abandoned::every || (abandoned == Abandoned::kept && undoes) ||
        is_tagged(each))
      found.push_back(&each);
  }
  std::ranges::copy(kept(keep), std::back_inserter(found));
  return found;
}

std::vector<CheckpointInfo> CheckpointFolder::describe(const Checkpoints& checkpoints) const {
  const Checkpoints on_history = current();
  const Checkpoints saves = newest_saves(on_history);
  std::vector<CheckpointInfo> described;
  for (const StoredCheckpoint* each : checkpoints) {
    CheckpointInfo& info = described.emplace_back(each->info());
    info.tags = tags_of(tags_, *each);
    info.abandoned = !is_among(on_history, *each);
    info.is_newest_save = is_among(saves, *each);
  }
  return described;
}

std::vector<AbandonedBranch> CheckpointFolder::abandoned() const {
  return note_ ? note_->abandoned : std::vector<AbandonedBranch>();
}

std::span<const AbandonedBranch> CheckpointFolder::recent_branches() const {
  if (!note_) return {};
  return std::span(note_->abandoned).last(std::min(note_->abandoned.size(), kRestoresToUndo));
}

std::span<const AbandonedBranch> CheckpointFolder::old_branches() const {
  if (!note_) return {};
  return std::span(note_->abandoned).first(note_->abandoned.size() - recent_branches().size());
}

std::vector<AbandonedBranch> CheckpointFolder::abandoned_after(const History& next,
                                                               std::size_t keep) const {
  const auto is_off_history = [&](std::uint64_t id) {
    return has(id) && !next.contains(with_id(id)->manifest.stamp());
  };
  std::vector<AbandonedBranch> branches;
  for (AbandonedBranch& branch : abandoned()) {
    std::erase_if(branch.disposable, std::not_fn(is_off_history));
    if (is_off_history(branch.last) || !branch.disposable.empty()) {
      branches.push_back(std::move(branch));
    }
  }
  const Checkpoints on_history = current();
  const Checkpoints counted = kept_by_count(on_history, keep);
  AbandonedBranch latest;
  for (const StoredCheckpoint* each : on_history) {
    const Manifest& manifest = each->manifest;
    if (!is_off_history(manifest.id)) continue;
    latest.last = manifest.id;
    const bool is_users = !manifest.automatic && manifest.purpose != CheckpointPurpose::backup;
    if (!is_users || !is_among(counted, *each)) latest.disposable.push_back(manifest.id);
  }
  if (latest.last != 0) branches.push_back(std::move(latest));
  // An old branch with nothing left to delete needs no record.
  const auto recent = branches.end() - std::ptrdiff_t(std::min(branches.size(), kRestoresToUndo));
  branches.erase(std::remove_if(branches.begin(), recent,
                                [](const auto& branch) { return branch.disposable.empty(); }),
                 recent);
  return branches;
}

const StoredCheckpoint& CheckpointFolder::find_named(const std::string& name) const {
  for (const StoredCheckpoint& each : all_) {
    if (to_hex(each.manifest.id) == name) return each;
  }
  const auto tag = tags().find(name);
  const bool is_tag = tag != tags_.end();
  if (is_tag && has(tag->second)) return *with_id(tag->second);
  const bool may_be_id = name.size() == to_hex(0).size() &&
                         name.find_first_not_of("0123456789abcdef") == std::string::npos;
  if ((is_tag || may_be_id) && !unreadable_.empty()) throw Error(unreadable_.back().error);
  const std::string folder = printable(folder_.string());
  if (is_tag) {
    throw Error(ErrorKind::not_found, concat("the tag ", quote(name), " names the checkpoint ",
                                             to_hex(tag->second), ", which is not in ", folder));
  }
  std::vector<std::string> known;
  known.reserve(tags_.size());
  for (const auto& each : tags_) known.push_back(quote(each.first));
  throw Error(ErrorKind::not_found,
              concat("there is no checkpoint with the tag or id ", quote(name), " in ", folder,
                     known.empty() ? "" : ", which has the tags " + join(known)));
}

const StoredCheckpoint& CheckpointFolder::find(const WhichCheckpoint& which) const {
  if (!which.id.empty()) return find_named(which.id);
  const Checkpoints candidates = current();
  if (!which.version) check_newest_is_readable();
  for (auto each = candidates.rbegin(); each != candidates.rend(); ++each) {
    if (which.version.value_or((*each)->manifest.version) == (*each)->manifest.version)
      return **each;
  }
  for (auto each = unreadable_.rbegin(); each != unreadable_.rend(); ++each) {
    if (!which.version || each->name.ends_with(concat("-v", *which.version)))
      throw Error(each->error);
  }
  for (auto each = all_.rbegin(); each != all_.rend() && !candidates.empty(); ++each) {
    const Manifest& manifest = each->manifest;
    if (manifest.version == which.version && manifest.store == candidates.back()->manifest.store) {
      return *each;
    }
  }
  std::vector<std::string> versions;
  versions.reserve(candidates.size());
  for (const StoredCheckpoint* each : candidates)
    versions.push_back(concat(each->manifest.version));
  throw Error(ErrorKind::not_found,
              concat("there is no checkpoint ",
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
  if (damaged_tags_) texts.emplace_back(damaged_tags_->what());
  return texts;
}

void CheckpointFolder::prune(FileSystem& files, std::size_t keep,
                             std::optional<CheckpointPurpose> only) const {
  const Checkpoints on_history = current();
  std::set<const StoredCheckpoint*> unwanted(on_history.begin(), on_history.end());
  for (const AbandonedBranch& branch : old_branches()) {
    for (const StoredCheckpoint& each : all_) {
      if (has_id(branch.disposable, each.manifest.id)) unwanted.insert(&each);
    }
  }
  for (const StoredCheckpoint* each : listed(keep, ListCheckpoints::Abandoned::kept)) {
    unwanted.erase(each);
  }
  // After a restore the log goes on from this one, which later ones of its version can push out.
  if (note_ && note_->checkpoint && newest_since_restore() == nullptr)
    unwanted.erase(with_id(*note_->checkpoint));
  std::erase_if(unwanted, [&](const StoredCheckpoint* each) {
    return (only && each->manifest.purpose != only) || !is_as_written(files, *each);
  });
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

Tags read_tags(ReadableFiles& files, const Path& folder) {
  const Path file = folder / kTagsName;
  const std::optional<std::string> text = files.read_if_there(file);
  try {
    return text ? parse_tags(file, *text) : Tags();
  } catch (const Error& error) {
    throw Error(error.kind(),
                concat(error.what(), ". Put it back, or delete it and lose the tags"));
  }
}

void write_tags(FileSystem& files, const Path& folder, const Tags& tags) {
  files.replace(folder / kTagsName, bytes_of(to_file_text(tags)));
}

void check_checkpoint_read(const ReadCheckpoint& request) {
  const auto& [directory, file, offset, size] = request;
  if (!is_plain_name(directory) || !is_plain_name(file) || size > ReadCheckpoint::kMostBytes ||
      offset > std::uint64_t{1} << 62 ||
      !(file == kManifestName || file.ends_with(".safetensors"))) {
    throw invalid_argument("only a checkpoint's own files can be read, up to ",
                           format_bytes(ReadCheckpoint::kMostBytes), " at a time");
  }
}

void read_checkpoint_file(ReadableFiles& files, const Path& directory,
                          const ReadCheckpoint& request, CheckpointBytes& reply) {
  reply.file_size = files.size(directory / request.file);
  const auto bytes = Array<std::byte>::uninitialized(request.size);
  reply.bytes = bytes.slice(0, files.read(directory / request.file, request.offset, bytes));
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

std::optional<std::uint64_t> serial_in(const std::string& name) {
  std::uint64_t serial = 0;
  const auto [rest, problem] = std::from_chars(name.data(), name.data() + name.size(), serial);
  if (problem != std::errc() || !std::string_view(rest).starts_with("-v")) return std::nullopt;
  return serial;
}

bool are_files_of_a_data_directory(const std::vector<std::string>& names) {
  return has_name(names, "checkpoints") && has_name(names, "lock") &&
         !are_files_of_a_checkpoint(names);
}

GivenPath::GivenPath(ReadableFiles& files, const Path& given)
    : path(given.filename() == kManifestName ? given.parent_path() : given) {
  const std::vector<std::string> names = files.list(path);
  is_checkpoint = are_files_of_a_checkpoint(names);
  if (are_files_of_a_data_directory(names)) path /= "checkpoints";
}

Path locate_checkpoint(ReadableFiles& files, const Path& path, const WhichCheckpoint& which) {
  const GivenPath given(files, normal_path(path));
  if (!given.is_checkpoint) return CheckpointFolder(files, given.path).find(which).directory;
  if (which.is_newest()) return given.path;
  if (which.matches(info_with_tags(files, StoredCheckpoint::at(files, given.path)))) {
    return given.path;
  }
  throw Error(ErrorKind::not_found,
              concat(printable(given.path.string()), " is not the checkpoint ", which.describe(),
                     ": to choose among several, give their folder"));
}

std::vector<CheckpointInfo> checkpoints_at(ReadableFiles& files, const Path& path) {
  const GivenPath given(files, normal_path(path));
  if (given.is_checkpoint) return {info_with_tags(files, StoredCheckpoint::at(files, given.path))};
  const CheckpointFolder folder(files, given.path);
  folder.find({});  // This throws if there is none, or if the newest cannot be read.
  return folder.describe(folder.listed(SIZE_MAX, ListCheckpoints::Abandoned::kept));
}

CheckpointInfo info_with_tags(ReadableFiles& files, const StoredCheckpoint& checkpoint) {
  CheckpointInfo info = checkpoint.info();
  const Path folder = checkpoint.directory.parent_path();
  failure_of([&] { info.tags = tags_of(read_tags(files, folder), checkpoint); });
  return info;
}

}  // namespace embank
