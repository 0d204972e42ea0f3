#include "node/serving/followed_folder.h"

#include <charconv>

#include "core/model/errors.h"
#include "storage/checkpoint/checkpoint_folder.h"

namespace embank {
namespace {

// An undo checkpoint is the newest only until its restore is recorded. If it stays so for longer
// than this, the restore has failed, and the checkpoint is the store's state after all.
constexpr auto kTimeToRecordRestore = std::chrono::seconds(10);

bool is_about_to_be_abandoned(const CheckpointFolder& folder, FollowedFolder::SeenUndo& seen) {
  const CheckpointFolder::Origin origin = folder.origin();
  if (origin.checkpoint == nullptr || origin.is_restore()) return false;
  const Manifest& manifest = origin.checkpoint->manifest;
  if (manifest.purpose != CheckpointPurpose::undo) return false;
  // The manifest's own time is that of its beginning, on another machine's clock.
  if (seen.id != manifest.id) seen = {manifest.id, Clock::now()};
  return Clock::now() < seen.since + kTimeToRecordRestore;
}

// Reads the version from the directory's name, for a checkpoint whose manifest cannot be read.
std::optional<Version> version_with_serial(const std::vector<std::string>& names,
                                           std::uint64_t serial) {
  std::string prefix = CheckpointFolder::directory_name(serial, 0);
  prefix.pop_back();
  for (const std::string& name : names) {
    if (!name.starts_with(prefix)) continue;
    Version version = 0;
    std::from_chars(name.data() + prefix.size(), name.data() + name.size(), version);
    return version;
  }
  return std::nullopt;
}

Survey survey_folder(ReadableFiles& files, const Path& path, FollowedFolder::SeenUndo& undo,
                     std::uint64_t store, std::uint64_t first_serial = 0) {
  Survey found;
  CheckpointFolder folder(files, path, {}, nullptr, first_serial);
  const Checkpoints of_any = folder.current();
  if (store != 0 && !of_any.empty() && of_any.back()->manifest.store != store) {
    CheckpointFolder own(files, path, {store, "the one that is served"}, nullptr, first_serial);
    const Checkpoints kept = own.current();
    if (!kept.empty() && kept.back()->manifest.store == store) {
      found.problem = concat(printable((of_any.back()->directory / kManifestName).string()),
                             " is of another store than the one that is served");
      folder = std::move(own);
    }
  }
  Checkpoints on_history = folder.current();
  failure_of([&] {
    if (is_about_to_be_abandoned(folder, undo)) on_history.pop_back();
  });
  for (const StoredCheckpoint* each : on_history) {
    found.checkpoints.push_back(*each);
    found.newest_version = each->manifest.version;
  }
  found.remarks = folder.problems();
  if (const auto failure = failure_of([&] { found.history = folder.origin().history; })) {
    found.problem = failure->what();
    found.newest_version =
        version_with_serial(files.list(path), folder.last_serial()).value_or(found.newest_version);
  } else if (found.checkpoints.empty()) {
    found.problem = "there is no checkpoint in " + printable(path.string());
  }
  return found;
}

// Leaves out the checkpoints before the served one if it can, since parsing manifests takes long.
Survey survey_since(ReadableFiles& files, const Path& folder, FollowedFolder::SeenUndo& undo,
                    const ServedVersion& served) {
  const Survey quick = survey_folder(files, folder, undo, served.store, served.serial);
  const bool goes_on = quick.problem.empty() && quick.history->contains(served.lineage.stamp());
  return goes_on ? quick : survey_folder(files, folder, undo, served.store);
}

}  // namespace

const StoredCheckpoint* Survey::find(std::uint64_t id) const {
  for (const StoredCheckpoint& each : checkpoints) {
    if (each.manifest.id == id) return &each;
  }
  return nullptr;
}

FollowedFolder::FollowedFolder(ReadableFiles& files, const Path& path)
    : files_(files), path_(normal_path(path)) {
  if (path_.filename() == kManifestName) path_ = path_.parent_path();
}

Path FollowedFolder::directory() const {
  const std::vector<std::string> names = files_.list(path_);
  const bool is_data_dir = has_name(names, "checkpoints") && !are_files_of_a_checkpoint(names);
  return is_data_dir ? path_ / "checkpoints" : path_;
}

std::string FollowedFolder::fingerprint() const {
  std::string text;
  const std::optional<Error> failure = failure_of([&] {
    const Path folder = directory();
    text = std::filesystem::weakly_canonical(folder);  // A link may move between equal names.
    for (const std::string& name : files_.list(folder)) {
      if (!name.ends_with(kPartial)) text += name + "/";
      if (name == kRestoreNoteName) text += files_.read_all(folder / name);
    }
  });
  return failure ? failure->what() : text;
}

Survey FollowedFolder::survey(const ServedVersion* served) {
  Survey found;
  bool is_one_checkpoint = false;
  const std::optional<Error> failure = failure_of([&] {
    const Path folder = directory();
    is_one_checkpoint = are_files_of_a_checkpoint(files_.list(folder));
    if (!is_one_checkpoint) {
      found = served != nullptr ? survey_since(files_, folder, undo_, *served)
                                : survey_folder(files_, folder, undo_, 0);
      return;
    }
    // If the path is a link, the checkpoint's parents lie beside its target.
    const Path directory = std::filesystem::weakly_canonical(folder);
    const Manifest& manifest =
        found.checkpoints.emplace_back(StoredCheckpoint::at(files_, directory)).manifest;
    found.history = manifest.history;
    found.newest_version = manifest.version;
  });
  found.is_one_checkpoint = is_one_checkpoint;
  if (failure) found.problem = failure->what();
  return found;
}

}  // namespace embank
