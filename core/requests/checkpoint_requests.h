// The requests about checkpoints. schemas/embank.capnp says what each field means.
#pragma once

#include <optional>

#include "base/text.h"
#include "core/model/history.h"
#include "embank/data.h"
#include "embank/jobs.h"

namespace embank {

// A checkpoint of a store: by its id or a tag, or else by its version, or else the newest.
struct WhichCheckpoint {
  std::string id;  // Or a tag.
  std::optional<Version> version;

  bool is_newest() const { return id.empty() && !version; }
  // "The newest" matches any.
  bool matches(const CheckpointInfo& info) const {
    return id.empty() ? version.value_or(info.version) == info.version
                      : id == info.id || std::ranges::find(info.tags, id) != info.tags.end();
  }
  // Goes after "checkpoint" in a message. Not for the newest.
  std::string describe() const {
    return id.empty() ? concat("of version ", version.value_or(0))
                      : "with the tag or id " + quote(id);
  }
};

enum class JobState : std::uint8_t { queued, running, started, done };

struct JobReply {
  Stamp stamp;
  JobState state = JobState::queued;
  std::uint64_t progress = 0;
  CheckpointInfo checkpoint;
};

// Starts a checkpoint, a restore or an untag, or polls it. The node answers after a short wait, and
// the client sends the request again until the job has reached `until`.
struct JobRequest {
  using Reply = JobReply;
  // Clients never send `last`, the checkpoint of a closing store, or a cluster's `rollback`.
  enum class Kind : std::uint8_t { await, checkpoint, restore, last, rollback, untag };

  Kind kind = Kind::await;
  std::uint64_t job = 0;
  JobState until = JobState::done;
  bool full = false;
  Extra extra;
  WhichCheckpoint which;
  std::optional<std::string> tag;
  CheckpointPurpose purpose = CheckpointPurpose::plain;
  std::vector<SavedTable> saved_tables;
  RestoreOptions restore;
};

struct CheckpointList {
  Stamp stamp;
  std::vector<CheckpointInfo> checkpoints;
};

struct ListCheckpoints {
  using Reply = CheckpointList;
  // Clients never send `kept`: the tagged ones, and those by which a restore can be undone.
  enum class Abandoned : std::uint8_t { none, tagged, every, kept };

  std::optional<WhichCheckpoint> only;
  Abandoned abandoned = Abandoned::none;
};

struct CheckpointBytes {
  Stamp stamp;
  std::uint64_t file_size = 0;
  Array<const std::byte> bytes;
};

struct ReadCheckpoint {
  using Reply = CheckpointBytes;
  static constexpr std::uint64_t kMostBytes = std::uint64_t{8} << 20;

  std::string directory;
  std::string file;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

struct StorageStatus {
  std::string durability;
  std::uint64_t log_bytes = 0;
  std::string checkpoint_dir;
  std::optional<Version> checkpoint_version;
  bool checkpoint_running = false;
  std::string checkpoint_error;
  std::optional<double> checkpoint_age_seconds;
};

struct FollowerStatus {
  std::string folder;
  std::string checkpoint;
  Version newest_version = 0;
  double lag_seconds = 0;
  double age_seconds = 0;
  std::string problem;
};

}  // namespace embank
