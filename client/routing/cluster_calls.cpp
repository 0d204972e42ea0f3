#include "client/routing/cluster_calls.h"

#include <map>

#include "client/routing/prepare_phase.h"
#include "core/model/errors.h"

namespace embank {
namespace {

// How long a node is waited for where the call can do without it.
constexpr auto kGlance = std::chrono::milliseconds(500);
constexpr auto kProbe = std::chrono::milliseconds(1500);

CallContext until(CallContext context, const Deadline& deadline) {
  context.deadline = deadline;
  return context;
}

CallContext briefly(const CallContext& context, Clock::duration most) {
  return until(context, context.deadline.share(2).within(most));
}

CallContext having_seen(CallContext context, Stamp seen) {
  context.seen = seen;
  return context;
}

// The newest stamp of some replies, and their oldest version.
class Span {
 public:
  void add(Stamp stamp, Version oldest) {
    if (newest_.epoch != 0 && newest_.epoch != stamp.epoch) {
      throw Error(ErrorKind::outdated, "not all nodes have heard of the lead's restart or restore");
    }
    newest_ = {stamp.epoch, std::max(newest_.version, stamp.version)};
    oldest_ = std::min(oldest_, oldest);
  }

  Stamp newest() const { return newest_; }
  Version oldest() const { return oldest_; }

 private:
  Stamp newest_;
  Version oldest_ = ~Version{0};
};

void add_usage(Description& total, const Description& more) {
  std::map<TableId, const TableInfo*> others;
  for (const TableInfo& table : more.tables) others.emplace(table.id, &table);
  for (TableInfo& table : total.tables) {
    const auto same = others.find(table.id);
    if (same == others.end()) continue;
    const std::vector<ShardUsage>& shards = same->second->shards;
    table.shards.insert(table.shards.end(), shards.begin(), shards.end());
  }
  if (total.storage && more.storage) total.storage->log_bytes += more.storage->log_bytes;
}

// If it was meant for an earlier table of that name, the nodes refuse it.
void complete(TableRef& table, const TableInfo& found) {
  if (table.id == 0) table.id = found.id;
  table.partition_bits = partition_bits(found.spec);
}

bool says_nothing_of_the_change(const Error& error) {
  const ErrorKind kind = error.kind();
  return kind == ErrorKind::unavailable || kind == ErrorKind::timeout ||
         kind == ErrorKind::outdated || kind == ErrorKind::rolled_back ||
         kind == ErrorKind::unauthorized;
}

}  // namespace

template <class Request>
typename Request::Reply ClusterCalls::ask(NodeNumber node, const Request& request,
                                          const CallContext& context) {
  bool maybe_delivered = false;
  try {
    return until_answered(context.deadline, maybe_delivered,
                          [&] { return ask_once(node, request, context); });
  } catch (const NoAnswer& silence) {
    throw NoAnswer(silence.kind(), silence.what(), false);
  }
}

std::optional<Stamp> ClusterCalls::glance_at_lead(const CallContext& context) {
  try {
    return ask_once(lead(), Describe(), briefly(context, kGlance)).stamp;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::unavailable && error.kind() != ErrorKind::timeout) throw;
    return std::nullopt;
  }
}

// A member may not yet have heard of what another client has just created.
template <class Work>
auto ClusterCalls::with_fresh_catalog(const CallContext& context, Work work) {
  const bool has_seen = context.seen.epoch != 0;
  try {
    return work(has_seen ? context
                         : having_seen(context, glance_at_lead(context).value_or(Stamp())));
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found) throw;
  }
  return work(having_seen(context, ask(lead(), Describe(), context).stamp));
}

// So that pulls go on without the lead.
template <class Request>
typename Request::Reply ClusterCalls::ask_anywhere(const Request& request,
                                                   const CallContext& context) {
  try {
    return ask_once(lead(), request, briefly(context, kGlance));
  } catch (const NoAnswer&) {
    for (NodeNumber node = 0; node < size(); ++node) {
      std::optional<typename Request::Reply> found;
      try {
        if (node != lead()) found = ask_once(node, request, briefly(context, kGlance));
      } catch (const Error&) {
        context.deadline.check_interrupt();  // Only the lead's refusal counts.
      }
      if (found) return std::move(*found);
    }
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::unavailable) throw;
  }
  return ask_once(lead(), request, context);
}

