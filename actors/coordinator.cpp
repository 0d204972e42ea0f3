#include "actors/coordinator.h"

#include "actors/commit/catalog_limits.h"
namespace embank {
namespace {

// A larger change is answered only once it is applied, so that its client does not fill a second
// buffer while the first is still held.
constexpr std::uint64_t kLargeChangeBytes = std::uint64_t{16} << 20;

ReadResult prepare_result(const Read& read, const ReadPart& part, const TableSpec& spec,
                          std::uint64_t& budget) {
  if (part.device) return {{.dim = spec.dim, .rows = part.out}};
  const std::size_t count = part.ids.size();
  if (count > kMaxBatchIds) throw table_error(spec.name, "too many ids");
  check_vocabulary(spec, part.ids);
  charge_reply(read, spec, count, budget);
  if (read.kind == ReadKind::contains)
    return {.present = Array<std::uint8_t>::uninitialized(count)};
  if (part.out.empty()) return {allocate_rows(spec, count, read.kind == ReadKind::retrieve)};
  check_matrix(spec, "out", part.out.size(), count, spec.dim);
  return {{.dim = spec.dim, .rows = part.out}};
}

}  // namespace

Coordinator::Coordinator(std::uint64_t epoch, StoreSettings settings, Outbox& outbox,
                         ClusterOutbox* cluster)
    : history_{{Epoch{epoch}}},
      settings_(std::move(settings)),
      settings_for_clients_(settings_),
      outbox_(outbox),
      sequencer_(epoch, settings_.training),
      jobs_(settings_.storage),
      cluster_(cluster) {
  settings_for_clients_.tables.clear();
}

void Coordinator::submit(const AnyCall& call) {
  receive(call);
  advance();
}

void Coordinator::submit_all(const std::vector<AnyCall>& calls) {
  for (const AnyCall& call : calls) receive(call);
  advance();
}

void Coordinator::receive(const AnyCall& call) {
  const auto* const hello = std::get_if<CallPtr<Hello>>(&call);
  if (in_cluster() && hello != nullptr && (*hello)->request.layout_only) {
    (*hello)->reply.settings = settings_for_clients_;
    return (*hello)->finish_part();
  }
  const auto* const job = std::get_if<CallPtr<JobRequest>>(&call);
  if (!leads() && job != nullptr && (*job)->request.kind == JobRequest::Kind::last) {
    member_.leaving = *job;
    send_heartbeat();
  } else if (std::optional<Error> refusal = misdirected(call)) {
    state_of(call).finish_part(std::move(refusal));
  } else if (is_renewal(call)) {
    renew_part(std::get<CallPtr<Change>>(call));
  } else {
    note_full_queue();
    pause_for(call) != Pause::none ? paused_.push_back(call) : admit(call);
  }
}

void Coordinator::admit(const AnyCall& call) {
  std::visit(
      [&]<class Request>(const CallPtr<Request>& typed) {
        typed->reply.stamp = stamp();
        if (auto refusal = reason_to_refuse(call)) return typed->finish_part(std::move(refusal));
        // A member hears of a version a little later than the client that made it.
        if (!leads() && typed->seen.epoch != 0 && typed->seen.version > catalog().version) {
          return waiting_reads_.push_back({call, typed->seen.version, typed->deadline});
        }
        if constexpr (requires { typed->request.id.client; }) {
          const bool earlier = typed->seen.epoch != 0 && typed->seen.epoch != history_.current();
          if (earlier && !is_part(call)) sequencer_.readmit(typed->request.id.client);
        } else {
          hold_until_logged(typed, false);
        }
        start(typed);
      },
      call);
  if (logs_changes()) log_alarm_ = std::min(log_alarm_, state_of(call).deadline);
  note_full_queue();
}

std::optional<Error> Coordinator::reason_to_refuse(const AnyCall& call) const {
  if (const auto* const job = std::get_if<CallPtr<JobRequest>>(&call)) {
    const JobRequest::Kind kind = (*job)->request.kind;
    if (kind == JobRequest::Kind::last || kind == JobRequest::Kind::await) return std::nullopt;
  }
  if (failure_) return failure_;
  if (shutting_down_) return shutdown_error();
  const Stamp seen = state_of(call).seen;
  if (leads()) return rollback_since(seen);
  if (seen.epoch == 0 || history_.contains(seen)) return std::nullopt;
  // Only the lead can say whether that history is lost, or too new for this node.
  return Error(ErrorKind::outdated, concat(describe_self(), " is out of touch with the lead, ",
                                           settings_.cluster.describe(settings_.cluster.lead())));
}

// A cluster's clients wait for a node to come back.
Error Coordinator::shutdown_error() const {
  if (in_cluster()) return {ErrorKind::outdated, describe_self() + " is shutting down"};
  return {ErrorKind::unavailable, "the store is shutting down"};
}

std::optional<Error> Coordinator::rollback_since(Stamp seen) const {
  const bool same_epoch = seen.epoch == history_.current();
  if (seen.epoch == 0 ||
      (same_epoch ? seen.version <= catalog().version : history_.contains(seen))) {
    return std::nullopt;
  }
  const Version version = same_epoch ? catalog().version : history_.went_back_to(seen);
  const std::string node = in_cluster() ? "the cluster" : "node " + quote(settings_.node_name);
  const std::string text =
      same_epoch ? concat("this client has seen version ", seen.version,
                          ", but the store is at version ", version)
      : version == 0 && history_.epochs.size() == 1
          ? node + " started afresh: the store went back to version 0, and its tables are lost"
          : concat(node, " was restored or restarted: the store went back to version ", version,
                   ", and this client has seen version ", seen.version);
  return Error(ErrorKind::rolled_back, text, version, history_.current());
}

void Coordinator::send_part(CallState& call, TableId table, std::uint32_t shard, ShardTask task) {
  call.add_parts(1);
  try {
    outbox_.send(table, shard, std::move(task));
  } catch (...) {
    call.finish_part();
    throw;
  }
}

void Coordinator::start(const CallPtr<Hello>& call) {
  call->do_part([&] { call->reply = {stamp(), sequencer_.add_client(), settings_for_clients_}; });
}

void Coordinator::start(const CallPtr<Describe>& call) {
  call->do_part([&] {
    const Describe& request = call->request;
    Description& reply = call->reply;
    reply.settings = settings_for_clients_;
    reply.waiting_pushes = sequencer_.waiting_pushes();
    for (const std::string& name : request.tables)
      reply.tables.push_back(catalog().entry(name).info);
    if (request.everything) {
      if (settings_.storage.has_checkpoints()) reply.storage = storage_status();
      if (in_cluster() && leads()) reply.nodes = node_statuses();
      reply.tables.clear();
      for (const TableInfo* table : catalog().tables()) reply.tables.push_back(*table);
    }
    if (request.everything && catalog().has_dense()) {
      for (const auto& [name, shape] : catalog().dense().shapes)
        reply.dense.push_back({name, shape});
      reply.dense_steps = catalog().dense_entry().info.steps;
    }
    if (!request.usage) return;
    for (TableInfo& table : reply.tables) {
      table.shards.resize(table.spec.shards.value());
      for (std::uint32_t shard = 0; shard < table.shards.size(); ++shard) {
        send_part(*call, table.id, shard, UsageTask{call, &table.shards[shard]});
      }
    }
  });
}

template <class Request>
bool Coordinator::must_wait(const CallPtr<Request>& call) {
  if (call->request.min_version <= catalog().version) return false;
  waiting_reads_.push_back({call, call->request.min_version, call->deadline});
  return true;
}

void Coordinator::start(const CallPtr<Read>& call) {
  if (must_wait(call)) return;
  call->do_part([&] {
    const Read& request = call->request;
    ReadReply& reply = call->reply;
    reply.oldest_version = reply.stamp.version;
    struct Routed {
      TableId table;
      std::uint32_t shard;
      ReadTask task;
    };
    std::vector<Routed> routed;
    // All is checked and allocated first, so that a refused read leaves the caller's arrays alone.
    std::uint64_t budget = request.max_reply_bytes;
    for (std::size_t part = 0; part < request.parts.size(); ++part) {
      const ReadPart& asked = request.parts[part];
      const TableInfo& table = catalog().entry(asked.table.name, asked.table.id).info;
      reply.parts.push_back(prepare_result(request, asked, table.spec, budget));
      if (asked.device && !asked.out.empty()) {
        routed.push_back({table.id, asked.device->shard, ReadTask{call, part, {asked.ids}}});
      }
      if (asked.device || asked.ids.empty()) continue;
      std::vector<RoutedIds> shares =
          settings_.cluster.route_to_shards(settings_.node, asked.ids, table.spec);
      for (std::uint32_t shard = 0; shard < shares.size(); ++shard) {
        if (shares[shard].ids.empty()) continue;
        routed.push_back({table.id, shard, ReadTask{call, part, std::move(shares[shard])}});
      }
    }
    const Writes writes = writes_for(request.max_reply_bytes - budget);
    for (auto& [table, shard, task] : routed) {
      task.writes = writes;
      send_part(*call, table, shard, std::move(task));
    }
  });
}

void Coordinator::start(const CallPtr<Scan>& call) {
  call->do_part([&] {
    const Scan& request = call->request;
    const TableInfo& table = catalog().entry(request.table.name, request.table.id).info;
    check_shard(table.spec, request.shard);
    // A member's restart gives its rows new places within one epoch.
    const auto tag = static_cast<std::uint32_t>(in_cluster() ? incarnation_ : 0);
    if (in_cluster() && request.cursor != 0 && request.cursor >> 32 != tag) {
      throw Error(ErrorKind::unavailable,
                  concat("table ", quote(table.spec.name), ": ", describe_self(),
                         " was restarted during the scan: scan again"));
    }
    send_part(*call, table.id, request.shard, ScanTask{call, tag});
  });
}

void Coordinator::start(const CallPtr<ReadDense>& call) {
  if (must_wait(call)) return;
  call->do_part([&] {
    const Version changed_at = catalog().dense().changed_at;
    call->reply.changed = !call->request.since || changed_at > *call->request.since;
    if (!call->reply.changed) return;
    call->add_parts(1);
    outbox_.send(ReadDenseTask{call});
  });
}

void Coordinator::start(const CallPtr<Change>& call) {
  if (call->request.portion == Portion::part) return prepare_part(call);
  const Ticket ticket = ++last_ticket_;
  const bool large = host_bytes(call->request) > kLargeChangeBytes;
  // The shards hold what they need of the payload, and free it as soon as it is applied.
  Change request = std::exchange(call->request, {});
  ChangePlan plan = plan_change(ticket, request, catalog(), settings_);
  InFlight& change = changes_[ticket] = {call, &call->reply, false, std::move(plan.proposal)};
  change.proposal.deadline = call->deadline;
  change.large = large;
  change.shards = plan.shards();
  change.unanswered = change.shards.size();
  if (in_cluster()) {
    claim_parts(request, change);
  } else if (log_is_full()) {
    change.proposal.unlogged = full_log_error();
  } else if (logs_changes() && !change.proposal.refusal) {
    change.logged = true;
    ++change.unanswered;
    send_to_log(ticket, std::move(request));
  }
  send_to_shards(std::move(plan));
  preparing_[change.proposal.id.client].push_back(ticket);
  propose_prepared(change.proposal.id.client);
}

void Coordinator::send_to_shards(ChangePlan plan) {
  for (ChangePlan::ShardPart& part : plan.shard_parts) {
    outbox_.send(part.table, part.shard, std::move(part.task));
  }
  if (plan.dense_part) outbox_.send(std::move(*plan.dense_part));
}

void Coordinator::start(const CallPtr<Resolve>& call) {
  const Ticket ticket = ++last_ticket_;
  changes_[ticket] = {call, &call->reply, true, {.ticket = ticket, .id = call->request.id}};
  preparing_[call->request.id.client].push_back(ticket);
  propose_prepared(call->request.id.client);
}

void Coordinator::on_prepared(const Prepared& prepared) {
  if (in_cluster()) {
    on_part_prepared(prepared);
    return advance();
  }
  const auto found = changes_.find(prepared.ticket);
  // It may have been refused for taking too long.
  if (found == changes_.end() || found->second.unanswered == 0) return;
  InFlight& change = found->second;
  std::optional<Error>& refusal =
      prepared.by_log ? change.proposal.unlogged : change.proposal.refusal;
  if (!refusal) refusal = prepared.refusal;
  --change.unanswered;
  propose_prepared(change.proposal.id.client);
  advance();
}

// One client's changes go to the lead in the order of their arrival.
void Coordinator::propose_prepared(ClientId client) {
  std::deque<Ticket>& queue = preparing_[client];
  for (; !queue.empty() && changes_.at(queue.front()).unanswered == 0; queue.pop_front()) {
    InFlight& change = changes_.at(queue.front());
    const bool abandoned = change.call->abandoned();
    std::optional<Error>& refusal = change.proposal.refusal;
    if (shutting_down_ || failure_) refusal = failure_.value_or(shutdown_error());
    if (!refusal) refusal = exceeded_limit(change.proposal, catalog(), settings_);
    carry_out(change.resolving ? sequencer_.resolve(queue.front(), change.proposal.id)
                               : sequencer_.propose(std::move(change.proposal)));
    if (abandoned) drop_orphans();
  }
  if (queue.empty()) preparing_.erase(client);
}

void Coordinator::drop_orphans() {
  carry_out(sequencer_.drop_orphans(
      [&](Ticket ticket) { return changes_.at(ticket).call->abandoned(); }));
}

void Coordinator::carry_out(const Decisions& decisions) {
  for (const Commit& commit : decisions.commits) in_cluster() ? decide(commit) : apply(commit);
  // Before any answer, so that a client seldom gets to a member first.
  if (in_cluster() && !logs_changes() && !decisions.commits.empty()) send_appends();
  for (const auto& [ticket, outcome] : decisions.outcomes) answer(ticket, outcome);
  wake_waiting();
}

void Coordinator::wake_waiting(bool all) {
  for (WaitingRead& read : std::exchange(waiting_reads_, {})) {
    const bool may_go = all || read.min_version <= catalog().version;
    may_go ? admit(read.call) : waiting_reads_.push_back(std::move(read));
  }
}

void Coordinator::apply(const Commit& commit) {
  if (logs_changes()) to_log(LoggedCommit{commit.version, commit.tickets, commit.steps});
  std::map<ShardName, std::vector<Ticket>> prepared;
  for (const Ticket ticket : commit.tickets) {
    for (const ShardName& shard : changes_.at(ticket).shards) prepared[shard].push_back(ticket);
    changes_.at(ticket).applied = true;
  }
  apply_to_shards(commit, std::move(prepared));
}

void Coordinator::apply_to_shards(const Commit& commit,
                                  std::map<ShardName, std::vector<Ticket>> prepared) {
  const auto forget = [this](TableId table) {
    applied_.erase(applied_.lower_bound({table, 0}), applied_.lower_bound({table + 1, 0}));
  };
  if (commit.predecessor != 0) {
    outbox_.hand_over(commit.predecessor, *commit.table);
    forget(commit.predecessor);
  } else if (commit.kind == ChangeKind::create_table) {
    outbox_.start_shards(*commit.table);
  } else if (commit.kind == ChangeKind::drop_table) {
    outbox_.stop_shards(commit.table->id);
    forget(commit.table->id);
  } else if (commit.dense_optimizer) {
    const ShardName dense{kDenseTable, 0};
    for (const Ticket ticket : prepared[dense]) outbox_.send(DiscardTask{ticket});
    applied_[dense] = commit.version;
    return outbox_.send(SetOptimizerTask{*commit.dense_optimizer, commit.version});
  }
  commit.add_bystanders(prepared);
  for (auto& [shard, tickets] : prepared) {
    applied_[shard] = commit.version;
    send_to(shard, commit.task_for(shard.first, std::move(tickets)));
  }
}

// A commit need not wait to be applied: any later read queues behind its tasks.
void Coordinator::answer(Ticket ticket, const Outcome& outcome) {
  const InFlight change = std::move(changes_.extract(ticket).mapped());
  for (const auto& [table, shard] : change.shards) {
    if (!change.applied) {
      send_to({table, shard}, DiscardTask{ticket});
    } else if (change.large && table != kDenseTable) {
      send_part(*change.call, table, shard, FenceTask{change.call});
    }
  }
  if (!change.applied && change.logged) to_log(DiscardTask{ticket});
  release_parts(change);
  hold_until_logged(change.call, outcome.reply.applied);
  *change.reply = outcome.reply;
  change.reply->stamp = stamp();
  // To learn that a change was refused is a good answer to resolve().
  const bool settled = change.resolving && outcome.is_promised;
  if (settled) hold_until_abort_is_logged(change);
  change.call->finish_part(settled ? std::nullopt : outcome.refusal);
}

void Coordinator::tick(Clock::time_point now) {
  drop_orphans();
  carry_out(sequencer_.expire(now));
  std::erase_if(waiting_reads_, [&](const WaitingRead& read) {
    CallState& call = state_of(read.call);
    if (read.deadline > now && !call.abandoned()) return false;
    call.finish_part(
        !leads() && call.seen.epoch != 0 && call.seen.version > catalog().version
            ? Error(
                  ErrorKind::unavailable,
                  concat(describe_self(), " has not heard of version ", call.seen.version,
                         " from the lead, ", settings_.cluster.describe(settings_.cluster.lead())))
            : Error(ErrorKind::timeout,
                    concat(leads() ? "the store" : describe_self(), " did not reach min_version ",
                           read.min_version, " in time: it is at version ", catalog().version)));
    return true;
  });
  expire_paused(now);
  watch_disk(now);
  if (runs_jobs()) jobs_.tick(now);
  if (in_cluster()) beat_if_due(now);
  advance();
}

std::optional<Clock::time_point> Coordinator::next_deadline() const {
  std::optional<Clock::time_point> earliest = sequencer_.next_deadline();
  if (in_cluster()) earliest = std::min(next_beat_, earliest.value_or(next_beat_));
  if (const auto due = runs_jobs() ? jobs_.next_deadline() : std::nullopt) {
    earliest = std::min(*due, earliest.value_or(*due));
  }
  if (log_alarm_ != Clock::time_point::max()) {
    earliest = std::min(log_alarm_, earliest.value_or(log_alarm_));
  }
  for (const AnyCall& call : paused_) {
    earliest = std::min(state_of(call).deadline, earliest.value_or(state_of(call).deadline));
  }
  for (const WaitingRead& read : waiting_reads_) {
    earliest = std::min(read.deadline, earliest.value_or(read.deadline));
  }
  return earliest;
}

void Coordinator::shut_down() {
  shutting_down_ = true;
  end_waiting(shutdown_error());
  advance();
}

void Coordinator::end_waiting(const Error& reason) {
  carry_out(sequencer_.withdraw_all(reason));
  for (const WaitingRead& read : std::exchange(waiting_reads_, {})) {
    state_of(read.call).finish_part(reason);
  }
  refuse_unanswered_parts(reason);
  jobs_.shut_down(reason);
}

}  // namespace embank
