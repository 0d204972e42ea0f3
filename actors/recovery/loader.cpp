#include "actors/recovery/loader.h"

#include "actors/commit/ticket_book.h"
#include "base/parallel.h"

namespace embank {
namespace {

// The new shards of one table, which many threads fill.
class ShardFiller {
 public:
  ShardFiller(const NodeContext& context, const TableInfo& table)
      : spec_(table.spec), settings_(context.settings), locks_(table.devices.size()) {
    for (const Device device : table.devices) rows.push_back(context.make_rows(table.spec, device));
  }

  // Calls work(rows, their ids of the batch) for each shard.
  template <class Work>
  void for_each_shard(const Array<const Id>& ids, std::size_t turn, Work work) {
    const std::vector<RoutedIds> routed =
        settings_.cluster.route_to_shards(settings_.node, ids, spec_, ClusterMap::ForeignIds::skip);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const std::size_t shard = (i + turn) % rows.size();  // So that threads seldom meet.
      if (routed[shard].ids.empty()) continue;
      const std::lock_guard lock(locks_[shard]);
      work(*rows[shard], routed[shard].selection());
      finish_work(*rows[shard]);
    }
  }

  std::vector<std::unique_ptr<RowStore>> rows;

 private:
  const TableSpec& spec_;
  const StoreSettings& settings_;
  std::vector<std::mutex> locks_;
};

void load_file(const RowFile& file, ShardFiller& filler, std::size_t turn, Progress& progress) {
  for (const RowFile::Chunk& chunk : file.chunks()) {
    const Array<const Id> ids = file.ids(chunk);
    const Rows rows = file.rows(chunk, true);
    const Array<const std::uint64_t> last_steps = file.last_steps(chunk);
    filler.for_each_shard(ids, turn, [&](RowStore& store, Selection own) {
      load_rows(store, own, rows, last_steps.empty() ? nullptr : last_steps.data());
    });
    progress.advance(chunk.bytes);
  }
  for (const RowFile::Chunk& chunk : file.pendings()) {
    const PendingIds pending = file.pending(chunk);
    filler.for_each_shard(Array<const Id>::borrow(pending.ids), turn,
                          [&](RowStore& store, Selection own) {
                            store.reserve(own.size());
                            store.retention()->load_pending(own, pending);
                          });
  }
}

// Makes this node's shards of `table`, and fills them on several threads with what the chain holds
// of `stored`. The chain may have been written by any number of shards and nodes.
std::vector<std::shared_ptr<Shard>> load_shards(const NodeContext& context,
                                                const CheckpointChain& chain,
                                                const StoredTable& stored, const TableInfo& table,
                                                Progress& progress) {
  const ClusterMap& cluster = context.settings.cluster;
  const PartitionRange own = cluster.partitions_of(context.settings.node, table.spec);
  const TableSpec& spec = table.spec;
  ShardFiller filler(context, table);
  if (const StoredTable* const first = chain.links().front().manifest.find_table(stored.id)) {
    // So that the index is built once. Hashing spreads rows more evenly than this allows for.
    for (const auto& rows : filler.rows)
      rows->reserve(first->rows() / cluster.size() / filler.rows.size() * 51 / 50);
  }
  std::uint64_t table_bytes = 0;
  const auto skips = [&](const StoredShard& shard) {
    if (own.overlaps(shard.partitions())) return false;
    for (const FileRecord& file : shard.files) progress.advance(file.size);
    return true;
  };
  const auto remove = [&](const Array<const Id>& ids) {
    filler.for_each_shard(ids, 0, [](RowStore& rows, Selection some) { rows.remove(some.ids); });
  };
  const auto store = [&](const std::vector<ChainReader::ShardFile>& files, bool) {
    std::uint64_t bytes = 0;
    for (const ChainReader::ShardFile& file : files) bytes += file.bytes;
    parallel_for(files.size(), bytes,
                 [&](std::size_t i) { load_file(files[i].rows, filler, i, progress); });
    table_bytes += bytes;
  };
  chain.reader().merge(stored, {.skips = skips, .remove = remove, .store = store});
  parallel_for(spec.has_retention() ? filler.rows.size() : 0, table_bytes,
               [&](std::size_t i) { filler.rows[i]->retention()->resume(stored.clock); });
  std::vector<std::shared_ptr<Shard>> shards;
  shards.reserve(filler.rows.size());
  for (auto& rows : filler.rows) shards.push_back(context.make_shard(spec, std::move(rows)));
  return shards;
}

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
  for (std::size_t i = 0; i < manifest.table_count(); ++i) {
    const StoredTable& stored = manifest.table_at(i);
    const auto [spec, devices, shards_asked] = layouts_.choose(stored);
    const TableInfo& table = state_.sequencer.restore_table(stored, spec, devices, shards_asked,
                                                            i >= manifest.tables.size());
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

void Loader::replay(const std::vector<LoggedChange>& parts, const Decision& decision) try {
  check_parts(parts, decision.commit_request, context_.settings);
  const Catalog& catalog = state_.sequencer.catalog();
  TicketsByShard prepared;
  for (const auto& [ticket, change] : parts) {
    ChangePlan plan = plan_change(ticket, change, catalog, unlimited_);
    if (plan.proposal.refusal) throw Error(*plan.proposal.refusal);
    for (const ShardName& shard : plan.shards()) prepared[shard].push_back(ticket);
    plan.mark_committed();
    state_.shards.prepare(std::move(plan));
  }
  const auto place = [this](TableSpec& spec) { return layouts_.place(spec); };
  const Proposal proposal = proposal_of(decision.commit_request, catalog, unlimited_, place);
  if (std::vector<Rewrite> rewrites = rewrites_of(proposal, catalog); !rewrites.empty()) {
    state_.shards.prepare(RewriteOrder{0, std::move(rewrites), decision.moved, true});
    if (const std::optional<Error>& failure = state_.shards.rewrite_vote().value().refusal)
      throw Error(*failure);
  }
  state_.shards.apply(state_.sequencer.replay(decision, proposal), std::move(prepared));
} catch (const Error& error) {
  // To the reader of the log, not_found would mean that its file is missing.
  if (error.kind() == ErrorKind::not_found) throw invalid_argument(error.what());
  throw;
}

}  // namespace embank
