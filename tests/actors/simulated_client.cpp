#include "tests/actors/simulated_client.h"

#include <doctest/doctest.h>

namespace embank::testing {
namespace {

struct KeyboardInterrupt {};

Array<const float> gradients(std::size_t rows, std::size_t column, float value) {
  const auto values = Array<float>::uninitialized(rows * kMostPushes);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = i % kMostPushes == column ? value : 0;
  return values;
}

// The router looks up a table that is given by its name alone.
TableRef ref_to(const TableInfo& table, bool is_known) {
  return is_known ? table.ref() : TableRef{table.spec.name};
}

}  // namespace

SimulatedClient::SimulatedClient(SimulatedCluster& cluster, Ledger& ledger, std::uint32_t rank,
                                 std::optional<Round> round)
    : cluster_(cluster), ledger_(ledger), rank_(rank), round_(round) {
  start_process();
}

void SimulatedClient::start_process() {
  Process& process = processes_.emplace_back(Process{{cluster_, threads_}});
  ClientOptions options{.timeout = static_cast<int>(3 + cluster_.draw(12)) * kHeartbeat};
  options.check_interrupt = [&process] {
    if (std::exchange(process.is_interrupted, false)) throw KeyboardInterrupt();
  };
  process.session =
      std::make_shared<Session>(make_simulated_router(process.host), options, threads_);
}

void SimulatedClient::beat(bool may_begin) {
  threads_.advance(kHeartbeat);
  if (may_begin && processes_.back().calls > 0 && cluster_.chance(5)) disturb();
  Process& process = processes_.back();
  if (process.calls > 1 || (process.calls == 1 && !cluster_.chance(15))) return;
  // Putting a doubt off lets later changes overtake it.
  if (!doubts_.empty() && (!may_begin || cluster_.chance(30))) {
    start(*doubts_.front().process, [this, doubt = doubts_.front()] { resolve(doubt); });
    doubts_.pop_front();
  } else if (may_begin) {
    if (cluster_.chance(30)) observe(cluster_, ledger_, cluster_.draw(cluster_.size()), {});
    start(process, [this, &process] { any_call(process); });
  } else if (owes_last_call_ && calls_ == 0) {
    start(process, [this, &process] {
      in_context(process, [&](const CallContext& context) {
        return process.session->call(Describe(), context).stamp;
      });
      owes_last_call_ = false;
    });
  }
}

void SimulatedClient::disturb() {
  Process& process = processes_.back();
  const std::uint64_t how = cluster_.draw(3);
  if (how == 0) {
    process.is_interrupted = true;
    return;
  }
  if (how == 1) process.host.die();
  process.host.connection = nullptr;
  process.session->close();
  start_process();
}

void SimulatedClient::start(Process& process, std::function<void()> call) {
  ++process.calls;
  ++calls_;
  threads_.start([this, &process, call = std::move(call)] {
    try {
      call();
    } catch (const Error& error) {
      if (is_for_the_library_alone(error.kind())) FAIL(std::string(error.what()));
      if (error.kind() == ErrorKind::not_found) process.knows_tables = false;
      if (error.kind() == ErrorKind::rolled_back) {
        ++ledger_.rollbacks;
        ++process.rollbacks;
        process.has_dense = process.knows_tables = false;
        std::erase_if(process.kept_pushes, [&](std::size_t push) {
          return ledger_.pushes[push].acknowledged->version > error.version();
        });
      }
    } catch (const KeyboardInterrupt&) {
      // The outcome of an interrupted change stays unknown.
    }
    --process.calls;
    --calls_;
  });
}

// Runs call(context), which returns the stamp of its reply.
template <class Call>
void SimulatedClient::in_context(Process& process, Call call) {
  const CallContext context = process.session->begin(process.session->deadline());
  std::vector<std::size_t> kept = process.kept_pushes;
  const Stamp stamp = call(context);
  ledger_.assurances.push_back({stamp, std::move(kept)});
}

void SimulatedClient::any_call(Process& process) {
  if (!process.has_dense) init_dense(process);
  if (!process.knows_tables) {
    in_context(process, [&](const CallContext& context) {
      Description both = process.session->call(Describe{{kTables.begin(), kTables.end()}}, context);
      process.tables = std::move(both.tables);
      process.knows_tables = true;
      return both.stamp;
    });
  }
  if (cluster_.chance(20)) pull(process);
  if (cluster_.chance(10)) alter(process);
  if (!cluster_.chance(10)) return push(process);
  const Change change{cluster_.chance(60) ? Operation(CreateTable{{.name = "other", .dim = 1}})
                                          : DropTable{"other"}};
  in_context(process, [&](const CallContext& context) {
    return process.session->commit(change, context).stamp;
  });
}

void SimulatedClient::init_dense(Process& process) {
  InitDense init{.optimizer = Optimizer::sgd(1)};
  for (const char* name : kParameters) {
    init.dense.push_back({name, {1, kMostPushes}, 0, gradients(1, 0, 0)});
  }
  in_context(process, [&](const CallContext& context) {
    return process.session->commit({init}, context).stamp;
  });
  process.has_dense = true;
}

// Like SGD, Adagrad moves a number by exactly 1 with its first gradient. The caps move rows between
// nodes, and evict none.
void SimulatedClient::alter(Process& process) {
  constexpr std::array kAlters{R"({"optimizer": {"kind": "adagrad", "lr": 1}, "max_rows": 2048})",
                               R"({"optimizer": {"kind": "sgd", "lr": 1}, "dtype": "bfloat16"})",
                               R"({"max_rows": 100})", R"({"max_rows": null, "dtype": "float32"})"};
  const Change change{AlterTable{kTables.at(cluster_.draw(kTables.size())),
                                 kAlters.at(cluster_.draw(kAlters.size()))}};
  in_context(process, [&](const CallContext& context) {
    return process.session->commit(change, context).stamp;
  });
  ++ledger_.alters;
}

void SimulatedClient::pull(Process& process) {
  std::array<Id, kIds> ids{};
  std::iota(ids.begin(), ids.end(), 0);
  const bool is_known = cluster_.chance(80);
  ReadPart part{ref_to(process.tables.at(cluster_.draw(kTables.size())), is_known),
                Array<const Id>::copy_of(ids)};
  if (is_known) part.bytes_per_id = kMostPushes * sizeof(float);
  in_context(process, [&](const CallContext& context) {
    const ReadReply reply = process.session->call(Read{.parts = {part}}, context);
    REQUIRE(reply.oldest_version >= context.seen.version);
    // Rows from nodes that were at different versions belong to no single one.
    if (reply.oldest_version == reply.stamp.version) {
      ledger_.observations.emplace_back(Observation{reply.stamp})
          .add(part.table.name, ids, reply.parts.at(0).rows.rows);
    }
    return reply.stamp;
  });
}

Change SimulatedClient::make_push(const std::vector<TableInfo>& tables, std::size_t push) {
  std::set<Cell>& cells = ledger_.pushes[push].cells;
  // Only the node that gets a NaN can see it, so the others prepare their parts in vain.
  const auto value = [&] { return cluster_.chance(3) ? std::nanf("") : -1.0F; };
  const bool is_known = cluster_.chance(90);
  PushGradients change{.rank = rank_};
  if (round_ && cluster_.chance(85)) change.round = round_;
  ledger_.pushes[push].round = cluster_.training().round_for(change.round, rank_);
  for (std::size_t t = 0; t < kTables.size(); ++t) {
    std::vector<Id> ids;
    for (Id id = 0; id < Id{kIds}; ++id) {
      if (cluster_.chance(25)) cells.emplace(kTables.at(t), ids.emplace_back(id));
    }
    TablePart& part = change.tables.emplace_back();
    part.table = ref_to(tables.at(t), is_known);
    part.ids = Array<const Id>::copy_of(ids);
    part.values = gradients(ids.size(), push, value());
  }
  for (const char* name : kParameters) {
    if (!cluster_.chance(20)) continue;
    cells.emplace(name, 0);
    // A round sums the gradients of rows, where it would average those of whole tensors.
    DensePart& part = change.dense.emplace_back();
    part.name = name;
    part.shape = {1, kMostPushes};
    part.values = gradients(1, push, value());
    part.rows = Array<const Id>::copy_of({{0}});
  }
  return {change};
}

void SimulatedClient::push(Process& process) {
  if (ledger_.pushes.size() == kMostPushes) return;
  const std::size_t push = ledger_.pushes.size();
  ledger_.pushes.emplace_back();
  in_context(process, [&](const CallContext& context) {
    const std::size_t rollbacks = process.rollbacks;
    try {
      const ChangeReply reply = process.session->commit(make_push(process.tables, push), context);
      acknowledge(process, push, rollbacks, {reply.stamp.epoch, reply.version});
      return reply.stamp;
    } catch (const UnknownOutcome& error) {
      doubts_.push_back({&process, push, rollbacks, error});
      throw;
    } catch (const Error&) {
      ledger_.pushes[push].refused = true;
      throw;
    }
  });
}

void SimulatedClient::resolve(const Doubt& doubt) {
  Process& process = *doubt.process;
  if (process.host.is_dead) return;
  std::optional<Version> version;
  try {
    version = doubt.error.resolve();
  } catch (...) {
    doubts_.push_back(doubt);
    throw;
  }
  ++ledger_.resolved;
  ledger_.pushes[doubt.push].refused = !version;
  if (!version) return;
  acknowledge(process, doubt.push, doubt.rollbacks, {process.host.latest_epoch, *version});
}

void SimulatedClient::acknowledge(Process& process, std::size_t push, std::size_t rollbacks,
                                  Stamp stamp) {
  ledger_.pushes[push].acknowledged = stamp;
  // A rollback that another thread has heard of meanwhile may have undone this push too.
  if (rollbacks == process.rollbacks) process.kept_pushes.push_back(push);
}

}  // namespace embank::testing
