// What a copy takes from its source.
#pragma once

#include "storage/checkpoint/checkpoint_folder.h"

namespace embank {

struct CopyPlan {
  enum class Source : std::uint8_t {
    checkpoint,  // It joins the destination, whose newest may be a later one.
    folder,      // Its newest becomes the destination's, unless the folder is an outdated copy.
    node,        // Its newest becomes the destination's.
  };

  Source source = Source::checkpoint;
  CheckpointChain newest;
  // The newest saves and the tagged checkpoints. Each is opened only when its turn has come.
  std::vector<std::function<CheckpointChain()>> others;
  Tags tags;
  History history;                      // The current one, as far as the source tells it.
  std::uint64_t last_serial = 0;        // The highest that a checkpoint or a folder has used.
  std::vector<std::string> unreadable;  // A message for each checkpoint that could not be judged.
};

// `path` is as for GivenPath. It does not look at any log.
CopyPlan plan_copy(const std::shared_ptr<ReadableFiles>& files, const Path& path);

}  // namespace embank
