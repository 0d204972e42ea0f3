#include "client/routing/cluster_calls.h"

#include <map>

#include "client/routing/prepare_phase.h"

namespace embank {
namespace {

// The newest stamp of some replies, and their oldest version.
struct VersionRange {
  Stamp newest;
  Version oldest = ~Version{0};

  void add(Stamp stamp, Version version) {
    if (newest.epoch != 0 && newest.epoch != stamp.epoch) {
      throw Error(ErrorKind::outdated, "not all nodes have heard of the lead's restart or restore");
    }
    newest = {stamp.epoch, std::max(newest.version, stamp.version)};
    oldest = std::min(oldest, version);
  }
};

// Tables are matched by origin, because a node may have answered after an alter.
void add_usage(std::vector<TableInfo>& total, const std::vector<TableInfo>& more) {
  std::map<TableId, const TableInfo*> others;
  for (const TableInfo& table : more) others.emplace(table.origin, &table);
  for (TableInfo& table : total) {
    const auto same = others.find(table.origin);
    if (same == others.end()) continue;
    const std::vector<ShardUsage>& shards = same->second->shards;
    table.shards.insert(table.shards.end(), shards.begin(), shards.end());
  }
}

void add_usage(Description& total, const Description& more) {
  add_usage(total.tables, more.tables);
  add_usage(total.drafts, more.drafts);
  if (total.storage && more.storage) total.storage->log_bytes += more.storage->log_bytes;
}

// Whether an error in the first phase is about the cluster, rather than a refusal of the change.
bool says_nothing_of_the_change(const Error& error) {
  const ErrorKind kind = error.kind();
  return kind == ErrorKind::unavailable || kind == ErrorKind::timeout ||
         kind == ErrorKind::outdated || kind == ErrorKind::rolled_back ||
         kind == ErrorKind::unauthorized;
}

}  // namespace

// Runs work(context). A member may not yet have heard of a table that another client has just
// created, so after not_found the work runs again with the lead's stamp, which members wait for.
template <class Work>
auto ClusterCalls::with_fresh_catalog(const CallContext& context, Work work) {
  const bool has_seen = context.seen.epoch != 0;
  try {
    return work(has_seen ? context
                         : context.having_seen(nodes_.probe_lead(context).value_or(Stamp())));
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found) throw;
  }
  return work(context.having_seen(nodes_.ask(lead(), Describe(), context).stamp));
}

// Asks the lead, or any member if the lead is silent, so that pulls go on without the lead.
template <class Request>
typename Request::Reply ClusterCalls::ask_anywhere(const Request& request,
                                                   const CallContext& context) {
  try {
    return nodes_.ask_once(lead(), request, context.briefly(NodeCalls::kShortWait));
  } catch (const NoAnswer&) {
    for (NodeNumber node = 0; node < size(); ++node) {
      if (node == lead()) continue;
      try {
        return nodes_.ask_once(node, request, context.briefly(NodeCalls::kShortWait));
      } catch (const Error&) {
        context.deadline.check_interrupt();  // A member's refusal is ignored, but not the user's.
      }
    }
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::unavailable) throw;
  }
  return nodes_.ask_once(lead(), request, context);
}

Description ClusterCalls::call(const Describe& request, const CallContext& context) {
  if (request.everything && request.usage) return status(request, context);
  if (!request.usage) {
    const bool wants_version = request.tables.empty() && !request.everything;
    return wants_version ? nodes_.ask_once(lead(), request, context)
                         : ask_anywhere(request, context);
  }
  Description total = nodes_.ask_once(lead(), request, context);
  std::vector<Description> others(size());
  nodes_.fan_out(size(), context, [&](NodeNumber node, const CallContext& own) {
    if (node == lead()) return;
    others[node] = nodes_.ask(node, request, own.having_seen(total.stamp));
  });
  for (const Description& more : others) add_usage(total, more);
  return total;
}

