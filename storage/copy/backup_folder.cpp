#include "storage/copy/backup_folder.h"

#include <thread>

#include "storage/checkpoint/folder_markers.h"
#include "storage/fs/damage.h"

namespace embank {
namespace {

// Whether a store or a copy would give a checkpoint's directory that name.
bool is_directory_name(std::string_view name) {
  constexpr const char* kDigits = "0123456789";
  const std::size_t dash = name.find_first_not_of(kDigits);
  return dash != 0 && dash != std::string::npos && name.substr(dash).starts_with("-v") &&
         name.find_first_not_of(kDigits, dash + 2) == std::string::npos;
}

}  // namespace

BackupFolder::BackupFolder(std::shared_ptr<FileSystem> files, Path folder, Options options)
    : files_(std::move(files)), folder_(std::move(folder)), options_(std::move(options)) {}

void BackupFolder::check_place() const {
  const std::vector<std::string> names = files_->list(folder_);
  const std::string shown = printable(folder_.native());
  if (are_files_of_a_checkpoint(names)) {
    throw invalid_argument(shown, " holds the files of a checkpoint or a model, but the ",
                           "destination is a folder of checkpoints: give another folder");
  }
  if (are_files_of_a_data_directory(names)) {
    throw invalid_argument(shown, " is a data directory: give another folder");
  }
  if (has_name(names, kFolderIdName)) {
    throw invalid_argument(shown, " is a store's own folder of checkpoints: copy to another, and ",
                           "start a store from that with --restore. If no store uses it, delete ",
                           "its file ", kFolderIdName);
  }
  // A store would not start, or not prune, with such a folder among its checkpoints.
  for (Path place = folder_; place.has_parent_path() && place.has_relative_path();
       place = place.parent_path()) {
    if (!serial_in(place.filename())) continue;
    std::vector<std::string> beside;
    failure_of([&] { beside = files_->list(place.parent_path()); });
    const auto is_checkpoint = [&](const std::string& name) {
      return is_directory_name(name) &&
             has_name(files_->list(place.parent_path() / name), kManifestName);
    };
    if (has_name(beside, kFolderIdName) || std::ranges::any_of(beside, is_checkpoint)) {
      throw invalid_argument(printable(place.native()), " has the name of a checkpoint, and lies ",
                             "in a folder of them. DEST is the folder, in which each checkpoint ",
                             "gets its own name");
    }
  }
}

Path BackupFolder::update(const CopyPlan& plan, Progress& progress) {
  check_place();
  files_->make_directories(folder_);
  const std::shared_ptr<void> lock = await_lock(progress);
  survey();
  const StoredCheckpoint& newest = plan.newest.newest();
  check_store(newest);
  std::set<std::string> resumed;
  for (const StoredCheckpoint& link : plan.newest.links()) resumed.insert(name_for(link));
  // Until the newest is whole, the room that half-copied saves take may be needed for it.
  if (!is_verified(newest) && !held_.contains(name_for(newest))) remove_partial(resumed);

  copy_chain(plan.newest, nullptr, progress);
  const Head head = settle_head(plan);
  std::optional<Error> first_failure;
  for (const auto& open : plan.others) {
    const auto failure = failure_of([&] { copy_chain(open(), &head, progress); });
    if (!first_failure) first_failure = failure;
  }
  const bool is_outdated = plan.source == CopyPlan::Source::folder && head.id != newest.manifest.id;
  copy_tags(plan, is_outdated);
  if (first_failure) throw Error(*first_failure);
  if (!plan.unreadable.empty()) {
    throw Error(ErrorKind::corrupt_checkpoint,
                concat(plan.unreadable.front(),
                       ". All else is copied, but this one may be a save: "
                       "put it back, or delete it"));
  }

  // An older checkpoint that was just asked for must not be pruned at once.
  if (options_.keep && head.id == newest.manifest.id) {
    CheckpointFolder(*files_, folder_).prune(*files_, *options_.keep);
    survey();
  }
  remove_partial({});
  return folder_ / name_for(newest);
}

std::uint64_t BackupFolder::bytes() const {
  std::uint64_t total = 0;
  for (const auto& each : held_) total += each.second.bytes;
  return total;
}

// It is the lock that a store takes, so that none starts on a folder that is being written.
std::shared_ptr<void> BackupFolder::await_lock(Progress& progress) const {
  for (bool has_told = false;; has_told = true) {
    if (auto lock = files_->lock(folder_ / kFolderLockName)) return lock;
    if (!has_told) options_.warn("waiting for another copy into " + printable(folder_.native()));
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    progress.advance(0);
    check_place();
  }
}

void BackupFolder::survey() {
  const std::vector<std::string> names = files_->list(folder_);
  std::erase_if(held_,
                [&](const auto& each) { return !std::ranges::binary_search(names, each.first); });
  for (const std::string& name : names) {
    if (held_.contains(name) || name.ends_with(kPartial) || !is_plain_name(name)) continue;
    const std::optional<Error> failure = failure_of([&] {
      const StoredCheckpoint found = StoredCheckpoint::at(*files_, folder_ / name);
      held_[name] = {found.manifest.id, found.manifest.store, found.manifest.serial,
                     found.info().bytes};
    });
    // What could not be read just now may be another checkpoint, and must not be overwritten.
    if (failure && failure->kind() != ErrorKind::corrupt_checkpoint && is_directory_name(name)) {
      throw Error(*failure);
    }
  }
}

void BackupFolder::check_store(const StoredCheckpoint& newest) const {
  for (const auto& [name, held] : held_) {
    if (held.store == newest.manifest.store) continue;
    throw invalid_argument(printable((folder_ / name).native()), " is of another store than ",
                           printable(newest.directory.native()),
                           ": give each store a folder of its own");
  }
}

std::string BackupFolder::name_for(const StoredCheckpoint& checkpoint) const {
  const Manifest& manifest = checkpoint.manifest;
  std::string usual = CheckpointFolder::directory_name(manifest.serial, manifest.version);
  for (const auto& [name, held] : held_) {
    if (held.id == manifest.id) return name;
  }
  if (!held_.contains(usual)) return usual;
  throw invalid_argument(
      printable((folder_ / usual).native()), " is another checkpoint than ",
      printable(checkpoint.directory.native()),
      ", as when two stores were started from one backup: copy to another folder");
}

bool BackupFolder::is_verified(const StoredCheckpoint& checkpoint) const {
  if (!verified_.contains(checkpoint.manifest.id)) return false;
  const std::vector<std::string> names = files_->list(folder_ / name_for(checkpoint));
  const auto is_there = [&](const FileRecord& file) {
    return std::ranges::binary_search(names, file.name);
  };
  return has_name(names, kManifestName) &&
         std::ranges::all_of(checkpoint.manifest.files(), is_there);
}

void BackupFolder::copy_chain(const CheckpointChain& chain, const Head* head, Progress& progress) {
  std::vector<const StoredCheckpoint*> wanted;
  for (const StoredCheckpoint& link : chain.links()) {
    if (is_verified(link)) continue;
    wanted.push_back(&link);
    progress.total += link.info().bytes;
  }
  for (const StoredCheckpoint* link : wanted) {
    const Manifest& manifest = link->manifest;
    const std::string name = name_for(*link);
    // A tagged checkpoint that a restore has abandoned must never look like the newest.
    if (head != nullptr && manifest.serial >= head->serial && !held_.contains(name)) {
      write_head(*head, manifest.serial);
    }
    const CopiedCheckpoint copied =
        copy_checkpoint(chain.files(), *link, *files_, folder_ / name, progress, options_.tuning);
    held_[name] = {manifest.id, manifest.store, manifest.serial, link->info().bytes};
    verified_.insert(manifest.id);
    options_.on_copied(*link, folder_ / name, copied);
  }
}

BackupFolder::Head BackupFolder::settle_head(const CopyPlan& plan) {
  const Manifest& newest = plan.newest.newest().manifest;
  Head wanted{newest.id, newest.serial, newest.stamp(), plan.history};
  std::optional<Head> found;
  std::uint64_t last_serial = 0;
  const auto look_from = [&](std::uint64_t first_serial) {
    return failure_of([&] {
      const CheckpointFolder folder(*files_, folder_, {}, nullptr, first_serial);
      last_serial = folder.last_serial();
      const Manifest& own = folder.find({}).manifest;
      found = {own.id, own.serial, own.stamp(), folder.origin().history};
    });
  };
  // As a rule, the older manifests need not be read.
  if (!look_from(newest.serial) && found->id == wanted.id) return wanted;
  const std::optional<Error> failure = look_from(0);
  if (failure) {
    // A record of a restore can be made anew. A later checkpoint that is damaged cannot.
    const bool is_note = last_serial == 0 && failure->kind() == ErrorKind::corrupt_checkpoint;
    if (!is_note || plan.source == CopyPlan::Source::checkpoint) throw Error(*failure);
    options_.warn(concat(failure->what(), ", so it is written anew"));
    write_head(wanted, 0);
    return wanted;
  }
  if (found->id == wanted.id) return wanted;

  const bool knows_more = found->history.current() == wanted.history.current()
                              ? found->serial > wanted.serial
                              : found->history.contains({wanted.history.current(), 0});
  if (plan.source == CopyPlan::Source::checkpoint ||
      (plan.source == CopyPlan::Source::folder && knows_more)) {
    options_.warn(concat("the newest checkpoint in ", printable(folder_.native()),
                         " is still the later one of version ", found->stamp.version));
    return *found;
  }
  write_head(wanted, last_serial);
  options_.warn(concat("the source was restored, so the newest checkpoint in ",
                       printable(folder_.native()), " is now that of version ", newest.version,
                       ", in place of version ", found->stamp.version));
  return wanted;
}

// Records a restore of the head, which overrules the checkpoints up to `last_serial`.
void BackupFolder::write_head(Head head, std::uint64_t last_serial) const {
  // The head's own epoch must end with it, and a node does not tell the epoch that came next.
  if (head.history.current() == head.stamp.epoch) {
    head.history.open({checksum(bytes_of(to_hex(head.id))) | 1U, head.stamp.version, true});
  }
  for (const auto& each : held_) last_serial = std::max(last_serial, each.second.serial);
  const std::string text = to_file_text(
      RestoreNote{.checkpoint = head.id, .last_serial = last_serial, .history = head.history});
  files_->replace(folder_ / kRestoreNoteName, bytes_of(text));
}

void BackupFolder::copy_tags(const CopyPlan& plan, bool is_outdated) const {
  Tags before;
  const std::optional<Error> failure = failure_of([&] { before = read_tags(*files_, folder_); });
  if (failure && failure->kind() != ErrorKind::corrupt_checkpoint) throw Error(*failure);
  if (failure) options_.warn(concat(failure->what(), ", so it is written anew"));
  Tags tags = before;
  if (options_.keep && plan.source != CopyPlan::Source::checkpoint && !is_outdated) {
    std::erase_if(tags, [&](const auto& each) { return !plan.tags.contains(each.first); });
  }
  for (const auto& [tag, id] : plan.tags) {
    if (verified_.contains(id) && !(is_outdated && tags.contains(tag))) tags[tag] = id;
  }
  if (failure || tags != before) write_tags(*files_, folder_, tags);
}

void BackupFolder::remove_partial(const std::set<std::string>& spared) const {
  for (const std::string& name : files_->list(folder_)) {
    const std::string whole = Path(name).stem();
    if (!name.ends_with(kPartial) || spared.contains(whole)) continue;
    if (whole == kRestoreNoteName || whole == kTagsName) files_->remove(folder_ / name);
    if (is_directory_name(whole) && !files_->is_link(folder_ / name)) {
      files_->remove_directory(folder_ / name);
    }
  }
}

}  // namespace embank
