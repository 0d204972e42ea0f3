#include "storage/checkpoint/log_ahead.h"

#include "core/model/errors.h"
#include "storage/checkpoint/folder_markers.h"
#include "storage/wal/log_extent.h"

namespace embank {
namespace {

constexpr const char* kHowToCheckpoint =
    "Write a checkpoint first: with `embank checkpoint ADDRESS` or store.checkpoint() if the store "
    "is running, or else by opening it and closing it again";

struct FoundLog {
  LogFolder folder;
  bool is_beside = false;  // If not, another store may have been given that path since.
};

std::optional<FoundLog> find_log(FileSystem& files, const Path& checkpoints) {
  for (const Path& folder : {checkpoints, without_links(checkpoints)}) {
    const LogFolder beside(files, folder.parent_path() / "log");
    if (folder.filename() == "checkpoints" && beside.has_mark()) return FoundLog{beside, true};
  }
  const std::optional<LogLink> link = linked_log(files, checkpoints);
  if (!link) return std::nullopt;
  // The link holds for a folder that was moved, but not for a copy, such as a backup.
  bool is_copy = link->folder != without_links(checkpoints);
  failure_of([&] { is_copy = is_copy && folder_id(files, link->folder) != 0; });
  if (is_copy) return std::nullopt;
  return FoundLog{LogFolder(files, link->log)};
}

Version logged_version(const LogFolder& log, std::uint64_t first_segment) {
  const LogExtent extent = extent_of(log, first_segment);
  if (extent.damage) throw Error(*extent.damage);
  return extent.version;
}

void compare_with_log(FileSystem& files, LocatedCheckpoint& located) {
  const Path checkpoints = located.directory.parent_path();
  const std::optional<FoundLog> found = find_log(files, checkpoints);
  if (!found || found->folder.newest() == 0) return;
  const LogFolder& log = found->folder;
  const Manifest manifest = StoredCheckpoint::at(files, located.directory).manifest;
  const SegmentStart newest = SegmentReader(files, log.segment(log.newest())).start();
  if (newest.store != manifest.store) {
    if (!found->is_beside || logged_version(log, newest.number) == 0) return;
    located.doubt = concat("the newest checkpoint in ", printable(checkpoints.string()),
                           " is of another store than the log beside it");
    return;
  }
  const CheckpointFolder folder(files, checkpoints);
  // A reader has no configuration, and any configuration gives the default lead.
  const bool leads = newest.node_rank.node == ClusterMap().lead();
  const Version version = logged_version(log, first_segment_after(folder.origin(), log, leads));
  if (version <= manifest.version) return;
  located.log_version = version;
  located.doubt = concat("the log in ", printable(log.path().string()), " has reached version ",
                         version, ", ahead of the newest checkpoint, which is of version ",
                         manifest.version, ". ", kHowToCheckpoint);
}

// "There is no checkpoint" would suggest that the store holds nothing.
[[noreturn]] void throw_with_log(FileSystem& files, const Path& location, const Error& none) {
  LogFolder log(files, location / "log");
  Version version = 0;
  failure_of([&] {
    if (log.newest() == 0) log = find_log(files, location).value_or(FoundLog{log}).folder;
    version = logged_version(log, 1);
  });
  if (version == 0) throw Error(none);
  throw Error(none.kind(), concat(none.what(), ", but the log in ", printable(log.path().string()),
                                  " has reached version ", version, ". ", kHowToCheckpoint,
                                  ". If the store has a [checkpoint] dir, give that folder"));
}

LocatedCheckpoint locate_once(FileSystem& files, const Path& location) {
  LocatedCheckpoint located;
  try {
    located.directory = locate_checkpoint(files, location);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found) throw;
    throw_with_log(files, location, error);
  }
  const bool is_named = location.native().starts_with(located.directory.native());
  if (is_named) return located;
  if (const auto failure = failure_of([&] { compare_with_log(files, located); })) {
    located.doubt = concat("the log may be ahead of the newest checkpoint, but cannot be read: ",
                           failure->what());
  }
  return located;
}

}  // namespace

LocatedCheckpoint locate_beside_log(FileSystem& files, const Path& path) {
  check_not_url("the checkpoint's path", path);
  const Path location = normal_path(path);
  const LocatedCheckpoint located = locate_once(files, location);
  // A running store may have published a checkpoint meanwhile, and cut its log.
  const bool is_settled =
      located.doubt.empty() || locate_checkpoint(files, location) == located.directory;
  return is_settled ? located : locate_once(files, location);
}

Path locate_current_checkpoint(FileSystem& files, const Path& path) {
  const LocatedCheckpoint located = locate_beside_log(files, path);
  if (located.doubt.empty()) return located.directory;
  throw invalid_argument(located.doubt, ". To take the checkpoint as it is, name it: ",
                         printable(located.directory.string()));
}

}  // namespace embank