Description ClusterCalls::status(const Describe& request, const CallContext& context) {
  std::vector<std::optional<Description>> replies(size());
  std::vector<NodeStatus> nodes(size());
  nodes_.fan_out(size(), context, [&](NodeNumber node, const CallContext& own) {
    try {
      replies[node] = nodes_.ask_once(node, request, own.briefly(NodeCalls::kProbeWait));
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
  nodes_.fan_out(size(), context, [&](NodeNumber node, const CallContext& own) {
    if (!replies[node] || nodes[node].version >= lead.version) return;
    try {
      replies[node] =
          nodes_.ask_once(node, request, own.having_seen(lead).briefly(NodeCalls::kProbeWait));
      nodes[node] = replies[node]->own_status();
    } catch (const Error&) {
      own.deadline.check_interrupt();  // After any other error, its first reply stands.
    }
  });
  std::optional<Description> total;
  for (const std::optional<Description>& reply : replies) {
    if (reply) total ? add_usage(*total, *reply) : void(total = reply);
  }
  if (!total) total = {context.seen, settings_};
  // A node that answers this client may still be out of the lead's reach.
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

// Completes the parts of a caller that knows its tables only by name, and returns those tables. The
// context has then seen the version at which they were looked up.
template <class Parts>
std::vector<TableInfo> ClusterCalls::look_up(Parts& parts, CallContext& context) {
  Describe request;
  for (const auto& part : parts) request.tables.push_back(part.table.name);
  Description found = ask_anywhere(request, context);
  context.seen = found.stamp;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    // An id that the caller gave stays, so that the nodes refuse a call meant for an earlier table.
    if (parts[i].table.id == 0) parts[i].table.id = found.tables.at(i).id;
    parts[i].table.partition_bits = partition_bits(found.tables.at(i).spec);
  }
  return std::move(found.tables);
}

// The same for the parts of an assign, which may be for a draft.
std::vector<TableInfo> ClusterCalls::look_up_draft_or_table(std::vector<TablePart>& parts,
                                                            CallContext& context) {
  const TableRef wanted = parts.front().table;
  if (wanted.id == 0) return look_up(parts, context);
  try {
    std::vector<TableInfo> tables = look_up(parts, context);
    if (tables.front().id == wanted.id) return tables;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found) throw;
  }
  const Description all = nodes_.ask(lead(), Describe{.everything = true}, context);
  context.seen = all.stamp;
  const auto draft = std::ranges::find(all.drafts, wanted.id, &TableInfo::id);
  if (draft == all.drafts.end()) return look_up(parts, context);
  for (TablePart& part : parts) part.table.partition_bits = partition_bits(draft->spec);
  std::vector<TableInfo> tables(parts.size(), *draft);
  return tables;
}

// After not_found: whether a table that the caller gave only by name has got a new id since it was
// looked up for the parts `sent`. The context has then seen that change.
template <class Parts>
bool ClusterCalls::was_altered_since(const Parts& given, const Parts& sent, CallContext& context) {
  Describe request;
  std::vector<TableId> ids;
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (given[i].table.id != 0 || sent[i].table.id == 0) continue;
    request.tables.push_back(given[i].table.name);
    ids.push_back(sent[i].table.id);
  }
  if (ids.empty() || context.deadline.passed()) return false;
  const Description found = nodes_.ask(lead(), request, context);
  context.seen = found.stamp;
  return !std::ranges::equal(ids, found.tables, {}, {}, &TableInfo::id);
}

ReadReply ClusterCalls::call(const Read& request, const CallContext& context) {
  if (std::ranges::all_of(request.parts, [](auto& part) { return part.bytes_per_id > 0; })) {
    return with_fresh_catalog(context,
                              [&](const CallContext& fresh) { return read(request, fresh); });
  }
  for (CallContext fresh = context;;) {
    Read known = request;
    const std::vector<TableInfo> tables = look_up(known.parts, fresh);
    std::uint64_t budget = request.max_reply_bytes;
    for (std::size_t i = 0; i < known.parts.size(); ++i) {
      ReadPart& part = known.parts[i];
      part.bytes_per_id = reply_bytes_per_id(request.kind, tables.at(i).spec);
      charge_reply(request, tables[i].spec, part.ids.size(), budget);
    }
    try {
      return read(known, fresh);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::not_found ||
          !was_altered_since(request.parts, known.parts, fresh)) {
        throw;
      }
    }
  }
}

ReadReply ClusterCalls::read(const Read& request, const CallContext& context) {
  ReadByNode split(request, map());
  std::vector<ReadByNode::Leg>& legs = split.legs();
  const bool needs_no_node =
      request.min_version == 0 &&
      std::ranges::all_of(request.parts, [](auto& part) { return part.ids.empty(); });
  std::vector<NodeCalls::FirstRequest> requests;
  requests.reserve(legs.size());
  for (const ReadByNode::Leg& leg : legs) requests.push_back({leg.node, &leg.request});
  nodes_.fan_out(requests, context, [&](std::size_t i, const CallContext& own) {
    legs[i].reply = needs_no_node ? ask_anywhere(legs[i].request, own)
                                  : nodes_.ask(legs[i].node, legs[i].request, own);
  });
  VersionRange range;
  for (const ReadByNode::Leg& leg : legs) range.add(leg.reply.stamp, leg.reply.oldest_version);
  ReadReply reply = split.join();
  reply.stamp = range.newest;
  reply.oldest_version = range.oldest;
  return reply;
}

// A cluster's shards are numbered through all nodes, in the nodes' order.
ScanReply ClusterCalls::call(const Scan& request, const CallContext& context) {
  return with_fresh_catalog(context, [&](const CallContext& fresh) {
    Scan own = request;
    TableSpec whole;
    for (NodeNumber node = 0; node < size(); ++node) {
      whole = nodes_.ask(node, Describe{{request.table.name}}, fresh).tables.at(0).spec;
      if (own.shard < whole.shards) return nodes_.ask(node, own, fresh);
      own.shard -= whole.shards.value();
    }
    whole.shards = request.shard - own.shard;
    check_shard(whole, request.shard);
    return ScanReply();
  });
}

