#include "node/serving/checkpoint_reads.h"

namespace embank {

CheckpointReads::CheckpointReads(ReadableFiles& files)
    : files_(files), thread_([this] { run(); }) {}

void CheckpointReads::submit(const AnyCall& call, const ServedVersion& served) {
  state_of(call).add_parts(1);
  const std::lock_guard lock(mutex_);
  tasks_.push_back({call, served.directory, served.id});
  changed_.notify_one();
}

void CheckpointReads::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void CheckpointReads::run() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    const Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    // Not do_part(): these calls lend no memory, and a client that leaves must not wait for a disk.
    state_of(task.call).finish_part(failure_of([&] {
      const auto* const list = std::get_if<CallPtr<ListCheckpoints>>(&task.call);
      list != nullptr ? answer(task, **list)
                      : answer(task, *std::get<CallPtr<ReadCheckpoint>>(task.call));
    }));
  }
}

// Oldest first, so the served one is last.
Checkpoints CheckpointReads::visible(const CheckpointFolder& folder, const Task& task) {
  manifests_.forget_unused();
  const auto served =
      std::ranges::find(folder.all(), task.id, [](const auto& each) { return each.manifest.id; });
  // The saves before it may have gone too, and an older one must not pass for the newest.
  if (served == folder.all().end()) {
    throw Error(ErrorKind::not_found, concat("the checkpoint that this follower serves, ",
                                             printable(task.directory.string()), ", is gone"));
  }
  const Lineage lineage{served->manifest.history, served->manifest.version};
  Checkpoints found;
  readable_.clear();
  for (auto each = folder.all().begin(); each <= served; ++each) {
    if (!lineage.includes(each->manifest.stamp())) continue;
    readable_[each->directory.filename()] = each->directory;
    if (found.empty() || found.back()->manifest.id != each->manifest.id) found.push_back(&*each);
  }
  return found;
}

void CheckpointReads::answer(const Task& task, Call<ListCheckpoints>& call) {
  const CheckpointFolder folder(files_, task.directory.parent_path(), {}, &manifests_);
  const std::optional<WhichCheckpoint>& only = call.request.only;
  if (!only || !only->id.empty()) folder.tags();  // This throws if they are damaged.
  std::vector<CheckpointInfo> all = folder.describe(visible(folder, task));
  // The trainer may have gone back, but this is still the history that the follower serves.
  for (CheckpointInfo& each : all) each.abandoned = false;
  if (!only) return void(call.reply.checkpoints = std::move(all));
  const auto found = std::find_if(all.rbegin(), all.rend(),
                                  [&](const CheckpointInfo& each) { return only->matches(each); });
  if (found == all.rend()) {
    throw Error(ErrorKind::not_found,
                concat("there is no checkpoint ", only->describe(), " up to version ",
                       all.back().version, ", which this follower serves"));
  }
  call.reply.checkpoints = {*found};
}

void CheckpointReads::answer(const Task& task, Call<ReadCheckpoint>& call) {
  check_checkpoint_read(call.request);
  const std::string& name = call.request.directory;
  if (!readable_.contains(name)) {
    visible(CheckpointFolder(files_, task.directory.parent_path(), {}, &manifests_), task);
  }
  // Anything may lie beside a checkpoint, and only what the follower lists is for its clients.
  if (!readable_.contains(name)) {
    throw Error(ErrorKind::not_found, "this follower has no checkpoint " + quote(name));
  }
  read_checkpoint_file(files_, readable_.at(name), call.request, call.reply);
}

}  // namespace embank
