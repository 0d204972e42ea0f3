#include "storage/copy/copy_plan.h"

namespace embank {

CopyPlan plan_copy(const std::shared_ptr<ReadableFiles>& files, const Path& path) {
  const GivenPath given(*files, path);
  if (given.is_checkpoint) {
    const CheckpointChain chain(files, given.path);
    CopyPlan plan{.newest = chain,
                  .history = chain.newest().manifest.history,
                  .last_serial = chain.newest().manifest.serial};
    for (const StoredCheckpoint& link : chain.links()) {
      for (const std::string& tag : info_with_tags(*files, link).tags) {
        plan.tags[tag] = link.manifest.id;
      }
    }
    return plan;
  }
  const CheckpointFolder folder(*files, given.path);
  CopyPlan plan{.source = CopyPlan::Source::folder,
                .newest = CheckpointChain(files, folder.find({}).directory),
                .tags = folder.tags(),
                .history = folder.origin().history,
                .last_serial = folder.last_serial()};
  for (const StoredCheckpoint* each : folder.lasting()) {
    plan.others.emplace_back(
        [files, directory = each->directory] { return CheckpointChain(files, directory); });
  }
  // One of these may be a save or have a tag, and the copy must not lack it in silence.
  plan.unreadable = folder.problems();
  return plan;
}

}  // namespace embank
