#include "tests/actors/simulated_operator.h"

#include <doctest/doctest.h>

#include "actors/recovery/consent.h"

namespace embank::testing {

SimulatedOperator::SimulatedOperator(SimulatedCluster& cluster, const StorageSettings& storage)
    : cluster_(cluster), folder_(storage.checkpoint_dir) {
  for (NodeNumber node = 0; node < cluster.size(); ++node) {
    nodes_.push_back({cluster.usual_data_dir(node), concat("/other", node)});
  }
  cluster.on_refusal = [this](NodeNumber node, const Error& reason) { on_refusal(node, reason); };
}

void SimulatedOperator::start(NodeNumber node) {
  // A lead with neither its log nor the checkpoints could not be told from that of a new cluster.
  if (node == cluster_.lead() && mount_ && log_of(node).segments().empty()) return;
  Node& own = nodes_[node];
  const bool consents = std::exchange(own.was_told_of_loss, false) && has_destroyed_;
  has_consented_ = has_consented_ || consents;
  own.needs_restart = false;
  if (node == cluster_.lead() && own.data_dir == full_disk_) may_have_lost_an_epoch_ = true;
  cluster_.start(node, {own.data_dir, consents});
  // A lead starts on the bare mount point only after a full checkpoint has made that the store's
  // folder, so the old mount must not come back.
  if (node == cluster_.lead() && cluster_.is_running(node)) mount_.reset();
}

void SimulatedOperator::on_refusal(NodeNumber node, const Error& reason) {
  INFO("node ", node, ": ", std::string(reason.what()));
  REQUIRE((mistakes_ > 0 || has_destroyed_));
  ++refusals_;
  if (is_borrowing_ || reason.kind() == ErrorKind::out_of_capacity) return;
  Node& own = nodes_[node];
  own.was_told_of_loss = std::string_view(reason.what()).find(kAcceptLoss) != std::string::npos;
  if (!has_destroyed_) std::swap(own.data_dir, own.other_data_dir);
}

void SimulatedOperator::make_mistake(NodeNumber node, bool holds_pushes) {
  ++mistakes_;
  switch (cluster_.draw(6)) {
    case 0:
      return change_directory(node);
    case 1:
      return borrow_directory(node);
    case 2:  // With all logs swapped, the checkpoints belong to another cluster.
      for (NodeNumber each = 0; each < cluster_.size(); ++each) change_directory(each);
      return;
    case 3:
      if (holds_pushes && !mount_) drop_mount();
      return;
    default:
      full_disk_ = nodes_[node].data_dir;
      cluster_.files()->fill_disk(full_disk_);
  }
}

void SimulatedOperator::change_directory(NodeNumber node) {
  cluster_.kill(node);
  std::swap(nodes_[node].data_dir, nodes_[node].other_data_dir);
}

void SimulatedOperator::borrow_directory(NodeNumber node) {
  const NodeNumber owner = (node + 1) % cluster_.size();
  if (owner == node || log_of(owner).segments().empty()) return;
  cluster_.kill(node);
  cluster_.kill(owner);
  is_borrowing_ = true;
  cluster_.start(node, {nodes_[owner].data_dir});
  is_borrowing_ = false;
  REQUIRE_FALSE(cluster_.is_running(node));
}

void SimulatedOperator::drop_mount() {
  FileSystem& files = *cluster_.files();
  mount_ = concat("/mount", mistakes_);
  files.rename(folder_, *mount_);
  files.make_directory(folder_);
  files.sync_directory("/");
}

void SimulatedOperator::mend_disks() {
  full_disk_.clear();
  cluster_.files()->fill_disk({});
  if (!mount_) return;
  FileSystem& files = *cluster_.files();
  files.rename(folder_, mount_->string() + "-hidden");
  files.rename(*std::exchange(mount_, {}), folder_);
  files.sync_directory("/");
}

void SimulatedOperator::mend_all() {
  mend_disks();
  for (NodeNumber node = 0; node < cluster_.size(); ++node) {
    if (nodes_[node].needs_restart) cluster_.kill(node);
    if (!cluster_.is_running(node)) start(node);
  }
}

LogFolder SimulatedOperator::log_of(NodeNumber node) const {
  return {*cluster_.files(), Path(nodes_[node].data_dir) / "log"};
}

void SimulatedOperator::wipe(NodeNumber node) {
  has_destroyed_ = nodes_[node].needs_restart = true;
  const LogFolder log = log_of(node);
  for (const std::string& name : log.files().list(log.path()))
    log.files().remove(log.path() / name);
}

std::optional<std::pair<Path, std::uint64_t>> SimulatedOperator::position_in_log(NodeNumber node) {
  has_destroyed_ = true;
  const LogFolder log = log_of(node);
  if (log.segments().empty()) return std::nullopt;
  const Path newest = log.segment(log.segments().back());
  SegmentReader reader(log.files(), newest);
  const std::uint64_t first = reader.offset();
  while (reader.next()) continue;
  return std::pair(newest, first + cluster_.draw(reader.offset() - first + 1));
}

void SimulatedOperator::cut_log_short(NodeNumber node) {
  if (const auto position = position_in_log(node))
    cluster_.files()->content(position->first).resize(position->second);
}

void SimulatedOperator::damage_log(NodeNumber node) {
  const auto position = position_in_log(node);
  if (!position) return;
  std::string& bytes = cluster_.files()->content(position->first);
  if (position->second < bytes.size()) ++bytes[position->second];
}

}  // namespace embank::testing
