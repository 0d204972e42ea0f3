#include "storage/checkpoint/own_folder.h"

#include "core/model/errors.h"

namespace embank {

OwnFolder::OwnFolder(FileSystem& files, Path folder, std::uint64_t random)
    : files_(files), folder_(std::move(folder)) {
  const std::optional<std::string> found = files_.read_if_there(folder_ / kFolderIdName);
  id_ = found.value_or(to_hex(random));
  if (!found) files_.replace(folder_ / kFolderIdName, bytes_of(id_));
  original_.id_file = files_.reopen(folder_ / kFolderIdName);
  link_ = files_.read_if_there(folder_ / kLogLinkName).value_or("");
  was_linked_ = !link_.empty();
}

void OwnFolder::link_log(LogLink link) {
  link.folder = without_links(folder_);
  const std::string id = to_hex(link.id) + "\n";
  const std::string text = to_file_text(link);
  if (text == link_) return;
  const auto failure = failure_of([&] { files_.replace(folder_ / kLogLinkName, bytes_of(text)); });
  // On a full disk, the link that an earlier start made to this log will do.
  if (failure && !(failure->kind() == ErrorKind::out_of_capacity && link_.starts_with(id))) {
    throw Error(*failure);
  }
  link_ = text;
}

void OwnFolder::unlink_log() {
  link_.clear();
  embank::unlink_log(files_, folder_);
}

void OwnFolder::check() const {
  const std::optional<std::string> found = files_.read_if_there(folder_ / kFolderIdName);
  if (found == id_) return;
  throw Error(ErrorKind::unavailable,
              concat(printable(folder_.string()),
                     " is no longer the folder that holds this store's checkpoints: ",
                     found ? "it is another store's. Put the right one back"
                           : "a mount may have dropped away. Put it back, or if it is gone for "
                             "good, ask for a full checkpoint"));
}

void OwnFolder::reclaim(bool insists) {
  if (files_.read_if_there(folder_ / kFolderIdName)) {
    check();
    return follow_copy();
  }
  const bool is_deleted = original_.id_file->is_deleted();
  if (!is_deleted && !insists) return check();

  files_.make_directories(folder_);
  const Path lock = folder_ / kFolderLockName;
  // If only the id was deleted, the lock that is there may be this store's own.
  const bool has_lock = has_name(files_.list(folder_), kFolderLockName);
  Hold hold{nullptr, files_.lock(lock)};
  if (!hold.lock && !(has_lock && is_deleted)) return check();
  if (!link_.empty()) files_.replace(folder_ / kLogLinkName, bytes_of(link_));
  files_.replace(folder_ / kFolderIdName, bytes_of(id_));
  hold.id_file = files_.reopen(folder_ / kFolderIdName);
  if (!hold.lock) hold.lock = original_.lock;
  stand_in_.reset();
  (is_deleted ? original_ : stand_in_.emplace()) = std::move(hold);
}

// The folder may have been replaced by a copy of itself, as on a new disk. From then on it is the
// copy that is watched and locked.
void OwnFolder::follow_copy() {
  if (has_stand_in() || original_.id_file->is_at_its_path()) return;
  original_.id_file = files_.reopen(folder_ / kFolderIdName);
  if (auto lock = files_.lock(folder_ / kFolderLockName)) original_.lock = std::move(lock);
}

bool OwnFolder::has_stand_in() const {
  return stand_in_ && !original_.id_file->is_deleted() && !original_.id_file->is_at_its_path();
}

}  // namespace embank
