#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "actors/call.h"
#include "node/serving/served_version.h"
#include "storage/checkpoint/checkpoint_folder.h"

namespace embank {

// Answers a follower's clients about checkpoints: which there are, and the bytes of their files. It
// shows the served checkpoint and those that led to it, and keeps none from being pruned. It has a
// thread of its own, so that no pull waits for the disk.
class CheckpointReads {
 public:
  // The files must outlive it.
  explicit CheckpointReads(ReadableFiles& files);
  ~CheckpointReads() { stop(); }

  // Adds a part to the call, which is a ListCheckpoints or a ReadCheckpoint. Not after stop().
  void submit(const AnyCall& call, const ServedVersion& served);
  // Returns when every call has been answered.
  void stop();

 private:
  struct Task {
    AnyCall call;
    // Of the checkpoint that was served when the call came.
    Path directory;
    std::uint64_t id = 0;
  };

  void run();
  Checkpoints visible(const CheckpointFolder& folder, const Task& task);
  void answer(const Task& task, Call<ListCheckpoints>& call);
  void answer(const Task& task, Call<ReadCheckpoint>& call);

  ReadableFiles& files_;
  ManifestCache manifests_;
  std::map<std::string, Path> readable_;  // The directories that were last visible, by name.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace embank
