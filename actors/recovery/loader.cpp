#include "actors/recovery/loader.h"

#include "actors/commit/ticket_book.h"
#include "actors/recovery/table_loading.h"

namespace embank {
namespace {

// Only a round of pushes makes one version of several changes.
void check_kinds(const std::vector<LoggedChange>& changes, ChangeKind kind) {
  const auto is_of_kind = [&](const LoggedChange& each) { return each.change.kind() == kind; };
  if (std::ranges::all_of(changes, is_of_kind) && (kind == ChangeKind::push || changes.size() < 2))
    return;
  throw invalid_argument("a version is made of changes that do not go together");
}

// Checks what the seals of their tickets assured the lead of: the parts are of this very change.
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
      state_{.sequencer = Sequencer(epoch, context.settings.training),
             .shards = ShardSet(context)} {
  state_.incarnation = epoch;
  unlimited_.max_push_bytes = ~std::uint64_t{0};
}

void Loader::load(const CheckpointChain& chain) {
  const Manifest& manifest = chain.newest().manifest;
  state_.store = manifest.store;
  state_.sequencer.restore(manifest);
  state_.decisions = ReplicationBuffer(manifest.version);
  for (const StoredTable& stored : manifest.tables) {
    const auto [spec, devices, shards_asked] = layouts_.choose(stored);
    const TableInfo& table = state_.sequencer.restore_table(stored, spec, devices, shards_asked);
    state_.shards.add_table(table.id, load_shards(context_, chain, stored, table, progress_));
  }
  const auto is_carried = [](const std::string& name) { return name.starts_with(kCarriedExtra); };
  if (context_.settings.leads() && std::ranges::any_of(manifest.extra_names, is_carried)) {
    state_.carried = chain.extra();
    std::erase_if(state_.carried, [&](const auto& each) { return !is_carried(each.first); });
  }
  if (manifest.dense)
    state_.shards.dense().restore(chain.dense(context_.settings.cluster, context_.settings.node),
                                  manifest.dense->optimizer);
}

void Loader::replay(const std::vector<LoggedChange>& parts, const Decision& decision) {
  check_parts(parts, decision.commit_request, context_.settings);
  TicketsByShard prepared;
  const std::optional<Error> refusal = failure_of([&] {
    for (const auto& [ticket, change] : parts) {
      ChangePlan plan = plan_change(ticket, change, state_.sequencer.catalog(), unlimited_);
      if (plan.proposal.refusal) throw Error(*plan.proposal.refusal);
      for (const ShardName& shard : plan.shards()) prepared[shard].push_back(ticket);
      plan.mark_committed();
      state_.shards.prepare(std::move(plan));
    }
  });
  if (refusal && refusal->kind() == ErrorKind::not_found) throw invalid_argument(refusal->what());
  if (refusal) throw Error(*refusal);
  const auto place = [this](TableSpec& spec) { return layouts_.place(spec); };
  state_.shards.apply(follow_decision(state_.sequencer, decision, unlimited_, place),
                      std::move(prepared));
}

}  // namespace embank