Description ClusterCalls::call(const Describe& request, const CallContext& context) {
  if (request.everything && request.usage) return status(request, context);
  if (!request.usage) {
    const bool wants_version = request.tables.empty() && !request.everything;
    return wants_version ? ask_once(lead(), request, context) : ask_anywhere(request, context);
  }
  Description total = ask_once(lead(), request, context);
  std::vector<Description> others(size());
  fan_out(threads_, size(), context.deadline, [&](std::size_t node, const Deadline& deadline) {
    if (node == lead()) return;
    others[node] = ask(node, request, having_seen(until(context, deadline), total.stamp));
  });
  for (const Description& more : others) add_usage(total, more);
  return total;
}

Description ClusterCalls::status(const Describe& request, const CallContext& context) {
  std::vector<std::optional<Description>> replies(size());
  std::vector<NodeStatus> nodes(size());
  fan_out(threads_, size(), context.deadline, [&](std::size_t node, const Deadline& deadline) {
    try {
      replies[node] = ask_once(node, request, briefly(until(context, deadline), kProbe));
      nodes[node] = replies[node]->own_status();
    } catch (const NoAnswer& silence) {
      nodes[node] = {NodeStatus::State::down, silence.what()};
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::unavailable && error.kind() != ErrorKind::outdated) throw;
      nodes[node] = {NodeStatus::State::waiting, error.what()};
    }
  });
  if (std::ranges::all_of(nodes,
                          [](auto& each) { return each.state == NodeStatus::State::down; })) {
    throw NoAnswer(ErrorKind::unavailable, nodes[map().lead()].problem, false);
  }
  // A member that is a moment behind the lead would count too few rows.
  const Stamp lead = replies[map().lead()] ? replies[map().lead()]->stamp : Stamp();
  fan_out(threads_, size(), context.deadline, [&](std::size_t node, const Deadline& deadline) {
    if (!replies[node] || nodes[node].version >= lead.version) return;
    try {
      const CallContext fresh = having_seen(until(context, deadline), lead);
      replies[node] = ask_once(node, request, briefly(fresh, kProbe));
      nodes[node] = replies[node]->own_status();
    } catch (const Error&) {
      deadline.check_interrupt();  // Otherwise its first reply stands.
    }
  });
  std::optional<Description> total;
  for (const std::optional<Description>& reply : replies) {
    if (reply) total ? add_usage(*total, *reply) : void(total = reply);
  }
  if (!total) total = {context.seen, settings_};
  // The lead knows of those that this client reaches, and it does not.
  for (std::size_t node = 0; node < std::min(total->nodes.size(), nodes.size()); ++node) {
    const NodeStatus& by_lead = total->nodes[node];
    if (by_lead.state == NodeStatus::State::up) continue;
    if (nodes[node].state == NodeStatus::State::down) {
      nodes[node].problem += "; " + by_lead.problem;  // The lead may know why it has ended.
      continue;
    }
    nodes[node].state = by_lead.state;
    nodes[node].problem = by_lead.problem;
  }
  total->nodes = std::move(nodes);
  return std::move(*total);
}

// For a caller that knows only names. It has then seen the version at which they were looked up.
std::vector<TableInfo> ClusterCalls::look_up(std::vector<std::string> names, CallContext& context) {
  Description found = ask_anywhere(Describe{std::move(names)}, context);
  context.seen = found.stamp;
  return std::move(found.tables);
}

ReadReply ClusterCalls::call(const Read& request, const CallContext& context) {
  if (std::ranges::all_of(request.parts, [](auto& part) { return part.bytes_per_id > 0; })) {
    return with_fresh_catalog(context,
                              [&](const CallContext& fresh) { return read(request, fresh); });
  }
  std::vector<std::string> names;
  names.reserve(request.parts.size());
  for (const ReadPart& part : request.parts) names.push_back(part.table.name);
  CallContext fresh = context;
  const std::vector<TableInfo> tables = look_up(std::move(names), fresh);
  Read known = request;
  std::uint64_t budget = request.max_reply_bytes;
  for (std::size_t i = 0; i < known.parts.size(); ++i) {
    ReadPart& part = known.parts[i];
    complete(part.table, tables.at(i));
    part.bytes_per_id = reply_bytes_per_id(request.kind, tables.at(i).spec);
    charge_reply(request, tables[i].spec, part.ids.size(), budget);
  }
  return read(known, fresh);
}

