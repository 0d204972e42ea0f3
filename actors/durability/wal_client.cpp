#include "actors/durability/wal_client.h"

namespace embank {

// About what a record takes besides a change's ids and numbers, or a decision's steps.
constexpr std::uint64_t kRecordOverhead = 128;

std::uint64_t log_limit(const StorageSettings& storage, std::uint64_t store_bytes,
                        std::uint64_t room) {
  if (storage.max_log_bytes) return *storage.max_log_bytes;
  // Checkpoints then add at most an eighth to what the disk must write.
  constexpr std::uint64_t kLogPerStore = 8;
  // The log can reach twice its limit. That leaves room for a full checkpoint, and half the rest.
  const std::uint64_t fitting = (room - std::min(room, store_bytes)) / 4;
  return std::max(storage.least_log_limit(), std::min(kLogPerStore * store_bytes, fitting));
}

void WalClient::open(const StoreState& state) {
  blocked_ = state.log ? state.log->blocked() : std::nullopt;
  writer_ = state.log ? runtime_.spawn(state.log) : nullptr;
  logged_ = node_.version();
  bytes_ = state.log_bytes;
}

StorageStatus WalClient::storage_status() const {
  const StorageSettings& storage = node_.settings.storage;
  return {durability_name(storage.data_dir.empty() ? Durability::checkpoint : storage.durability),
          bytes_, storage.checkpoint_dir};
}

Error WalClient::failure_to_stop(const Error& no_checkpoint, bool base_is_lost) const {
  if (!logs_changes() || !(is_lost_ || base_is_lost)) return no_checkpoint;
  return {ErrorKind::outcome_unknown,
          concat(no_checkpoint.what(), ". And the log cannot bring the store back, because ",
                 is_lost_ ? "it was deleted or moved"
                          : "the checkpoint that it goes on from is damaged or gone")};
}

void WalClient::send(LogTask task) {
  flush();
  if (writer_) writer_->send(std::move(task));
}

void WalClient::flush() {
  if (!unsent_.empty()) writer_->send(std::exchange(unsent_, {}));
}

void WalClient::log_change(Ticket ticket, Change change) {
  if (!logs_changes()) return;
  bytes_ += payload_bytes(change) + kRecordOverhead;
  send(LoggedChange{ticket, std::move(change)});
}

void WalClient::log_decision(std::shared_ptr<const Decision> decision) {
  if (!logs_changes()) return;
  bytes_ += std::span(decision->steps).size_bytes() + kRecordOverhead;
  unsent_.push_back(std::move(decision));
  // The reply waits for the log, so the log must get a core before the shards take them all.
  if (node_.settings.cluster.is_single()) flush();
}

void WalClient::log_abort(const ChangeId& id, const std::shared_ptr<CallState>& call) {
  if (!logs_changes()) return;
  call->add_parts(1);
  bytes_ += kRecordOverhead;
  send(AbortTask{id, call});
}

void WalClient::cut(const CutTask& task) {
  ++receipts_due_;
  bytes_at_cut_ = bytes_;
  send(task);
}

void WalClient::cover(Version version, std::uint64_t checkpoint) {
  bytes_ -= std::exchange(bytes_at_cut_, 0);
  send(CoveredTask{version, checkpoint});
}

void WalClient::probe() {
  if (!writer_ || node_.failure) return;
  ++receipts_due_;
  send(ProbeTask());
}

bool WalClient::on_logged(const Logged& logged) {
  if (!logged.failure) logged_ = logged.version;
  blocked_ = logged.closed ? std::nullopt : logged.blocked;
  receipts_due_ -= logged.receipts;
  if (logged.closed) writer_ = nullptr;
  if (const StorageSettings& storage = node_.settings.storage;
      logged.free_bytes && !storage.max_log_bytes) {
    const std::uint64_t limit =
        log_limit(storage, node_.context.memory->status().used, *logged.free_bytes + bytes_);
    growth_ = static_cast<double>(limit) / static_cast<double>(storage.least_log_limit());
  }
  if (!logged.is_lost || std::exchange(is_lost_, true) || !logs_changes()) return false;
  node_.context.warn(logged.blocked.value().what());
  return true;
}

void WalClient::watch_deadline(Clock::time_point deadline) {
  if (logs_changes()) alarm_ = std::min(alarm_, deadline);
}

void WalClient::tick(Clock::time_point now) {
  now_ = now;
  stall_.reset();
  if (alarm_ > now) return;
  alarm_ = Clock::time_point::max();
  stall_ = blocked_ ? blocked_->what() : runtime_.stalled_log();
}

bool WalClient::is_overdue(const CallState& call) {
  constexpr auto kNextLook = std::chrono::milliseconds(50);
  if (stall_ && call.deadline <= now_) return true;
  watch_deadline(call.deadline > now_ ? call.deadline : now_ + kNextLook);
  return false;
}

Error WalClient::overdue_error(ErrorKind kind) const {
  return {kind, node_.named("the call waited for the log, and " + stall_.value_or("gave up"))};
}

}  // namespace embank
