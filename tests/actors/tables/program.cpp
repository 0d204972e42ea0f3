#include "tests/actors/tables/program.h"

#include <doctest/doctest.h>

#include "core/specs/options.h"
#include "core/specs/spec_json.h"
#include "core/training/adoption.h"

namespace embank::testing {
namespace {

constexpr std::array kTableNames{"a", "a", "a", "b", "b", "c"};

// The caps give 1, 1, 2, 4 and 4096 partitions. The shards refuse a tight limit if rows would go.
constexpr std::array kOptions{R"("optimizer": {"kind": "sgd", "lr": 1})",
                              R"("optimizer": {"kind": "sgd", "lr": 1, "momentum": 1})",
                              R"("optimizer": {"kind": "sgd", "lr": 2, "momentum": 1})",
                              R"("dtype": "float16")",
                              R"("dtype": "float32")",
                              R"("max_rows": 3)",
                              R"("max_rows": 100)",
                              R"("max_rows": 2048)",
                              R"("max_rows": 4096)",
                              R"("max_rows": null)",
                              R"("max_rows": null)",
                              R"("ttl_steps": 3)",
                              R"("ttl_steps": null)",
                              R"("vocabulary_size": 6)",
                              R"("vocabulary_size": null)"};

Json some_options(SimulatedCluster& cluster, std::uint64_t count) {
  Json options = Json::object();
  for (; count > 0; --count)
    options.update(Json::parse(concat("{", kOptions.at(cluster.draw(kOptions.size())), "}")));
  return options;
}

Array<const float> small_numbers(SimulatedCluster& cluster, std::size_t count) {
  const auto values = Array<float>::uninitialized(count);
  for (float& value : values) value = static_cast<float>(cluster.draw(5)) - 2;
  return values;
}

}  // namespace

// Tells the timeline under which id the session sends a change.
class TableProgram::Recorder final : public UniformTransport<Recorder> {
 public:
  Recorder(Process& process, Timeline& timeline)
      : process_(process), timeline_(timeline), router_(make_simulated_router(process.host)) {}

  bool is_in_process() const override { return false; }

  template <class Request>
  typename Request::Reply attempt(const Request& request, const CallContext& context) {
    if constexpr (std::is_same_v<Request, Change>) timeline_.note_attempt(process_.deed, request);
    return router_->call(request, context);
  }

