#pragma once

#include "core/model/checkpoint_requests.h"
#include "storage/checkpoint/checkpoint_chain.h"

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

  // The newest `keep` requested and `keep` automatic checkpoints of the current history, in order.
  std::vector<const StoredCheckpoint*> kept(std::size_t keep) const;

  // Throws not_found, or corrupt_checkpoint if the one that was meant cannot be read.
  const StoredCheckpoint& find(const WhichCheckpoint& which) const;

  // The name of the checkpoint that a start would load, even if it cannot be read.
  std::optional<std::string> newest_name() const;

  bool has(std::uint64_t id) const { return with_id(id) != nullptr; }
  std::uint64_t last_serial() const { return last_serial_; }
  // A message for each checkpoint that cannot be read.
  std::vector<std::string> problems() const;

  // Deletes the checkpoints that are not kept, not the parent of another, and not being read.
  // Damaged ones stay, and so do those of a history that a restore has abandoned.
  void prune(FileSystem& files, std::size_t keep) const;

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
  std::vector<const StoredCheckpoint*> current() const;
  void check_newest_is_readable() const;
  void set_foreign_aside(StoreIdentity store);

  Path folder_;
  std::vector<StoredCheckpoint> all_;  // By serial.
  std::vector<Unreadable> unreadable_;
  std::optional<RestoreNote> note_;
  std::uint64_t last_serial_ = 0;
};

// Writes the file of extras, if there is anything to keep, and notes it in the manifest.
void add_extra(FileSystem& files, const Path& partial, Manifest& manifest, const Extra& extra);

// Adds the manifest to the synced files in `directory` + kPartial, and renames that durably.
StoredCheckpoint publish_checkpoint(FileSystem& files, const Path& directory,
                                    const Manifest& manifest);

// Finds the checkpoint at `path`, or the newest in a folder of checkpoints or a data directory.
Path locate_checkpoint(ReadableFiles& files, const Path& path);

// Whether a directory with these entries is a checkpoint, even one that has lost its manifest.
bool are_files_of_a_checkpoint(const std::vector<std::string>& names);

}  // namespace embank