ReadReply ClusterCalls::read(const Read& request, const CallContext& context) {
  ReadByNode split(request, map());
  std::vector<ReadByNode::Leg>& legs = split.legs();
  const bool needs_no_node =
      request.min_version == 0 &&
      std::ranges::all_of(request.parts, [](auto& part) { return part.ids.empty(); });
  fan_out(threads_, legs.size(), context.deadline, [&](std::size_t i, const Deadline& deadline) {
    const CallContext own = until(context, deadline);
    legs[i].reply = needs_no_node ? ask_anywhere(legs[i].request, own)
                                  : ask(legs[i].node, legs[i].request, own);
  });
  Span span;
  for (const ReadByNode::Leg& leg : legs) span.add(leg.reply.stamp, leg.reply.oldest_version);
  ReadReply reply = split.join();
  reply.stamp = span.newest();
  reply.oldest_version = span.oldest();
  return reply;
}

// The shards are numbered on from node to node.
ScanReply ClusterCalls::call(const Scan& request, const CallContext& context) {
  return with_fresh_catalog(context, [&](const CallContext& fresh) {
    Scan own = request;
    TableSpec whole;
    for (NodeNumber node = 0; node < size(); ++node) {
      whole = ask(node, Describe{{request.table.name}}, fresh).tables.at(0).spec;
      if (own.shard < whole.shards) return ask(node, own, fresh);
      own.shard -= whole.shards.value();
    }
    whole.shards = request.shard - own.shard;
    check_shard(whole, request.shard);
    return ScanReply();
  });
}

DenseReply ClusterCalls::call(const ReadDense& request, const CallContext& context) {
  const CallContext fresh = having_seen(context, glance_at_lead(context).value_or(context.seen));
  std::vector<DenseReply> replies(size());
  const auto ask_all = [&](const ReadDense& each) {
    fan_out(threads_, size(), context.deadline, [&](std::size_t node, const Deadline& deadline) {
      replies[node] = ask(node, each, until(fresh, deadline));
    });
    return std::ranges::count(replies, true, &DenseReply::changed);
  };
  // If only some have heard of a change, all must send what they have.
  if (const auto changed = ask_all(request); changed != 0 && changed != size()) {
    ask_all({{}, request.min_version});
  }
  DenseReply total{.changed = replies[0].changed};
  Span span;
  for (const DenseReply& reply : replies) {
    span.add(reply.stamp, reply.stamp.version);
    total.tensors.insert(total.tensors.end(), reply.tensors.begin(), reply.tensors.end());
  }
  std::ranges::sort(total.tensors, {}, &Tensor::name);
  total.stamp = span.newest();
  total.oldest_version = span.oldest();
  return total;
}

// The calls by which the parts of one change are prepared.
class ClusterCalls::PartCalls final : public PreparePhase::Nodes {
 public:
  PartCalls(ClusterCalls& cluster, const std::vector<PartOnNode>& parts,
            const Change& commit_request, const CallContext& context)
      : cluster_(cluster), parts_(parts), commit_request_(commit_request), context_(context) {}

  // A node that is out of touch is waited for here, or the others would prepare and log their parts
  // over and over.
  PartTicket prepare(std::size_t part, const Deadline& deadline) override {
    const CallContext context = until(context_, deadline);
    while (true) {
      try {
        const PartTicket ticket =
            cluster_.ask(parts_[part].node, parts_[part].change, context).ticket;
        if (ticket.number != 0) return ticket;
        throw Error(ErrorKind::unavailable, "the node's reply has no ticket");
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::outdated) throw;
        cluster_.glance_at_lead(context);
        if (!deadline.pause(Deadline::kLongestSlice)) throw;
      }
    }
  }

  PreparePhase::Lease renew(const PartTicket& ticket, const Deadline& deadline) override {
    const Change renewal{.portion = Portion::part, .parts = {ticket}};
    const std::optional<Error> error = probe(ticket.node, renewal, deadline);
    if (error && error->kind() == ErrorKind::outdated) return PreparePhase::Lease::lost;
    if (!error || error->kind() != ErrorKind::out_of_capacity) return PreparePhase::Lease::renewed;
    constexpr auto kCrowdedFor = std::chrono::seconds(30);
    cluster_.crowded_until_ = Clock::now() + kCrowdedFor;
    return PreparePhase::Lease::wanted_by_others;
  }

  bool is_silent(std::size_t part, const Deadline& deadline) override {
    return probe(parts_[part].node, Describe(), deadline).has_value();
  }

  void give_back(std::vector<PartTicket> tickets) override {
    Change commit_request = commit_request_;
    commit_request.parts = std::move(tickets);
    commit_request.refusal = Error(ErrorKind::outdated, "the parts are given back");
    const CallContext context{{}, Deadline(kProbe), 0, cluster_.map().rank_of(cluster_.lead())};
    failure_of([&] {
      cluster_.threads_.post([lead = cluster_.nodes_[cluster_.lead()], commit_request, context] {
        failure_of([&] { lead->call(commit_request, context); });
      });
    });
  }

 private:
  template <class Request>
  std::optional<Error> probe(NodeNumber node, const Request& request, const Deadline& deadline) {
    return failure_of([&] { cluster_.ask_once(node, request, {{}, deadline.within(kProbe)}); });
  }

  ClusterCalls& cluster_;
  const std::vector<PartOnNode>& parts_;
  const Change& commit_request_;
  const CallContext& context_;
};

