#include "actors/durability/loader.h"

#include "actors/commit/ticket_book.h"
#include "base/parallel.h"
#include "core/kernels/hash.h"

namespace embank {
namespace {

// The new shards of one table, which many threads fill.
class Filling {
 public:
  Filling(const NodeContext& context, const TableInfo& table)
      : spec_(table.spec), node_rank_(context.settings.node_rank()), locks_(table.devices.size()) {
    for (const Device device : table.devices) rows.push_back(context.make_rows(table.spec, device));
  }

  // Calls work(rows, their share of the ids) for each shard.
  template <class Work>
  void share_out(const Array<const Id>& ids, std::size_t turn, Work work) {
    const std::vector<RoutedIds> shares = route(ids, spec_, node_rank_, ForeignIds::skip);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const std::size_t shard = (i + turn) % rows.size();  // So that threads seldom meet.
      if (shares[shard].ids.empty()) continue;
      const std::lock_guard lock(locks_[shard]);
      work(*rows[shard], shares[shard].selection());
      finish_work(*rows[shard]);
    }
  }

  std::vector<std::unique_ptr<RowStore>> rows;

 private:
  const TableSpec& spec_;
  NodeRank node_rank_;
  std::vector<std::mutex> locks_;
};

void load_file(const RowFile& file, Filling& filling, std::size_t turn, Progress& progress) {
  for (const RowFile::Chunk& chunk : file.chunks()) {
    const Array<const Id> ids = file.ids(chunk);
    const Rows rows = file.rows(chunk, true);
    const Array<const std::uint64_t> last_steps = file.last_steps(chunk);
    filling.share_out(ids, turn, [&](RowStore& store, Selection own) {
      load_rows(store, own, rows, last_steps.empty() ? nullptr : last_steps.data());
    });
    progress.advance(chunk.bytes);
  }
  for (const RowFile::Chunk& chunk : file.pendings()) {
    const PendingIds pending = file.pending(chunk);
    filling.share_out(Array<const Id>::borrow(pending.ids), turn,
                      [&](RowStore& store, Selection own) {
                        store.reserve(own.size());
                        store.retention()->load_pending(own, pending);
                      });
  }
}

// Only a round of pushes makes one version of several changes.
void check_kinds(const std::vector<LoggedChange>& changes, ChangeKind kind) {
  const auto is_of_kind = [&](const LoggedChange& each) { return each.change.kind == kind; };
  if (std::ranges::all_of(changes, is_of_kind) && (kind == ChangeKind::push || changes.size() < 2))
    return;
  throw invalid_argument("a version is made of changes that do not go together");
}

// What the lead learned from the seals of their tickets.
void check_parts(const std::vector<LoggedChange>& parts,
                 const std::optional<Change>& commit_request, NodeRank node_rank) {
  check_kinds(parts, commit_request ? commit_request->kind : ChangeKind::push);
  if (!commit_request) return;
  const std::uint64_t bare = Sealer::digest(*commit_request);
  std::uint64_t own = bare;
  for (const auto& [ticket, part] : parts)
    own = Sealer::with_dense(Sealer::digest(part), part, node_rank);
  if (own != Sealer::with_dense(bare, *commit_request, node_rank)) {
    throw invalid_argument("a decision is of another change than its part");
  }
}

}  // namespace

Loader::Loader(const NodeContext& context, const Layouts& layouts, std::uint64_t epoch,
               Progress& progress)
    : context_(context),
      unlimited_(context.settings),
      node_shards_win_(layouts.node_shards_win),
      wishes_(layouts.tables),
      progress_(progress),
      state_{.lead = Sequencer(epoch, context.settings.training),
             .dense = std::make_shared<DenseShard>()} {
  state_.incarnation = epoch;
  unlimited_.max_push_bytes = ~std::uint64_t{0};
}

Placement Loader::lay_out(TableSpec& spec) const {
  if (node_shards_win_ && context_.settings.shards_given) spec.shards.reset();
  wishes_.apply_to(spec);
  Placement placement = context_.devices.placement(spec.device);
  if (!placement.devices.empty()) return placement;
  context_.warn(describe_fallback(spec, placement));
  return context_.devices.placement("auto");
}