 private:
  Process& process_;
  Timeline& timeline_;
  std::shared_ptr<Transport> router_;
};

TableProgram::TableProgram(SimulatedCluster& cluster, Timeline& timeline, Tally& tally,
                           std::optional<std::uint32_t> rank, bool names_rounds)
    : cluster_(cluster),
      timeline_(timeline),
      tally_(tally),
      rank_(rank),
      names_rounds_(names_rounds) {
  start_process();
}

void TableProgram::start_process() {
  Process& next = processes_.emplace_back(Process{{cluster_, threads_}});
  const ClientOptions options{.timeout = static_cast<int>(3 + cluster_.draw(8)) * kHeartbeat};
  next.session =
      std::make_shared<Session>(std::make_shared<Recorder>(next, timeline_), options, threads_);
}

void TableProgram::die() {
  process().host.die();
}

void TableProgram::beat(bool may_begin) {
  threads_.advance(kHeartbeat);
  if (!may_begin) return;
  if (cluster_.chance(4)) die();
  if (is_busy_ || cluster_.chance(30)) return;
  if (process().host.is_dead) start_process();
  start([this] {
    const std::optional<Error> error = failure_of([&] {
      for (std::uint64_t left = 1 + cluster_.draw(3); left > 0; --left) do_anything();
    });
    if (!error) return;
    INFO(std::string(error->what()));
    REQUIRE_FALSE(is_for_the_library_alone(error->kind()));
    REQUIRE(std::string_view(error->what()).find("internal") == std::string::npos);
    if (error->kind() == ErrorKind::rolled_back) process().known.clear();
  });
}

void TableProgram::start(std::function<void()> work) {
  is_busy_ = true;
  threads_.start([this, work = std::move(work)] {
    work();
    is_busy_ = false;
  });
}

template <class Request>
typename Request::Reply TableProgram::call(const Request& request) {
  Session& session = *process().session;
  return session.call(request, session.begin(session.deadline()));
}

ChangeReply TableProgram::commit(const char* what, const std::function<Operation()>& make) {
  Session& session = *process().session;
  const Timeline::Deed deed = timeline_.begin(process().host.connection, !rank_);
  process().deed = deed;
  for (bool is_repeat = false;; is_repeat = true) {
    const Change change{make()};
    try {
      ChangeReply reply = session.commit(change, session.begin(session.deadline()));
      timeline_.acknowledge(deed, reply);
      if (reply.applied) ++tally_[concat(what, is_repeat ? " repeated" : "")];
      return reply;
    } catch (const UnknownOutcome&) {
      ++tally_["unknown outcome"];
      throw;
    } catch (const Error& error) {
      // A change that a restore undid comes back if that restore is undone.
      if (error.kind() != ErrorKind::rolled_back && !process().host.is_dead &&
          (is_repeat || error.kind() != ErrorKind::not_found || change.tables().empty())) {
        timeline_.refuse(deed);
      }
      if (error.kind() == ErrorKind::invalid_argument) ++tally_[concat(what, " refused")];
      if (error.kind() == ErrorKind::out_of_capacity) ++tally_[concat(what, " without room")];
      if (is_repeat || error.kind() != ErrorKind::not_found || change.tables().empty()) throw;
    }
    describe();
  }
}

void TableProgram::do_anything() {
  if (process().known.empty() || cluster_.chance(15)) describe();
  if (process().known.empty()) return create();
  if (cluster_.chance(15)) read(known(any_name()));
  if (cluster_.chance(rank_ ? 70 : 25)) return rank_ ? push() : administer();
  const std::string name = any_name();
  if (known(name).spec.follows_trainer && cluster_.chance(30)) return adopt(name);
  const std::uint64_t choice = cluster_.draw(20);
  if (choice < 8) return alter(name, to_text(some_options(cluster_, 1 + cluster_.draw(2))));
  if (choice < 12) return load();
  if (choice < 14) return create();
  if (choice < 16) {
    commit("rename", [&] { return RenameTable{name, kTableNames.at(cluster_.draw(6))}; });
  } else if (choice < 18) {
    commit("assign", [&] { return some_assign(known(name)); });
  } else if (choice < 19) {
    commit("remove", [&] { return RemoveRows{{some_rows(known(name), false)}}; });
  } else {
    commit("drop", [&] { return DropTable{name}; });
  }
}

void TableProgram::describe() {
  const Description store = call(Describe{.everything = true});
  timeline_.seen(store.stamp).model.check_catalog(store.tables, store.drafts);
  process().known.clear();
  for (const TableInfo& table : store.tables) process().known[table.spec.name] = table;
}

void TableProgram::read(const TableInfo& table) {
  const auto ids = Array<const Id>::copy_of(ModelTable::ids_for(table.spec));
  for (const ReadKind kind : {ReadKind::retrieve, ReadKind::contains}) {
    ReadPart part{table.ref(), ids};
    part.bytes_per_id = reply_bytes_per_id(kind, table.spec);
    const ReadReply reply = call(Read{kind, {part}});
    // Rows from nodes that were at different versions belong to no single one.
    if (reply.oldest_version != reply.stamp.version) continue;
    INFO("version ", reply.stamp.version);
    const ModelTable& expected = timeline_.seen(reply.stamp).model.table(part.table);
    kind == ReadKind::retrieve ? expected.check_rows(ids, reply.parts.at(0).rows)
                               : expected.check_present(ids, reply.parts.at(0).present.data());
    ++tally_["read"];
  }
}

// One of the tables that it knows, and now and then a name that may be free.
std::string TableProgram::any_name() {
  const std::map<std::string, TableInfo>& tables = process().known;
  if (tables.empty() || cluster_.chance(15)) return kTableNames.at(cluster_.draw(6));
  return std::next(tables.begin(), static_cast<int>(cluster_.draw(tables.size())))->first;
}

// A table that it does not know is named without an id.
TableInfo TableProgram::known(const std::string& name) {
  const auto found = process().known.find(name);
  return found != process().known.end() ? found->second : TableInfo{.spec = {name, 1}};
}

TableSpec TableProgram::any_spec(const std::string& name) {
  Json spec = Json::parse(concat(R"({"dim": 1, "initializer": "zeros", )", kOptions[0], "}"));
  if (cluster_.chance(40)) spec.erase("optimizer");
  spec.update(some_options(cluster_, cluster_.draw(3)));
  if (cluster_.chance(20)) spec["shards"] = 3;
  return parse_spec(name, to_text(spec));
}

TablePart TableProgram::some_rows(const TableInfo& table, bool with_values) {
  std::vector<Id> ids = ModelTable::ids_for(table.spec);
  std::erase_if(ids, [&](Id) { return cluster_.chance(60); });
  return {table.id != 0 ? table.ref() : TableRef{table.spec.name}, Array<const Id>::copy_of(ids),
          small_numbers(cluster_, with_values ? ids.size() : 0)};
}

StepOptions TableProgram::some_step(const TableInfo& table) {
  const Optimizer& stored = table.spec.optimizer;
  StepOptions step;
  // The default lr is not exact in float16.
  if (stored.lr < 1) step.lr = 1;
  if (table.id == 0 || !cluster_.chance(30)) return step;
  Hyperparameters given = Hyperparameters::of(stored);
  if (cluster_.chance(40)) given.momentum = 0;
  given.nesterov = given.momentum != 0 && cluster_.chance(50);
  step.hyperparameters = std::make_shared<const Hyperparameters>(given);
  if (given != Hyperparameters::of(stored)) ++tally_["hyperparameters"];
  return step;
}

AssignRows TableProgram::some_assign(const TableInfo& table) {
  TablePart part = some_rows(table, true);
  for (const std::string& slot : slot_names(table.spec.optimizer))
    part.slots.push_back({slot, small_numbers(cluster_, part.ids.size())});
  return {{part}, cluster_.chance(30) ? std::optional(cluster_.draw(6)) : std::nullopt};
}

void TableProgram::create() {
  CreateTable create{any_spec(any_name())};
  const bool settles = known(create.spec.name).spec.imported.has_value();
  if (!settles && cluster_.chance(35)) {
    create.spec = {create.spec.name, 1, Optimizer::sgd(1), Initializer::zeros()};
    create.spec.imported = Imported{0};
  }
  commit(settles ? "spec of an import" : "create", [&] { return create; });
}

void TableProgram::push() {
  const std::set names{any_name(), any_name()};
  commit("push", [&] {
    PushGradients push{.rank = rank_};
    if (names_rounds_ && rank_ && cluster_.chance(85)) push.round = Round{1, *rank_, 2};
    for (const std::string& name : names)
      push.tables.emplace_back(some_rows(known(name), true)).step = some_step(known(name));
    return push;
  });
}

void TableProgram::alter(const std::string& name, const std::string& options) {
  commit("alter", [&] { return AlterTable{name, options}; });
}

void TableProgram::adopt(const std::string& name) {
  Adoption adoption{Optimizer::sgd(1), cluster_.chance(40)};
  adoption.optimizer.momentum = cluster_.chance(70) ? 1 : 0;
  commit(adoption.restart ? "restart" : "adoption", [&] { return as_alter(name, adoption); });
}

// A load that fails leaves its drafts to the lead, which drops them once this process has died.
void TableProgram::load() {
  PublishDrafts publish;
  for (const std::string& name : std::set{any_name(), any_name()}) {
    const TableInfo table = known(name);
    CreateTable create{table.id != 0 && cluster_.chance(80) ? table.spec : any_spec(name)};
    if (awaits_optimizer(table) && cluster_.chance(70)) {
      create.spec.optimizer = Optimizer::sgd(1);
      create.spec.optimizer.momentum = 1;
    }
    create.spec.shards.reset();
    create.is_draft = true;
    const TableInfo draft = *commit("draft", [&] { return create; }).table;
    commit("assign to a draft", [&] { return some_assign(draft); });
    const std::array ways{IfTaken::keep, IfTaken::replace, IfTaken::merge, IfTaken::merge};
    publish.drafts.push_back({draft.ref(), ways.at(cluster_.draw(4)), cluster_.chance(50)});
  }
  const Publication& first = publish.drafts.front();
  if (cluster_.chance(5)) die();
  if (cluster_.chance(10)) {
    commit("drop of a draft", [&] { return DropTable{first.draft.name, first.draft.id}; });
  } else {
    const std::array names{"publish to keep", "publish to replace", "publish to merge"};
    commit(names.at(static_cast<std::size_t>(first.if_taken)), [&] { return publish; });
  }
}

JobReply TableProgram::run_job(JobRequest job) {
  job.job = ++jobs_;
  JobReply reply = call(job);
  job.kind = JobRequest::Kind::await;
  while (reply.state != JobState::done) reply = call(job);
  return reply;
}

void TableProgram::administer() {
  const CheckpointFolder folder(*cluster_.files(), kCheckpointFolder);
  if (!folder.all().empty() && cluster_.chance(40)) return restore(folder);
  if (!tags_.empty() && cluster_.chance(10)) {
    run_job({.kind = JobRequest::Kind::untag, .tag = tags_.extract(tags_.begin()).key()});
    ++tally_["untag"];
    return;
  }
  JobRequest job{.kind = JobRequest::Kind::checkpoint, .full = cluster_.chance(20)};
  if (cluster_.chance(40)) job.tag = concat("tag ", jobs_);
  const JobReply reply = run_job(job);
  if (job.tag) tags_[*job.tag] = reply.checkpoint.id;
  ++tally_[job.tag ? "tag" : "checkpoint"];
}

void TableProgram::restore(const CheckpointFolder& folder) {
  const StoredCheckpoint& target = folder.all().at(cluster_.draw(folder.all().size()));
  const CheckpointInfo info = folder.describe({&target}).front();
  JobRequest job{.kind = JobRequest::Kind::restore};
  const bool by_tag = !info.tags.empty() && tags_.contains(info.tags.front());
  job.which.id = by_tag ? info.tags.front() : info.id;
  job.restore.force = forces_ && cluster_.chance(70);
  timeline_.allow_restores(job.restore.force);
  JobReply reply;
  if (const std::optional<Error> error = failure_of([&] { reply = run_job(job); })) {
    if (error->kind() == ErrorKind::conflict) ++tally_["restore refused"];
    throw Error(*error);
  }
  process().session->start_over(reply.stamp);
  process().known.clear();
  const Timeline::State* const restored = &timeline_.at(target.manifest.stamp());
  REQUIRE((&timeline_.seen(reply.stamp) == restored));
  ++tally_[job.restore.force ? "forced restore" : "guarded restore"];
  if (by_tag) ++tally_["restore of a tag"];
  if (info.abandoned) ++tally_["restore of an abandoned checkpoint"];
  if (info.purpose == CheckpointPurpose::undo) ++tally_["restore undone"];

  // Only `force` may go back without a way to return.
  const Timeline::State* const abandoned = timeline_.abandoned_by(reply.stamp.epoch);
  if (abandoned == nullptr || forces_) return;
  const auto has_that_state = [&](const StoredCheckpoint& each) {
    return &timeline_.at(each.manifest.stamp()) == abandoned;
  };
  // A restore to a later state of the same line gives nothing up.
  const bool goes_forward = std::ranges::any_of(folder.all(), [&](const StoredCheckpoint& each) {
    return has_that_state(each) && each.manifest.version <= target.manifest.version &&
           target.manifest.history.contains(each.manifest.stamp());
  });
  const CheckpointFolder after(*cluster_.files(), kCheckpointFolder);
  REQUIRE((goes_forward || std::ranges::any_of(after.all(), has_that_state)));
}

void TableProgram::check_tags(const CheckpointFolder& folder) const {
  for (const auto& [tag, id] : tags_) REQUIRE(to_hex(folder.find({tag}).manifest.id) == id);
}

void TableProgram::begin_last_work() {
  start_process();
  start([this] {
    describe();
    for (const auto& [name, table] : process().known) {
      const std::uint64_t reads = tally_["read"];
      read(table);
      REQUIRE(tally_["read"] == reads + 2);
      alter(name, R"({"combiner": "sum"})");
      commit("rename", [&, &old = name] { return RenameTable{old, old + " at last"}; });
    }
    describe();
    for (const auto& [name, table] : process().known) read(table);
  });
}

}  // namespace embank::testing