void ClusterCalls::prepare(const Change& change, Change& commit_request,
                           const CallContext& context) {
  check_push_size(payload_bytes(change), settings_);
  const std::vector<PartOnNode> parts = parts_of(change, map());
  if (parts.empty()) return;
  commit_request.parts = with_fresh_catalog(context, [&](const CallContext& fresh) {
    PartCalls calls(*this, parts, commit_request, fresh);
    const bool is_crowded = Clock::now() < crowded_until_.load();
    return PreparePhase(calls, parts.size()).run(is_crowded, threads_, fresh.deadline);
  });
}

ChangeReply ClusterCalls::call(const Change& request, const CallContext& context) {
  constexpr Clock::duration kLongestPause = std::chrono::seconds(2);
  CallContext fresh = context;
  for (Clock::duration pause = std::chrono::milliseconds(10);;
       pause = std::min(2 * pause, kLongestPause)) {
    const Change commit_request = prepare(request, fresh);
    try {
      return commit(commit_request, context);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::outdated || !context.deadline.pause(pause)) throw;
    }
    // A node that has not heard of this epoch then prepares nothing until it has.
    fresh.seen = ask(lead(), Describe(), context).stamp;
  }
}

// Prepares the parts, and gives the commit request to commit.
Change ClusterCalls::prepare(const Change& request, const CallContext& context) {
  Change commit_request = commit_request_of(request);
  try {
    // Every node must take a name for the same table.
    if (std::ranges::all_of(request.tables(),
                            [](auto& part) { return part.table.partition_bits.has_value(); })) {
      prepare(request, commit_request, context);
    } else {
      std::vector<std::string> names;
      names.reserve(request.tables().size());
      for (const TablePart& part : request.tables()) names.push_back(part.table.name);
      CallContext fresh = context;
      const std::vector<TableInfo> tables = look_up(std::move(names), fresh);
      std::vector<TablePart> parts(request.tables().begin(), request.tables().end());
      for (std::size_t i = 0; i < parts.size(); ++i) {
        complete(parts[i].table, tables.at(i));
        check_values(tables.at(i).spec, request.kind(), parts[i]);
      }
      Change known = request;
      known.set_parts(std::move(parts), {request.dense().begin(), request.dense().end()});
      commit_request = commit_request_of(known);
      prepare(known, commit_request, fresh);
    }
  } catch (const NoAnswer& silence) {
    throw NoAnswer(silence.kind(), silence.what(), false);
  } catch (const Error& error) {
    context.deadline.check_interrupt();  // Its error is no node's refusal.
    if (says_nothing_of_the_change(error)) throw;
    // An earlier attempt may have been applied, so the lead has the last word.
    commit_request.refusal = error;
  }
  return commit_request;
}

ChangeReply ClusterCalls::commit(const Change& commit_request, const CallContext& context) {
  bool maybe_delivered = false;
  std::optional<NoAnswer> in_doubt;
  // The same tickets serve for as long as the lead cannot have seen them.
  ChangeReply reply = until_answered(context.deadline, maybe_delivered, [&] {
    try {
      return ask_once(lead(), commit_request, context);
    } catch (const NoAnswer& silence) {
      if (!silence.maybe_delivered()) throw;
      in_doubt.emplace(silence.kind(), silence.what(), !commit_request.refusal);
      return ChangeReply();
    }
  });
  if (in_doubt) throw NoAnswer(*in_doubt);
  return reply;
}

}  // namespace embank
