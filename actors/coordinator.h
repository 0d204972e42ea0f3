#pragma once

#include <list>

#include "actors/change_plan.h"
#include "actors/checkpoint_jobs.h"
#include "actors/checkpointer.h"

namespace embank {

// A node's front door. It queues reads and changes to its shards in one order, so that a read sees
// one version. A change is staged on its shards, committed by the lead, and then applied.
//
// It has no thread, clock or socket: events come in as calls, and actions go out through Outbox.
class Coordinator {
 public:
  // Tasks for one shard must arrive in the order sent, and never before the call returns.
  class Outbox {
   public:
    virtual ~Outbox() = default;
    virtual void start_shards(const TableInfo& table) = 0;
    virtual void stop_shards(TableId table) = 0;
    virtual void send(TableId table, std::uint32_t shard, ShardTask task) = 0;
    virtual void send(DenseTask task) = 0;
  };

  class StorageOutbox {
   public:
    virtual ~StorageOutbox() = default;
    virtual void send(LogTask task) = 0;
    virtual void send(CheckpointerTask task) = 0;
    virtual std::shared_ptr<Snapshot> make_snapshot() = 0;
    // Lets the checkpointer reach that shard.
    virtual void connect(ShardName shard, BeginTask::Source& source) = 0;
    // With the dense parameters and the log.
    virtual void stop_all_shards() = 0;
    virtual void adopt(const StoreState& state) = 0;
    virtual void warn(const std::string& text) = 0;
  };

  // An empty store in memory.
  Coordinator(std::uint64_t epoch, StoreSettings settings, Outbox& outbox);

  // Goes on from that state, whose lead it takes. Its shards must have been adopted.
  void resume(StoreState& state, StorageOutbox& storage);

  void submit(const AnyCall& call);
  void on_staged(const Staged& staged);
  void on_logged(const Logged& logged);
  void on_news(const JobNews& news);

  // Ends the waiting calls whose deadline has passed or whose caller is gone. Call it then, and at
  // next_deadline(), which any event can move.
  void tick(Clock::time_point now);
  std::optional<Clock::time_point> next_deadline() const;

  // Ends the calls that wait for others, and refuses new ones.
  void shut_down();

 private:
  // A change between its arrival and its verdict.
  struct InFlight {
    std::shared_ptr<CallState> call;
    Outcome* outcome = nullptr;  // In the call.
    bool resolving = false;
    Proposal proposal;
    std::vector<ShardName> shards;  // Where it is staged.
    std::size_t unanswered = 0;
    bool large = false;
    bool applied = false;
    std::uint64_t log_bytes = 0;  // 0 unless it was sent to the log.
  };

  struct Held {
    std::shared_ptr<CallState> call;
    Version version = 0;
    bool took_version = false;
  };

  // While the checkpoint is checked, the step is `none`. In the others, calls wait.
  enum class RestoreStep : std::uint8_t { none, quieting, replacing };

  struct WaitingRead {
    AnyCall call;
    Version min_version = 0;
    Clock::time_point deadline;
  };

  void admit(const AnyCall& call);
  void start(const CallPtr<Hello>& call);
  void start(const CallPtr<Describe>& call);
  void start(const CallPtr<Read>& call);
  void start(const CallPtr<Scan>& call);
  void start(const CallPtr<ReadDense>& call);
  void start(const CallPtr<Change>& call);
  void start(const CallPtr<Resolve>& call);
  void start(const CallPtr<JobRequest>& call);
  void start(const CallPtr<ListCheckpoints>& call);
  void start(const CallPtr<ReadCheckpoint>& call);

  std::optional<Error> reason_to_refuse(const CallState& call) const;
  std::optional<Error> rollback_since(Stamp seen) const;
  template <class Request>
  bool must_wait(const CallPtr<Request>& call);
  void send_part(CallState& call, TableId table, std::uint32_t shard, ShardTask task);
  template <class Task>
  void send_to(ShardName shard, Task task) {
    if (shard.first == kDenseTable) {
      outbox_.send(std::move(task));
    } else if (catalog().has_table(shard.first)) {  // A dropped table took its staged parts along.
      outbox_.send(shard.first, shard.second, std::move(task));
    }
  }

  void propose_staged(ClientId client);
  void drop_orphans();
  void carry_out(const Decisions& decisions);
  void apply(const Commit& commit);
  void answer(Ticket ticket, const Verdict& verdict);
  void end_waiting(const Error& reason);

  // In coordinator_storage.cpp.
  bool logs_changes() const { return settings_.storage.logs_changes(); }
  bool log_is_full() const;
  void send_to_log(Ticket ticket, Change change, InFlight& flight);
  void hold_until_logged(const std::shared_ptr<CallState>& call, bool took_version);
  void release_held();
  void fail(const Error& reason);
  bool must_pause(const AnyCall& call) const;
  void expire_paused(Clock::time_point now);
  template <class Request>
  bool refuse_without_folder(const CallPtr<Request>& call) const;
  void advance();
  void begin_checkpoint();
  void finish_checkpoint(const JobNews& news);
  void record_restore();
  void reload();
  void finish_restore(std::optional<Error> failure);
  StorageStatus storage_status();

  const Catalog& catalog() const { return lead_.catalog(); }
  Stamp stamp() const { return {history_.current(), catalog().version}; }

  History history_;
  StoreSettings settings_;
  Outbox& outbox_;
  Lead lead_;
  std::map<Ticket, InFlight> changes_;
  Ticket last_ticket_ = 0;
  std::map<ClientId, std::deque<Ticket>> staging_;  // Not yet proposed.
  std::list<WaitingRead> waiting_reads_;
  bool shutting_down_ = false;

  StorageOutbox* storage_ = nullptr;
  std::uint64_t store_ = 0;
  std::map<ShardName, Version> applied_;  // For a checkpoint to check the shards against.
  Version logged_ = 0;
  std::deque<Held> held_;
  std::uint64_t log_bytes_ = 0;
  std::uint64_t log_bytes_at_marker_ = 0;
  CheckpointJobs jobs_;
  bool next_is_full_ = true;
  RestoreStep restore_step_ = RestoreStep::none;
  Stamp restore_to_;
  std::deque<AnyCall> paused_;
  std::optional<Error> failure_;  // Once it is set, every call is refused.
};

}  // namespace embank
