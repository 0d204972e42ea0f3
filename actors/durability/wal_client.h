#pragma once

#include "actors/node_state.h"
#include "actors/runtime.h"

namespace embank {

// The size of the log that starts a checkpoint, on a node whose tables take `store_bytes`. `room`
// is what the log has taken of its disk, and what is free there.
std::uint64_t log_limit(const StorageSettings& storage, std::uint64_t store_bytes,
                        std::uint64_t room);

// The coordinator's end of the write-ahead log. It sends the WalWriter its tasks, and knows from
// the answers which version is durable, how long the log is, and whether it can be written. What a
// store's settings do not ask to be logged, it leaves out.
class WalClient {
 public:
  WalClient(const NodeState& node, Runtime& runtime) : node_(node), runtime_(runtime) {}

  void open(const StoreState& state);
  // Whether there is a log. It may hold no changes, and only the store's epochs.
  bool is_open() const { return writer_ != nullptr; }
  bool logs_changes() const { return node_.settings.storage.logs_changes(); }

  // The newest version that is as durable as the settings ask.
  Version logged() const { return logs_changes() ? logged_ : node_.version(); }
  // About how many bytes were logged since the newest checkpoint, scaled down by as much as this
  // node's limit has grown. So the lead can hold every node's log against least_log_limit().
  std::uint64_t counted_bytes() const {
    return static_cast<std::uint64_t>(static_cast<double>(bytes_) / growth_);
  }
  // Past twice its limit, the log takes no change until a checkpoint has cut it.
  bool is_full() const {
    return logs_changes() && counted_bytes() / 2 > node_.settings.storage.least_log_limit();
  }
  // Why nothing can be written now.
  const std::optional<Error>& blocked() const { return blocked_; }
  // Whether its files were deleted or moved, so that only a checkpoint can keep a version.
  bool is_lost() const { return is_lost_ && logs_changes(); }
  // Whether every cut and probe has been answered.
  bool is_quiet() const { return receipts_due_ == 0; }
  // Fills in only the fields that do not depend on the node's role.
  StorageStatus storage_status() const;
  // The error for a node that stops without a checkpoint. Its kind is outcome_unknown if the log
  // cannot bring the store back either.
  Error failure_to_stop(const Error& no_checkpoint, bool base_is_lost) const;

  // The log answers it with Prepared, as a shard does.
  void log_change(Ticket ticket, Change change);
  // In a cluster, one event's decisions wait for flush(), so that they share a write and a sync.
  void log_decision(std::shared_ptr<const Decision> decision);
  void flush();
  void log_discard(Ticket ticket) {
    if (logs_changes()) send(DiscardTask{ticket});
  }
  // The call is not answered until the abort is durable.
  void log_abort(const ChangeId& id, const std::shared_ptr<CallState>& call);
  void log_identity(const NodeIdentity& identity) { send(identity); }

  // Begins a segment for a checkpoint, and later says that this checkpoint has been published.
  void cut(const CutTask& task);
  void cover(Version version, std::uint64_t checkpoint);
  // Has the writer check that the log is still there and could begin a segment.
  void probe();
  // If the log is blocked, has the writer check whether the disk has room again.
  void retry() {
    if (blocked_) send(DecisionBatch());
  }
  // Logged::closed answers it.
  void close() { send(CloseTask()); }

  // True if the news is that the log has been lost.
  bool on_logged(const Logged& logged);

  // While the log makes progress, a call may wait for it past its deadline, since the answer is
  // near. So deadlines are noted as calls begin, and once one has passed, tick() looks for a stall.
  void watch_deadline(Clock::time_point deadline);
  void tick(Clock::time_point now);
  Clock::time_point next_deadline() const { return alarm_; }
  // These two are for use after tick(), in the same event, on each call that waits for the log.
  bool is_overdue(const CallState& call);
  Error overdue_error(ErrorKind kind) const;

 private:
  void send(LogTask task);

  const NodeState& node_;
  Runtime& runtime_;
  MailboxPtr<LogTask> writer_;
  DecisionBatch unsent_;
  Version logged_ = 0;
  std::uint64_t bytes_ = 0;
  std::uint64_t bytes_at_cut_ = 0;
  double growth_ = 1;  // The log's limit, over the least that it can be.
  std::size_t receipts_due_ = 0;
  std::optional<Error> blocked_;
  bool is_lost_ = false;
  Clock::time_point alarm_ = Clock::time_point::max();  // No waiting call has an earlier deadline.
  Clock::time_point now_;
  std::optional<std::string> stall_;
};

}  // namespace embank
