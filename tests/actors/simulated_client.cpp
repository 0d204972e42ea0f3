#include "tests/actors/simulated_client.h"

#include <doctest/doctest.h>

#include "client/routing/by_node.h"

namespace embank::testing {
namespace {

constexpr std::uint64_t kBeatsForNode = 4;

Array<const float> gradients(std::size_t rows, std::size_t column, float value) {
  const auto values = Array<float>::uninitialized(rows * kMostPushes);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = i % kMostPushes == column ? value : 0;
  return values;
}

bool is_outcome(const Error& error) {
  return error.kind() != ErrorKind::outdated && error.kind() != ErrorKind::unavailable;
}

}  // namespace

void Sighting::add(const std::string& table, std::span<const Id> ids, std::span<const float> rows) {
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const auto row = rows.subspan(i * kMostPushes, kMostPushes);
    cells[{table, ids[i]}].assign(row.begin(), row.end());
  }
}

void look(SimulatedCluster& cluster, Ledger& ledger, NodeNumber node, Stamp seen,
          const std::function<void(Stamp)>& on_rows) {
  std::vector<Id> own;
  for (Id id = 0; id < Id{kIds}; ++id) {
    if (shard_of(id, cluster.size()) == node) own.push_back(id);
  }
  Read read;
  for (const char* table : kTables) read.parts.push_back({{table}, Array<const Id>::copy_of(own)});
  cluster.send<Read>(node, read, seen, kBeatsForNode, [=, &ledger](const Call<Read>& call) {
    if (call.error()) return;
    REQUIRE(call.reply.stamp.version >= seen.version);
    Sighting& sighting = ledger.sightings.emplace_back(Sighting{call.reply.stamp});
    for (std::size_t t = 0; t < kTables.size(); ++t) {
      sighting.add(kTables.at(t), own, call.reply.parts[t].rows.rows);
    }
    if (on_rows) on_rows(call.reply.stamp);
  });
  cluster.send<ReadDense>(node, {}, seen, kBeatsForNode, [&ledger](const Call<ReadDense>& call) {
    if (call.error()) return;
    Sighting& sighting = ledger.sightings.emplace_back(Sighting{call.reply.stamp});
    for (const Tensor& tensor : call.reply.tensors) sighting.add(tensor.name, {{0}}, tensor.values);
  });
}

void SimulatedClient::act(bool may_begin) {
  if (!change_ && may_begin) {
    if (cluster_.chance(50)) look(cluster_, ledger_, cluster_.draw(cluster_.size()), seen_);
    begin();
  } else if (change_ && cluster_.beats() >= retry_at_) {
    if (may_begin && cluster_.chance(5)) {  // It dies, and another takes its place.
      ++attempt_;
      change_.reset();
      last_id_ = {};
      return;
    }
    is_resolving_ = is_resolving_ || cluster_.chance(15);
    attempt();
  }
}

Change SimulatedClient::make_push() {
  push_ = ledger_.pushes.size();
  std::set<Cell>& cells = ledger_.pushes.emplace_back().cells;
  // Only the node that gets a NaN can see it.
  const auto value = [&] { return cluster_.chance(3) ? std::nanf("") : -1.0F; };
  PushGradients change{.rank = rank_};
  for (std::size_t t = 0; t < kTables.size(); ++t) {
    std::vector<Id> ids;
    for (Id id = 0; id < Id{kIds}; ++id) {
      if (cluster_.chance(25)) cells.emplace(kTables.at(t), ids.emplace_back(id));
    }
    TablePart& part = change.tables.emplace_back();
    part.table = {kTables.at(t), t + 1};
    part.ids = Array<const Id>::copy_of(ids);
    part.values = gradients(ids.size(), push_, value());
  }
  for (const char* name : kParameters) {
    if (!cluster_.chance(20)) continue;
    cells.emplace(name, 0);
    // For a row, so that a round sums it.
    DensePart& part = change.dense.emplace_back();
    part.name = name;
    part.shape = {1, kMostPushes};
    part.values = gradients(1, push_, value());
    part.rows = Array<const Id>::copy_of({{0}});
  }
  return {change};
}

