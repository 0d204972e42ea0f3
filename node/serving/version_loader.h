#pragma once

#include "actors/durability/table_layout.h"
#include "node/serving/memory_tally.h"
#include "node/serving/served_version.h"
#include "storage/checkpoint/checkpoint_chain.h"

namespace embank {

struct NodeContext;

// Prepares the next version beside the served one, which stays as it is whatever happens.
class VersionLoader {
 public:
  // `links` are oldest first, and start with a full checkpoint or with an increment of `served`.
  // That may be null, and must have no overlays.
  VersionLoader(const NodeContext& context, ReadableFiles& files, const ServedVersion* served,
                std::span<const StoredCheckpoint> links, FairMutex& reads, Progress& progress);

  // Call it only once. Throws Error.
  std::shared_ptr<ServedVersion> load();

  // The link that load() was reading when it threw.
  const StoredCheckpoint& current_link() const { return reader_.current_link(); }

 private:
  ServedTable load_table(const StoredTable& stored);
  ServedTable new_table(const StoredTable& stored) const;
  std::uint64_t least_rows(TableId table) const;
  std::vector<Tensor> load_dense(const StoredDense& dense);

  const NodeContext& context_;
  LayoutChooser layouts_;
  ChainReader reader_;
  const ServedVersion* served_;
  std::span<const StoredCheckpoint> links_;
  FairMutex& reads_;
  Progress& progress_;
  MemoryTally memory_;
};

}  // namespace embank