DenseReply ClusterCalls::call(const ReadDense& request, const CallContext& context) {
  const Stamp seen = nodes_.probe_lead(context).value_or(context.seen);
  std::vector<DenseReply> replies(size());
  const auto ask_all = [&](const ReadDense& each) {
    nodes_.fan_out(size(), context, [&](NodeNumber node, const CallContext& own) {
      replies[node] = nodes_.ask(node, each, own.having_seen(seen));
    });
    return std::ranges::count(replies, true, &DenseReply::changed);
  };
  // If only some nodes have applied a change, the others have sent no tensors, so all are asked
  // again.
  if (const auto changed = ask_all(request); changed != 0 && changed != size()) {
    ask_all({{}, request.min_version});
  }
  DenseReply total{.changed = replies[0].changed};
  VersionRange range;
  for (const DenseReply& reply : replies) {
    range.add(reply.stamp, reply.stamp.version);
    total.tensors.insert(total.tensors.end(), reply.tensors.begin(), reply.tensors.end());
  }
  std::ranges::sort(total.tensors, {}, &Tensor::name);
  total.stamp = range.newest;
  total.oldest_version = range.oldest;
  return total;
}

std::vector<PartTicket> ClusterCalls::prepare_parts(const Change& change,
                                                    const Change& commit_request,
                                                    const CallContext& context) {
  check_push_size(payload_bytes(change), settings_);
  const std::vector<PartOnNode> parts = parts_of(change, map());
  if (parts.empty()) return {};
  return with_fresh_catalog(context, [&](const CallContext& fresh) {
    return PreparePhase(nodes_, crowded_until_, parts, commit_request, fresh).run();
  });
}

ChangeReply ClusterCalls::call(const Change& request, const CallContext& context) {
  constexpr Clock::duration kLongestPause = std::chrono::seconds(2);
  CallContext fresh = context;
  for (Clock::duration pause = std::chrono::milliseconds(10);;
       pause = std::min(2 * pause, kLongestPause)) {
    const Change commit_request = make_commit_request(request, fresh);
    try {
      return commit(commit_request, context);
    } catch (const Error& error) {
      // The lead keeps no record of this refusal, so the change can go again under the same number.
      if (error.kind() == ErrorKind::not_found &&
          was_altered_since(request.tables(), commit_request.tables(), fresh)) {
        continue;
      }
      if (error.kind() != ErrorKind::outdated || !context.deadline.pause(pause)) throw;
    }
    // With the lead's stamp, a node that has not heard of this epoch prepares nothing until it has.
    fresh.seen = nodes_.ask(lead(), Describe(), context).stamp;
  }
}

// Prepares the parts, and returns a commit request with their tickets, or with the refusal of one.
Change ClusterCalls::make_commit_request(const Change& request, const CallContext& context) {
  Change commit_request = commit_request_of(request);
  try {
    // Parts name their tables by id, so that all nodes mean the same table.
    if (std::ranges::all_of(request.tables(),
                            [](auto& part) { return part.table.partition_bits.has_value(); })) {
      commit_request.parts = prepare_parts(request, commit_request, context);
    } else {
      CallContext fresh = context;
      std::vector<TablePart> parts(request.tables().begin(), request.tables().end());
      const std::vector<TableInfo> tables = request.kind() == ChangeKind::assign
                                                ? look_up_draft_or_table(parts, fresh)
                                                : look_up(parts, fresh);
      for (std::size_t i = 0; i < parts.size(); ++i) {
        check_values(tables.at(i).spec, request.kind(), parts[i]);
      }
      Change known = request;
      known.set_parts(std::move(parts), {request.dense().begin(), request.dense().end()});
      commit_request = commit_request_of(known);
      commit_request.parts = prepare_parts(known, commit_request, fresh);
    }
  } catch (const NoAnswer& silence) {
    throw silence.undelivered();
  } catch (const Error& error) {
    context.deadline.check_interrupt();  // An interruption must not pass for a node's refusal.
    if (says_nothing_of_the_change(error)) throw;
    // An earlier attempt may have been applied, so the lead has the last word.
    commit_request.refusal = error;
  }
  return commit_request;
}

ChangeReply ClusterCalls::commit(const Change& commit_request, const CallContext& context) {
  bool maybe_delivered = false;
  std::optional<NoAnswer> in_doubt;
  // The same tickets are sent again only while the lead cannot have seen them. Otherwise the
  // session retries the whole change, and the lead recognizes it by its id.
  ChangeReply reply = until_answered(context.deadline, maybe_delivered, [&] {
    try {
      return nodes_.ask_once(lead(), commit_request, context);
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