void Loader::load(const CheckpointChain& chain) {
  const Manifest& manifest = chain.newest().manifest;
  state_.store = manifest.store;
  state_.lead.restore(manifest);
  state_.backlog = ReplicationBuffer(manifest.version);
  for (const StoredTable& table : manifest.tables) load_table(chain, table);
  const auto is_carried = [](const std::string& name) { return name.starts_with(kCarriedExtra); };
  if (context_.settings.node_rank().leads() &&
      std::ranges::any_of(manifest.extra_names, is_carried)) {
    state_.carried = chain.extra();
    std::erase_if(state_.carried, [&](const auto& each) { return !is_carried(each.first); });
  }
  if (manifest.dense)
    state_.dense->restore(chain.dense(context_.settings.node_rank()), manifest.dense->optimizer);
}

void Loader::load_table(const CheckpointChain& chain, const StoredTable& stored) {
  TableSpec spec = stored.spec;
  if (!stored.shards_asked) spec.shards.reset();
  const Placement placement = lay_out(spec);
  if (!spec.shards) spec.shards = default_shards(placement, context_.settings);
  const bool asked = stored.shards_asked && spec.shards == stored.spec.shards;
  const TableInfo& table = state_.lead.restore_table(stored, spec, placement.devices, asked);

  const NodeRank node_rank = context_.settings.node_rank();
  Filling filling(context_, table);
  if (const StoredTable* const first = chain.links().front().manifest.find_table(stored.id)) {
    std::uint64_t rows = 0;
    for (const StoredShard& shard : first->shards) rows += shard.rows;
    // So that the index is built once. Hashing spreads rows more evenly than this allows for.
    for (const auto& store : filling.rows)
      store->reserve(rows / node_rank.nodes / filling.rows.size() * 51 / 50);
  }
  std::uint64_t table_bytes = 0;
  for (const StoredCheckpoint& link : chain.links()) {
    std::vector<RowFile> files;
    std::uint64_t bytes = 0;
    for (const CheckpointChain::Part& part : chain.parts(link, stored)) {
      if (part.shard->end_partition <= first_partition(spec, node_rank.node, node_rank.nodes) ||
          part.shard->first_partition >=
              first_partition(spec, node_rank.node + 1, node_rank.nodes)) {
        progress_.advance(part.file->size);
        continue;
      }
      bytes += part.file->size;
      const RowFile& file = files.emplace_back(chain.open(link, stored, part));
      for (const RowFile::Chunk& removal : file.removals()) {
        filling.share_out(file.removed(removal), 0,
                          [](RowStore& store, Selection own) { store.remove(own.ids); });
      }
    }
    parallel_until_failure(files.size(), bytes,
                           [&](std::size_t i) { load_file(files[i], filling, i, progress_); });
    table_bytes += bytes;
  }
  parallel_until_failure(
      spec.has_retention() ? filling.rows.size() : 0, table_bytes,
      [&](std::size_t i) { filling.rows[i]->retention()->resume(stored.clock()); });
  for (auto& rows : filling.rows) {
    state_.shards[table.id].push_back(context_.make_shard(table.spec, std::move(rows)));
  }
}

std::vector<ChangePlan> Loader::prepare(const std::vector<LoggedChange>& changes) {
  const auto check = [](const std::optional<Error>& refusal) {
    if (!refusal) return;
    if (refusal->kind() == ErrorKind::not_found) throw invalid_argument(refusal->what());
    throw Error(*refusal);
  };
  std::vector<ChangePlan> plans;

  for (auto [ticket, change] : changes) {
    if (change.kind == ChangeKind::create_table) change.placement = lay_out(change.spec);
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
  check_kinds(changes, changes.front().change.kind);
  const std::vector<ChangePlan> plans = prepare(changes);
  std::vector<ChangeId> ids;
  ids.reserve(plans.size());
  for (const ChangePlan& plan : plans) ids.push_back(plan.proposal.id);
  apply(state_.lead.replay(commit.version, ids, commit.steps, plans.front().proposal), plans);
}

void Loader::replay(const std::vector<LoggedChange>& parts, const Decision& decision) {
  check_parts(parts, decision.commit_request, context_.settings.node_rank());
  const std::vector<ChangePlan> plans = prepare(parts);
  std::optional<Change> commit_request = decision.commit_request;
  if (commit_request && commit_request->kind == ChangeKind::create_table)
    commit_request->placement = lay_out(commit_request->spec);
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