void SimulatedClient::begin() {
  if (!has_dense_) {
    InitDense init{.optimizer = Optimizer::sgd(1)};
    for (const char* name : kParameters) {
      init.dense.push_back({name, {1, kMostPushes}, 0, gradients(1, 0, 0)});
    }
    change_ = {init};
  } else if (cluster_.chance(10)) {
    change_ = {cluster_.chance(60) ? Operation(CreateTable{{.name = "other", .dim = 1}})
                                   : DropTable{"other"}};
  } else if (ledger_.pushes.size() < kMostPushes) {
    change_ = make_push();
  } else {
    return;
  }
  commit_request_ = Change();
  is_resolving_ = false;
  attempt();
}

template <class Request, class OnReply>
void SimulatedClient::ask(NodeNumber node, const Request& request, OnReply on_reply) {
  cluster_.send<Request>(node, request, seen_, kBeatsForNode,
                         [=, this, attempt = attempt_](const Call<Request>& call) {
                           if (attempt != attempt_) return;
                           const std::optional<Error>& error = call.error();
                           if (!error || error->kind() != ErrorKind::rolled_back)
                             return on_reply(call);
                           ++ledger_.rollbacks;
                           seen_ = {call.reply.stamp.epoch, error->version()};
                           last_id_ = {};
                           has_dense_ = false;
                           // A copy of its call, with another outcome, may still be on its way.
                           // That one is as lost.
                           conclude(nullptr);
                         });
}

void SimulatedClient::attempt() {
  ++attempt_;
  retry_at_ = cluster_.beats() + 1 + cluster_.draw(kBeatsForNode + 2);
  if (last_id_.client == 0) {
    return ask(cluster_.lead(), Hello(), [this](const Call<Hello>& call) {
      if (call.error()) return;
      note(call.reply.stamp);
      last_id_ = {call.reply.client};
      attempt();
    });
  }
  Change& change = change_.value();
  if (change.id.client == 0) change.id = {last_id_.client, ++last_id_.sequence};
  if (is_resolving_) return resolve();
  commit_request_.id.client != 0 && unprepared_ == 0 && cluster_.chance(40) ? commit() : prepare();
}

void SimulatedClient::prepare() {
  commit_request_ = commit_request_of(change_.value());
  const std::vector<PartOnNode> parts = parts_of(change_.value(), cluster_.map());
  commit_request_.parts.resize(parts.size());
  unprepared_ = parts.size();
  if (parts.empty()) commit();
  for (std::size_t i = 0; i < parts.size(); ++i) {
    ask(parts[i].node, parts[i].change, [this, i](const Call<Change>& call) {
      const std::optional<Error>& error = call.error();
      if (error && error->kind() == ErrorKind::outdated) {
        return ask(cluster_.lead(), Describe(), [](const Call<Describe>&) {});
      }
      if ((error && !is_outcome(*error)) || commit_request_.parts[i].number != 0) return;
      if (error) commit_request_.refusal = error;
      commit_request_.parts[i] = error ? PartTicket{0, 1} : call.reply.ticket;
      if (--unprepared_ == 0) commit();
    });
  }
}

void SimulatedClient::commit() {
  ask(cluster_.lead(), commit_request_, [this](const Call<Change>& call) {
    const std::optional<Error>& error = call.error();
    if (error && !is_outcome(*error)) return;
    REQUIRE((!error || error->kind() != ErrorKind::unknown_client));
    if (!error && change_.value().kind() == ChangeKind::init_dense) has_dense_ = true;
    if (!error) note(call.reply.stamp);
    conclude(error ? nullptr : &call.reply);
  });
}

void SimulatedClient::resolve() {
  ask(cluster_.lead(), Resolve{change_.value().id}, [this](const Call<Resolve>& call) {
    if (call.error()) return;
    note(call.reply.stamp);
    conclude(call.reply.applied ? &call.reply : nullptr);
  });
}

void SimulatedClient::conclude(const ChangeReply* applied) {
  ++attempt_;
  if (std::exchange(change_, std::nullopt).value().kind() != ChangeKind::push) return;
  Ledger::Push& push = ledger_.pushes[push_];
  push.refused = applied == nullptr;
  if (applied != nullptr) push.acknowledged = {applied->stamp.epoch, applied->version};
}

void SimulatedClient::note(Stamp stamp) {
  if (stamp.epoch != seen_.epoch || stamp.version > seen_.version) seen_ = stamp;
}

}  // namespace embank::testing
