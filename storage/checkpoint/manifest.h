// A checkpoint's manifest, and a folder's records of its restores and its tags.
// docs/checkpoint-format.md specifies them.
#pragma once

#include "core/model/history.h"
#include "core/model/step_history.h"
#include "core/requests/reads.h"
#include "storage/checkpoint/tensor_file.h"

namespace embank {

inline constexpr const char* kManifestName = "manifest.json";
inline constexpr const char* kRestoreNoteName = "history.json";
inline constexpr const char* kTagsName = "tags.json";
// Ends the name of a directory that is being written or deleted.
inline constexpr const char* kPartial = ".partial";

// Starts the names of the extras that a store carries from one checkpoint into the next.
inline constexpr const char* kCarriedExtra = "imported/";
// The extra of embank.torch.save. Release 0.1.0 marks its saves by this alone.
inline constexpr const char* kTorchState = "torch_state";

struct StoredShard {
  std::uint32_t first_partition = 0;
  std::uint32_t end_partition = 0;
  std::uint64_t rows = 0;
  std::uint64_t removed = 0;
  std::vector<FileRecord> files;
  std::uint64_t pending = 0;

  PartitionRange partitions() const { return {first_partition, end_partition}; }
};

struct StoredTable {
  TableId id = 0;
  TableSpec spec;
  bool shards_asked = false;  // Whether create_table gave the number of shards explicitly.
  std::uint64_t steps = 0;
  StepHistory recent_steps;
  std::vector<StoredShard> shards;
  // These are as in TableInfo and in the catalog.
  std::uint64_t clock = 0;
  TableId origin = 0;
  Version changed_at = 0;
  std::uint64_t draft_key = 0;
  Mark mark = 0;
  std::string provenance;

  // These two leave out what the checkpoint's ancestors hold.
  std::uint64_t rows() const;
  std::vector<FileRecord> files() const;
  // What a reader of the checkpoint is told of it.
  TableInfo info() const;
};

struct StoredDense {
  Optimizer optimizer;
  std::uint64_t steps = 0;
  StepHistory recent_steps;
  Version changed_at = 0;
  std::vector<DenseShape> parameters;
  std::vector<FileRecord> files;  // One for each node, or none if nothing changed since the parent.
  bool imported = false;
};

// What a store remembers of a client, so that a retried change is applied only once.
struct StoredClient {
  static constexpr Version kAborted = 0;  // No change takes this version.

  ClientId id = 0;
  std::uint64_t newest = 0;
  // For each sequence number that is not confirmed: the version that it took, if any.
  std::map<std::uint64_t, std::optional<Version>> open;
};

struct Manifest {
  struct Parent {
    std::uint64_t id = 0;
    std::string directory;
  };

  std::uint64_t id = 0;
  std::uint64_t serial = 0;
  std::uint64_t store = 0;
  Version version = 0;
  History history;
  std::string created;
  bool automatic = false;
  CheckpointPurpose purpose = CheckpointPurpose::plain;
  std::optional<std::vector<SavedTable>> saved_tables;  // Only for a save whose job named them.
  std::optional<Parent> parent;
  std::uint64_t log_segment = 0;  // The first segment with later changes. 0 without a log.
  TableId last_table_id = 0;
  std::vector<StoredTable> tables;
  std::vector<StoredTable> drafts;  // Only a store that goes on from the checkpoint reads these.
  std::optional<StoredDense> dense;
  std::vector<StoredClient> clients;
  bool forgot_clients = false;
  std::vector<std::string> extra_names;
  std::optional<FileRecord> extra_file;
  std::map<TableId, std::size_t> table_positions;  // For table_at(). parse_manifest fills it.

  Stamp stamp() const { return {history.current(), version}; }
  // These count the drafts after the tables.
  std::size_t table_count() const { return tables.size() + drafts.size(); }
  StoredTable& table_at(std::size_t i) {
    return i < tables.size() ? tables[i] : drafts.at(i - tables.size());
  }
  const StoredTable& table_at(std::size_t i) const {
    return i < tables.size() ? tables[i] : drafts.at(i - tables.size());
  }
  // Null if there is no such table or draft. It works only on a manifest that parse_manifest gave.
  const StoredTable* find_table(TableId table) const;
  Contents contents() const;
  // Like `saved_tables`, but a save whose job did not name any counts as a save of all.
  std::vector<SavedTable> tables_of_save() const;
  std::vector<FileRecord> files() const;
  // The labels in the header of each of its files, which tie the file to this checkpoint.
  Labels labels() const;
};

// The checkpoints that one restore left behind, by their ids.
struct AbandonedBranch {
  std::uint64_t last = 0;  // Restoring this one undoes that restore.
  // Those that may be deleted once the branch is old, since no user asked to keep them.
  std::vector<std::uint64_t> disposable;
};

struct RestoreNote {
  std::optional<std::uint64_t> checkpoint;  // None while one is being copied in.
  std::uint64_t last_serial = 0;            // Checkpoints with higher ones came after the restore.
  History history;
  std::uint64_t log_segment = 0;
  std::vector<AbandonedBranch> abandoned;  // By this restore and earlier ones, oldest first.
};

// The id of the checkpoint that each tag names.
using Tags = std::map<std::string, std::uint64_t>;

const std::string& name_of(CheckpointPurpose purpose);

std::string to_file_text(const Manifest& manifest);
std::string to_file_text(const RestoreNote& note);
std::string to_file_text(const Tags& tags);

// These throw corrupt_checkpoint.
Manifest parse_manifest(const Path& file, const std::string& text);
RestoreNote parse_restore_note(const Path& file, const std::string& text);
Tags parse_tags(const Path& file, const std::string& text);

// Whether the name is that of an entry of a directory, with no slash and no leading dot.
bool is_plain_name(const std::string& name);

}  // namespace embank
