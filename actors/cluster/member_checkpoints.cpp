#include "actors/cluster/member_checkpoints.h"

namespace embank {

void MemberCheckpoints::open_epoch(const std::optional<Base>& base) {
  newest_ = base ? std::optional(base->version) : std::nullopt;
}

void MemberCheckpoints::on_append(const Append& append) {
  if (running_ && (!append.marker || append.marker->checkpoint != running_->id)) {
    end(append.published == running_->id, append.keeps_log);
  }
  published_ = append.published;
  error_ = append.checkpoint_error;
}

void MemberCheckpoints::on_marker(const Marker& marker) {
  if (!marker.owed || running_ || node_.version() < marker.version) return;
  running_ = Running{marker.checkpoint, marker.version};
  if (node_.version() > marker.version) return fail("it is past that version");
  if (marker.parent && marker.parent < newest_) return fail("it knows of a later parent");
  if (const std::optional<std::string> hang = runtime_.hung_disk()) return fail(*hang);
  BeginTask task = checkpointer_.describe_checkpoint(marker.checkpoint, !marker.parent, progress_);
  task.parent_version = marker.parent;
  checkpointer_.begin(std::move(task));
}

void MemberCheckpoints::fail(const std::string& why) {
  running_.value().files = NodeFiles{.checkpoint = running_->id, .failure = why};
}

bool MemberCheckpoints::on_written(const NodeFiles& files) {
  if (!running_ || running_->id != files.checkpoint) return false;
  running_->files = files;
  return true;
}

// The shards are told from here, because the checkpointer's word could come after the next marker.
void MemberCheckpoints::end(bool published, bool keeps_log) {
  const std::optional<Running> ended = std::exchange(running_, std::nullopt);
  if (!ended) return;
  shards_.settle(published);
  checkpointer_.send(EndShareTask{ended->id, ended->version, published, keeps_log});
  if (!published) return;
  wal_.cover(ended->version, ended->id);
  newest_ = ended->version;
}

// The lead cannot see this node's disk, and would wait for the files for ever.
void MemberCheckpoints::watch_disk() {
  if (!running_ || running_->files) return;
  if (const std::optional<std::string> hang = runtime_.hung_disk()) fail(*hang);
}

Version MemberCheckpoints::maybe_saved() const {
  const bool is_written = running_ && running_->files && running_->files->failure.empty();
  return is_written ? running_->version : newest_.value_or(0);
}

void MemberCheckpoints::inform(Heartbeat& heartbeat) const {
  heartbeat.checkpoint = newest_.value_or(0);
  heartbeat.published = published_;
  heartbeat.progress = progress_->done;
  if (running_) heartbeat.share = running_->files;
}

}  // namespace embank
