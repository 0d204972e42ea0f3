#pragma once

#include <list>

#include "actors/change_plan.h"

namespace embank {

using AnyCall = std::variant<CallPtr<Hello>, CallPtr<Describe>, CallPtr<Read>, CallPtr<Scan>,
                             CallPtr<ReadDense>, CallPtr<Change>, CallPtr<Resolve>>;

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

  Coordinator(std::uint64_t epoch, StoreSettings settings, Outbox& outbox);

  void submit(const AnyCall& call);
  void on_staged(Staged staged);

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
    std::vector<std::pair<TableId, std::uint32_t>> shards;  // Where it is staged.
    std::size_t unanswered = 0;
    bool large = false;
    bool applied = false;
  };

  struct WaitingRead {
    AnyCall call;
    Version min_version = 0;
    Clock::time_point deadline;
  };

  void start(const CallPtr<Hello>& call);
  void start(const CallPtr<Describe>& call);
  void start(const CallPtr<Read>& call);
  void start(const CallPtr<Scan>& call);
  void start(const CallPtr<ReadDense>& call);
  void start(const CallPtr<Change>& call);
  void start(const CallPtr<Resolve>& call);

  std::optional<Error> reason_to_refuse(const CallState& call) const;
  template <class Request>
  bool must_wait(const CallPtr<Request>& call);
  void send_part(CallState& call, TableId table, std::uint32_t shard, ShardTask task);
  template <class Task>
  void send_to(std::pair<TableId, std::uint32_t> shard, Task task);

  void propose_staged(ClientId client);
  void drop_orphans();
  void carry_out(const Decisions& decisions);
  void apply(const Commit& commit);
  void answer(Ticket ticket, const Verdict& verdict);

  const Catalog& catalog() const { return lead_.catalog(); }
  Stamp stamp() const { return {epoch_, catalog().version}; }

  std::uint64_t epoch_;
  StoreSettings settings_;
  Outbox& outbox_;
  Lead lead_;
  std::map<Ticket, InFlight> changes_;
  Ticket last_ticket_ = 0;
  std::map<ClientId, std::deque<Ticket>> staging_;  // Not yet proposed.
  std::list<WaitingRead> waiting_reads_;
  bool shutting_down_ = false;
};

}  // namespace embank
