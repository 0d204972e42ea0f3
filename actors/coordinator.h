#pragma once

#include <set>

#include "actors/cluster/membership.h"
#include "actors/commit/change_plan.h"
#include "actors/commit/prepared_parts.h"
#include "actors/durability/checkpoint_jobs.h"
#include "actors/durability/checkpointer.h"

namespace embank {

// From another node of the cluster.
struct PeerEvent {
  NodeNumber node = 0;
  std::optional<std::string> message;  // Empty as the link comes up, and none as it breaks.
};

// A node's front door. It queues reads and changes to its shards in one order, so that a read sees
// one version. A change is prepared on its shards, committed by the lead, and then applied.
// In a cluster, every node keeps a copy of the lead's state, which follows the lead's decisions.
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
    // The shards of `from` serve `to` from now on.
    virtual void hand_over(TableId from, const TableInfo& to) = 0;
    virtual void send(TableId table, std::uint32_t shard, ShardTask task) = 0;
    virtual void send(DenseTask task) = 0;
  };

  // The actor, if any, that has more in its mailbox than should wait for a disk.
  enum class FullQueue : std::uint8_t { none, log, checkpoint };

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

    // The defaults are those of a disk that always keeps up. When a full queue has room again,
    // tick() must be called.
    virtual FullQueue full_queue() { return FullQueue::none; }
    // Says so if the log has made no progress for a moment.
    virtual std::optional<std::string> stalled_log() { return std::nullopt; }
    // Says so if an operation on any file has taken too long to be waited for.
    virtual std::optional<std::string> hung_disk() { return std::nullopt; }
  };

  class ClusterOutbox {
   public:
    virtual ~ClusterOutbox() = default;
    // It may be lost.
    virtual void send(NodeNumber to, std::string message) = 0;
    virtual Placement placement(const std::string& device) = 0;
    // The node has joined the others, or found them away.
    virtual void ready() = 0;
    // This node can never serve as it was started.
    virtual void stop(const Error& reason) = 0;
  };

  // An empty store in memory.
  Coordinator(std::uint64_t epoch, StoreSettings settings, Outbox& outbox,
              ClusterOutbox* cluster = nullptr);

  // Goes on from that state, whose lead it takes. Its shards must have been adopted.
  void resume(StoreState& state, StorageOutbox& storage);

  void submit(const AnyCall& call);
  void submit_all(const std::vector<AnyCall>& calls);
  void on_prepared(const Prepared& prepared);
  void on_logged(const Logged& logged);
  void on_news(const JobNews& news);
  void on_peer(const PeerEvent& event);

  // Ends the waiting calls whose deadline has passed or whose caller is gone. Call it then, and at
  // next_deadline(), which any event can move.
  void tick(Clock::time_point now);
  std::optional<Clock::time_point> next_deadline() const;

  const Catalog& catalog() const { return sequencer_.catalog(); }

  // Ends the calls that wait for others, and refuses new ones.
  void shut_down();

 private:
  // A change between its arrival and its outcome.
  struct InFlight {
    std::shared_ptr<CallState> call;
    ChangeReply* reply = nullptr;  // In the call.
    bool resolving = false;
    Proposal proposal;
    std::vector<ShardName> shards;  // Where it is prepared.
    std::size_t unanswered = 0;
    bool large = false;
    bool applied = false;
    bool logged = false;
    // Of a commit request.
    ChangeId id;
    std::vector<PartTicket> parts;                 // Those that it holds the claim to.
    std::shared_ptr<const Change> commit_request;  // Unless it is a push.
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

  // Of a cluster's lead, within one epoch.
  struct Leading {
    bool awaits_all = false;
    bool tables_are_due = true;
    Version replayed_to = 0;
    bool must_go_back = false;
    bool all_have_joined = false;
    bool job_awaits_members = false;
    std::uint32_t beats_until_rollback = 0;  // After one has failed.
    std::optional<Marker> marker;
    std::uint64_t published = 0;
    bool keeps_logs = false;  // As the news of that checkpoint said.
    bool is_refused = false;  // It has lost what a member has, and has been told to stop.
  };

  // Of a member. Report and Append explain most of it.
  struct Following {
    struct CheckpointPart {
      std::uint64_t checkpoint = 0;
      Version version = 0;
      std::vector<ShardName> shards;
      std::optional<NodeFiles> written;
    };

    std::uint64_t lead_epoch = 0;
    std::uint64_t last_append = 0;
    std::uint64_t nonce = 0;
    std::uint64_t heartbeats = 0;
    std::uint64_t heartbeats_at_switch = 0;  // To that epoch.
    std::uint64_t silent_beats = 0;
    std::uint64_t reloaded_for = 0;
    std::uint64_t published = 0;
    Version reported = 0;
    Version checkpoint = 0;
    bool joined = false;
    bool has_served = false;

    bool lost_part = false;
    bool missed_append = false;
    std::string reason;
    std::string checkpoint_error;
    std::optional<CheckpointPart> share;
    std::shared_ptr<Progress> progress = std::make_shared<Progress>();
    CallPtr<JobRequest> leaving;
  };

  // About what the log's records take besides a change's ids and numbers.
  static constexpr std::uint64_t kRecordsOverhead = 256;

  void receive(const AnyCall& call);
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

  std::optional<Error> reason_to_refuse(const AnyCall& call) const;
  Error shutdown_error() const;
  std::optional<Error> rollback_since(Stamp seen) const;
  template <class Request>
  bool must_wait(const CallPtr<Request>& call);
  void send_part(CallState& call, TableId table, std::uint32_t shard, ShardTask task);
  template <class Task>
  void send_to(ShardName shard, Task task) {
    if (shard.first == kDenseTable) {
      outbox_.send(std::move(task));
    } else if (catalog().has_table(
                   shard.first)) {  // A dropped table took its prepared parts along.
      outbox_.send(shard.first, shard.second, std::move(task));
    }
  }

  void send_to_shards(ChangePlan plan);
  void propose_prepared(ClientId client);
  void drop_orphans();
  void carry_out(const Decisions& decisions);
  void wake_waiting(bool all = false);
  void apply(const Commit& commit);
  void apply_to_shards(const Commit& commit, std::map<ShardName, std::vector<Ticket>> prepared);
  void answer(Ticket ticket, const Outcome& outcome);
  void end_waiting(const Error& reason);

  // In coordinator_storage.cpp.
  bool logs_changes() const { return settings_.storage.logs_changes(); }
  bool runs_jobs() const { return leads() && settings_.storage.has_checkpoints(); }
  bool log_is_full() const;
  std::string checkpoint_error() const;
  Error full_log_error() const;
  void to_log(LogTask task);
  void probe_log();
  void flush_decisions();
  void send_to_log(Ticket ticket, Change change);
  void hold_until_logged(const std::shared_ptr<CallState>& call, bool took_version);
  void hold_until_abort_is_logged(const InFlight& resolving);
  void release_held();
  void fail(const Error& reason);
  enum class Pause : std::uint8_t { none, restore, log, disk, forming, joining, parts, backlog };
  Pause pause_for(const AnyCall& call) const;
  std::string describe(Pause pause) const;
  void expire_paused(Clock::time_point now);
  template <class Request>
  bool refuse_without_folder(const CallPtr<Request>& call) const;
  void advance();
  void start_jobs();
  void begin_checkpoint();
  std::vector<ShardName> mark_and_begin(BeginTask task);
  void finish_checkpoint(const JobNews& news);
  Error failure_to_stop(const Error& no_checkpoint) const;
  void record_restore();
  void close_log();
  void reload();
  void take_reloaded(const JobNews& news);
  void finish_restore(std::optional<Error> failure);
  StorageStatus storage_status();

  // In coordinator_disk.cpp.
  void note_full_queue();
  bool waits_for_disk(const AnyCall& call) const;
  std::string describe_disk_wait() const;
  void watch_disk(Clock::time_point now);
  void expire_unlogged(Clock::time_point now);

  // In coordinator_parts.cpp.
  void resume_in_cluster(StoreState& state);
  std::optional<Error> misdirected(const AnyCall& call) const;
  static bool is_part(const AnyCall& call);
  static bool is_renewal(const AnyCall& call);
  bool lacks_room_for(const AnyCall& call) const;
  void renew_part(const CallPtr<Change>& call);
  void prepare_part(const CallPtr<Change>& call);
  void on_part_prepared(const Prepared& prepared);
  void answer_part(Ticket ticket);
  void refuse_unanswered_parts(const Error& reason);
  void free_part(Ticket ticket);
  void apply(const Commit& commit, const std::shared_ptr<const Decision>& decision);
  void say_ready();
  void beat_if_due(Clock::time_point now);

  // In coordinator_lead.cpp.
  void resume_as_lead(StoreState& state);
  const Membership::Status& status();
  void claim_parts(Change& commit_request, InFlight& flight);
  void release_parts(const InFlight& flight);
  void decide(const Commit& commit);
  void send_appends();
  void on_member_event(const PeerEvent& event);
  void accept(NodeNumber node, Heartbeat heartbeat);
  void take_share(NodeNumber node, NodeFiles share);
  void fail_share(NodeNumber node, const std::string& why);
  void announce_checkpoint(const BeginTask& task);
  void end_checkpoint_in_cluster(const JobNews& news);
  std::uint64_t longest_log() const;
  void beat_as_lead();
  void watch_members();
  void refuse_to_lead(NodeNumber ahead);
  void note_comings_and_goings();
  void create_configured_tables();
  std::vector<NodeStatus> node_statuses() const;

  // In coordinator_member.cpp.
  void resume_as_member(const StoreState& state);
  void send_heartbeat(std::vector<Ticket> expired = {});
  void on_lead_event(const PeerEvent& event);
  void on_append(const Append& append);
  void follow(const Append& append);
  void adopt(const NodeIdentity& identity);
  bool follow(const std::shared_ptr<const Decision>& decision);
  bool wake(Ticket ticket);
  void on_marker(const Marker& marker);
  void end_share(bool published, bool keeps_log);
  void on_member_news(const JobNews& news);
  void leave();
  void watch_lead();

  bool in_cluster() const { return !settings_.cluster.is_single(); }
  // A node that is alone does too.
  bool leads() const { return settings_.leads(); }
  std::string describe_self() const { return settings_.cluster.describe(settings_.node); }
  Stamp stamp() const { return {history_.current(), catalog().version}; }

  History history_;
  StoreSettings settings_;
  StoreSettings settings_for_clients_;  // Without the configured tables, which may be thousands.
  Outbox& outbox_;
  Sequencer sequencer_;
  std::map<Ticket, InFlight> changes_;
  Ticket last_ticket_ = 0;
  std::map<ClientId, std::deque<Ticket>> preparing_;  // Not yet proposed.
  std::vector<WaitingRead> waiting_reads_;
  bool shutting_down_ = false;

  StorageOutbox* storage_ = nullptr;
  std::uint64_t store_ = 0;
  std::uint64_t folder_id_ = 0;
  std::map<ShardName, Version> applied_;  // For a checkpoint to check the shards against.
  Version logged_ = 0;
  std::deque<Held> held_;
  FullQueue full_queue_ = FullQueue::none;
  // No call that waits for the log has an earlier deadline.
  Clock::time_point log_alarm_ = Clock::time_point::max();
  std::uint64_t log_bytes_ = 0;
  std::uint64_t log_bytes_at_marker_ = 0;
  // From the log, for cuts and probes. A checkpoint may fail before the log gets to its cut.
  std::size_t receipts_due_ = 0;
  std::optional<Error> log_blocked_;
  bool log_is_lost_ = false;
  bool base_is_lost_ = false;  // The checkpoint that the log goes on from.
  bool has_probed_to_stop_ = false;
  CheckpointJobs jobs_;
  bool next_is_full_ = true;
  std::string checkpoint_created_;
  RestoreStep restore_step_ = RestoreStep::none;
  Stamp restore_to_;
  std::deque<AnyCall> paused_;
  std::optional<Error> failure_;  // Once it is set, every call is refused.
  std::uint64_t incarnation_ = 0;
  std::uint64_t checkpoints_begun_ = 0;

  ClusterOutbox* cluster_;
  Clock::time_point next_beat_;
  // A lead that starts gives its members this long to join, before it serves without them.
  std::uint32_t beats_of_grace_ = std::chrono::milliseconds(750) / kHeartbeat;
  bool said_ready_ = false;
  PreparedParts parts_;
  DecisionBatch unsent_decisions_;
  Membership membership_{settings_};
  Membership::Status status_;
  std::set<NodeNumber> reported_down_;
  Leading leading_;
  Following member_;
};

}  // namespace embank
