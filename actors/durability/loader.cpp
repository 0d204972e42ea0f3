#include "actors/durability/loader.h"

#include "actors/commit/ticket_book.h"
#include "actors/durability/table_loading.h"

namespace embank {
namespace {

// Only a round of pushes makes one version of several changes.
void check_kinds(const std::vector<LoggedChange>& changes, ChangeKind kind) {
  const auto is_of_kind = [&](const LoggedChange& each) { return each.change.kind() == kind; };
  if (std::ranges::all_of(changes, is_of_kind) && (kind == ChangeKind::push || changes.size() < 2))
    return;
  throw invalid_argument("a version is made of changes that do not go together");
}

// What the lead learned from the seals of their tickets.
void check_parts(const std::vector<LoggedChange>& parts,
                 const std::optional<Change>& commit_request, const StoreSettings& settings) {
  check_kinds(parts, commit_request ? commit_request->kind() : ChangeKind::push);
  if (!commit_request) return;
  const std::uint64_t bare = Sealer::digest(*commit_request);
  std::uint64_t own = bare;
  for (const auto& [ticket, part] : parts)
    own = Sealer::with_dense(Sealer::digest(part), part, settings.cluster, settings.node);
  if (own != Sealer::with_dense(bare, *commit_request, settings.cluster, settings.node)) {
    throw invalid_argument("a decision is of another change than its part");
  }
}

}  // namespace

Loader::Loader(const NodeContext& context, const Layouts& layouts, std::uint64_t epoch,
               Progress& progress)
    : context_(context),
      unlimited_(context.settings),
      layouts_(context, layouts),
      progress_(progress),
      state_{.lead = Sequencer(epoch, context.settings.training),
             .dense = std::make_shared<DenseShard>()} {
  state_.incarnation = epoch;
  unlimited_.max_push_bytes = ~std::uint64_t{0};
}

void Loader::load(const CheckpointChain& chain) {
  const Manifest& manifest = chain.newest().manifest;
  state_.store = manifest.store;
  state_.lead.restore(manifest);
  state_.backlog = ReplicationBuffer(manifest.version);
  for (const StoredTable& stored : manifest.tables) {
    const auto [spec, devices, shards_asked] = layouts_.choose(stored);
    const TableInfo& table = state_.lead.restore_table(stored, spec, devices, shards_asked);
    state_.shards[table.id] = load_shards(context_, chain, stored, table, progress_);
  }
  const auto is_carried = [](const std::string& name) { return name.starts_with(kCarriedExtra); };
  if (context_.settings.leads() && std::ranges::any_of(manifest.extra_names, is_carried)) {
    state_.carried = chain.extra();
    std::erase_if(state_.carried, [&](const auto& each) { return !is_carried(each.first); });
  }
  if (manifest.dense)
    state_.dense->restore(chain.dense(context_.settings.cluster, context_.settings.node),
                          manifest.dense->optimizer);
}

std::vector<ChangePlan> Loader::prepare(const std::vector<LoggedChange>& changes) {
  const auto check = [](const std::optional<Error>& refusal) {
    if (!refusal) return;
    if (refusal->kind() == ErrorKind::not_found) throw invalid_argument(refusal->what());
    throw Error(*refusal);
  };
  std::vector<ChangePlan> plans;

  for (auto [ticket, change] : changes) {
    if (auto* const create = change.as<CreateTable>())
      create->placement = layouts_.place(create->spec);
    ChangePlan& plan =
        plans.emplace_back(plan_change(ticket, change, state_.lead.catalog(), unlimited_));
    check(plan.proposal.refusal);
    plan.mark_committed();
    for (const ChangePlan::ShardPart& part : plan.shard_parts) {
      check(state_.shards.at(part.table).at(part.shard)->handle(part.task).value().refusal);
    }
    if (plan.dense_part) check(state_.dense->handle(*plan.dense_part).value().refusal);
  }
  return plans;
}

void Loader::replay(const std::vector<LoggedChange>& changes, const LoggedCommit& commit) {
  check_kinds(changes, changes.front().change.kind());
  const std::vector<ChangePlan> plans = prepare(changes);
  std::vector<ChangeId> ids;
  ids.reserve(plans.size());
  for (const ChangePlan& plan : plans) ids.push_back(plan.proposal.id);
  apply(state_.lead.replay(commit.version, ids, commit.steps, plans.front().proposal), plans);
}

void Loader::replay(const std::vector<LoggedChange>& parts, const Decision& decision) {
  check_parts(parts, decision.commit_request, context_.settings);
  const std::vector<ChangePlan> plans = prepare(parts);
  std::optional<Change> commit_request = decision.commit_request;
  if (auto* const create = commit_request ? commit_request->as<CreateTable>() : nullptr)
    create->placement = layouts_.place(create->spec);
  apply(follow_decision(state_.lead, decision, commit_request, unlimited_), plans);
}

void Loader::apply(const Commit& commit, const std::vector<ChangePlan>& plans) {
  if (commit.kind == ChangeKind::drop_table) state_.shards.erase(commit.table->id);
  if (commit.dense_optimizer) {
    for (const ChangePlan& plan : plans) state_.dense->handle(DiscardTask{plan.proposal.ticket});
    state_.dense->handle(SetOptimizerTask{*commit.dense_optimizer, commit.version});
    return;
  }
  if (commit.predecessor != 0) {
    auto& shards = state_.shards[commit.table->id];
    shards = std::move(state_.shards.extract(commit.predecessor).mapped());
    for (std::size_t shard = 0; shard < shards.size(); ++shard) {
      shards[shard]->handle(context_.make_succession(*commit.table, shard));
    }
  } else if (commit.kind == ChangeKind::create_table) {
    const TableSpec& spec = commit.table->spec;
    for (const Device device : commit.table->devices) {
      state_.shards[commit.table->id].push_back(
          context_.make_shard(spec, context_.make_rows(spec, device)));
    }
  }
  std::map<ShardName, std::vector<Ticket>> prepared;
  for (const ChangePlan& plan : plans) {
    for (const ShardName& shard : plan.shards()) prepared[shard].push_back(plan.proposal.ticket);
  }
  commit.add_bystanders(prepared);
  for (const auto& [shard, tickets] : prepared) {
    const ApplyTask task = commit.task_for(shard.first, tickets);
    shard.first == kDenseTable ? state_.dense->handle(task)
                               : state_.shards.at(shard.first).at(shard.second)->handle(task);
  }
}

}  // namespace embank
