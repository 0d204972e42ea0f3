#pragma once

#include "storage/checkpoint/checkpoint_chain.h"

namespace embank {

// Writes a full checkpoint from imported rows, holding few of them in memory. Its tables and dense
// parameters are marked as imported. Unless published, it leaves nothing behind. For one thread.
class CheckpointBuilder {
 public:
  // The folder must hold no checkpoint. Version 0 is an empty store's, and becomes 1.
  CheckpointBuilder(std::shared_ptr<FileSystem> files, const Path& folder, Version version);
  CheckpointBuilder(const CheckpointBuilder&) = delete;
  CheckpointBuilder& operator=(const CheckpointBuilder&) = delete;
  ~CheckpointBuilder() { abandon(); }

  void begin_table(TableSpec spec);
  // No id may come twice in a table. Slots that are not given start afresh.
  void add_rows(std::span<const Id> ids, std::span<const float> rows,
                const std::vector<SlotValues>& slots);
  void end_table(std::uint64_t steps);

  void set_dense(std::vector<DenseValues> parameters);

  Path publish(const Extra& extra);
  void abandon();

 private:
  void check_state(bool in_table) const;
  Path partial() const { return directory_.string() + kPartial; }

  std::shared_ptr<FileSystem> files_;
  Path directory_;
  std::vector<Path> made_folders_;  // The deepest first.
  Manifest manifest_;
  std::optional<RowFileWriter> writer_;
  bool is_open_ = false;
};

}  // namespace embank
