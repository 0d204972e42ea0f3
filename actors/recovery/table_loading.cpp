#include "actors/recovery/table_loading.h"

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

}  // namespace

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
               [&](std::size_t i) { filler.rows[i]->retention()->resume(stored.clock()); });
  std::vector<std::shared_ptr<Shard>> shards;
  shards.reserve(filler.rows.size());
  for (auto& rows : filler.rows) shards.push_back(context.make_shard(spec, std::move(rows)));
  return shards;
}

}  // namespace embank
