#pragma once

#include "core/model/checkpoint_requests.h"
#include "storage/checkpoint/checkpoint_chain.h"

namespace embank {

struct StoreIdentity {
  std::uint64_t id = 0;  // 0 if it is not known.
  std::string known_from;
};

// What a folder of checkpoints held when this was made.
class CheckpointFolder {
 public:
  // Throws corrupt_checkpoint if its record of a restore is damaged.
  // If the store's identity is known, checkpoints of others count as damaged.
  CheckpointFolder(ReadableFiles& files, Path folder, StoreIdentity store = {},
                   ManifestCache* cache = nullptr, std::uint64_t first_serial = 0);

  // Where a store that starts from this folder stands, before its log.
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

  // Those on the current history, oldest first: the newest `keep` requested and automatic ones.
  std::vector<const StoredCheckpoint*> kept(std::size_t keep) const;

  // Throws not_found, or corrupt_checkpoint if the one that was meant cannot be read.
  const StoredCheckpoint& find(const WhichCheckpoint& which) const;

  // The name of the one that a start would take, even if it cannot be read.
  std::optional<std::string> newest_name() const;

  bool has(std::uint64_t id) const { return with_id(id) != nullptr; }
  std::uint64_t last_serial() const { return last_serial_; }
  // Of the checkpoints that cannot be read.
  std::vector<std::string> problems() const;

  // Deletes those that are neither kept, nor needed, nor being read. Abandoned and damaged ones
  // stay.
  void prune(FileSystem& files, std::size_t keep) const;

  // Deletes what was never published, or was being deleted, as far as it can. The shares of the
  // checkpoint with the id `spared` stay.
  static void clear_partial(FileSystem& files, const Path& folder, std::uint64_t spared = 0);

  static std::string directory_name(std::uint64_t serial, Version version);
  // Where a node that does not lead writes its files, for the lead to move into the checkpoint.
  static std::string share_name(std::uint64_t id, Version version, NodeNumber node);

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

// `path` is a checkpoint, or else a folder of them or a data directory, and then it is the newest.
Path locate_checkpoint(ReadableFiles& files, const Path& path);

// Even if its manifest is lost.
bool are_files_of_a_checkpoint(const std::vector<std::string>& names);

}  // namespace embank
