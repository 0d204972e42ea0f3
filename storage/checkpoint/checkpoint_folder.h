#pragma once

#include "core/requests/checkpoint_requests.h"
#include "storage/checkpoint/keep_rule.h"

namespace embank {

struct StoreIdentity {
  std::uint64_t id = 0;  // 0 if it is not known.
  std::string known_from;
};

// The checkpoints that a folder held when this object was made, with their manifests parsed.
class CheckpointFolder {
 public:
  // Throws corrupt_checkpoint if the folder's record of a restore is damaged. If `store` is known,
  // checkpoints of other stores count as damaged. Those before `first_serial` are left out.
  CheckpointFolder(ReadableFiles& files, Path folder, StoreIdentity store = {},
                   ManifestCache* cache = nullptr, std::uint64_t first_serial = 0);

  // The state from which a store that starts on this folder replays its log.
  struct Origin {
    const StoredCheckpoint* checkpoint = nullptr;
    History history;
    std::uint64_t log_segment = 0;
    std::uint64_t key = 0;  // Differs for each checkpoint, and for each restore.
    std::string warning;

    bool is_restore() const { return key != (checkpoint != nullptr ? checkpoint->manifest.id : 0); }
  };
  // Throws corrupt_checkpoint if a checkpoint that may be the newest cannot be read.
  Origin origin() const;

  // Every checkpoint that can be read, by serial, abandoned ones too.
  const std::vector<StoredCheckpoint>& all() const { return all_; }
  // Those on the current history, oldest first.
  Checkpoints current() const;
  // Those of current() that kept_by_count() leaves, or that have a tag.
  Checkpoints kept(std::size_t keep) const;
  // Those that no later checkpoint pushes out: the tagged ones, and each job's newest save.
  Checkpoints lasting() const;
  // The abandoned checkpoints that were asked for, and then kept(keep). So the last is the newest.
  Checkpoints listed(std::size_t keep, ListCheckpoints::Abandoned abandoned) const;
  // Unlike StoredCheckpoint::info(), this fills in what only the folder knows.
  std::vector<CheckpointInfo> describe(const Checkpoints& checkpoints) const;

  // Throws corrupt_checkpoint if their file is damaged, as do lasting(), listed() and prune().
  const Tags& tags() const;

  // What the restores so far have abandoned, oldest first.
  std::vector<AbandonedBranch> abandoned() const;
  // The same, once a restore has made `next` the current history.
  std::vector<AbandonedBranch> abandoned_after(const History& next, std::size_t keep) const;

  // A version means the current history's checkpoint if there is one, and else the newest abandoned
  // one. Throws not_found, or corrupt_checkpoint if the one that was meant cannot be read.
  const StoredCheckpoint& find(const WhichCheckpoint& which) const;

  // The name of the checkpoint that a start would load, even if it cannot be read.
  std::optional<std::string> newest_name() const;

  bool has(std::uint64_t id) const { return with_id(id) != nullptr; }
  std::uint64_t last_serial() const { return last_serial_; }
  // A message for each checkpoint that cannot be read, and for damaged tags.
  std::vector<std::string> problems() const;

  // Deletes the checkpoints that are not kept, not the parent of another, and not being read.
  // Damaged ones stay, and so do abandoned ones, unless an old AbandonedBranch lists them. With
  // `only`, those of any other purpose stay too.
  void prune(FileSystem& files, std::size_t keep, std::optional<CheckpointPurpose> only = {}) const;

  // Deletes the directories that were never published, or were being deleted, as far as it can. The
  // members' files for the checkpoint with the id `spared` stay.
  static void clear_partial(FileSystem& files, const Path& folder, std::uint64_t spared = 0);

  static std::string directory_name(std::uint64_t serial, Version version);
  // Where a node that does not lead writes its files, for the lead to move into the checkpoint.
  static std::string member_directory_name(std::uint64_t id, Version version, NodeNumber node);

 private:
  struct Unreadable {
    std::uint64_t serial = 0;
    std::string name;
    Error error;
  };

  const StoredCheckpoint* with_id(std::uint64_t id) const;
  const StoredCheckpoint* newest_since_restore() const;
  const StoredCheckpoint& find_named(const std::string& name) const;
  bool is_tagged(const StoredCheckpoint& checkpoint) const;
  // The branches of the latest restores, which can still be undone, and those of earlier ones.
  std::span<const AbandonedBranch> recent_branches() const;
  std::span<const AbandonedBranch> old_branches() const;
  void check_newest_is_readable() const;
  void set_foreign_aside(StoreIdentity store);

  Path folder_;
  std::vector<StoredCheckpoint> all_;  // By serial.
  std::vector<Unreadable> unreadable_;
  std::optional<RestoreNote> note_;
  Tags tags_;
  std::optional<Error> damaged_tags_;
  std::uint64_t last_serial_ = 0;
};

// A folder without the file has no tags. Throws corrupt_checkpoint.
Tags read_tags(ReadableFiles& files, const Path& folder);
// Replaces them all, atomically and durably.
void write_tags(FileSystem& files, const Path& folder, const Tags& tags);

// Throws invalid_argument unless the request is for a piece of a checkpoint's own file.
void check_checkpoint_read(const ReadCheckpoint& request);
// Answers a request that has passed that check, from the checkpoint in `directory`.
void read_checkpoint_file(ReadableFiles& files, const Path& directory,
                          const ReadCheckpoint& request, CheckpointBytes& reply);

// Writes the file of extras, if there is anything to keep, and notes it in the manifest.
void add_extra(FileSystem& files, const Path& partial, Manifest& manifest, const Extra& extra);

// Adds the manifest to the synced files in `directory` + kPartial, and renames that durably.
StoredCheckpoint publish_checkpoint(FileSystem& files, const Path& directory,
                                    const Manifest& manifest);

// What a user's path stands for: one checkpoint, or a folder of them.
struct GivenPath {
  // `given` is a normal path, or a URL.
  GivenPath(ReadableFiles& files, const Path& given);

  Path path;
  bool is_checkpoint = false;
};

// Finds the checkpoint at `path`, or `which` in a folder of checkpoints or a data directory. A
// checkpoint at `path` must be the one that `which` names, if that names any.
Path locate_checkpoint(ReadableFiles& files, const Path& path, const WhichCheckpoint& which = {});

// Describes the checkpoint at `path`, or all that a folder or a data directory lists.
std::vector<CheckpointInfo> checkpoints_at(ReadableFiles& files, const Path& path);

// Its info, with the tags that its folder gives it, if they can be read.
CheckpointInfo info_with_tags(ReadableFiles& files, const StoredCheckpoint& checkpoint);

// Whether a directory with these entries is a checkpoint, even one that has lost its manifest.
bool are_files_of_a_checkpoint(const std::vector<std::string>& names);
bool are_files_of_a_data_directory(const std::vector<std::string>& names);

// A folder takes each entry whose name has a serial for a checkpoint, or for a damaged one.
std::optional<std::uint64_t> serial_in(const std::string& name);

}  // namespace embank
