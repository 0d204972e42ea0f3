// A follower's replies from one version: see served_version.h.
#include "base/parallel.h"
#include "core/model/errors.h"
#include "core/specs/spec_changes.h"
#include "node/serving/served_version.h"

namespace embank {
namespace {

struct ShardRead {
  const ServedShard* shard = nullptr;
  RoutedIds routed;
  const ReadResult* result = nullptr;
};

// All are queued before any is waited for, so that a GPU takes them in one trip.
void read_shards(const std::vector<ShardRead>& reads, ReadKind kind, Writes writes) {
  std::optional<Error> failure = failure_of([&] {
    for (const auto& [shard, routed, result] : reads) {
      kind == ReadKind::contains
          ? shard->rows->contains({routed.selection()}, result->present.data())
          : shard->rows->read({routed.selection()}, {result->rows.rows.data(), {}, writes});
    }
  });
  for (const ShardRead& read : reads) {
    if (std::optional<Error> own = wait_for(*read.shard->rows)) failure = std::move(own);
  }
  if (failure) throw Error(*failure);
  for (const auto& [shard, routed, result] : reads) {
    if (!shard->overlay) continue;
    kind == ReadKind::contains
        ? shard->overlay->patch_presence(routed.selection(), result->present.data())
        : shard->overlay->patch_rows(routed.selection(), result->rows.rows.data());
  }
}

}  // namespace

void answer(const ServedVersion& served, const Describe& request, Description& reply) {
  const auto find = [&](const std::string& name) {
    const ServedTable& table = served.table(name);
    TableInfo info = table.info;
    for (const ServedShard& shard : table.shards) {
      if (request.usage) info.shards.push_back(shard.usage);
    }
    return info;
  };
  describe(
      request, reply, [&] { return served.contents; }, find);
}

void answer(const ServedVersion& served, const Read& request, ReadReply& reply) {
  ReadAllocator results(request, reply);
  // Shards with the same number share a lane, so that no two threads use one row store.
  std::vector<std::vector<ShardRead>> lanes;
  for (const ReadPart& part : request.parts) {
    const ServedTable& table = served.table(part.table.name, part.table.id);
    check_vocabulary(table.info.spec, part.ids);  // The row spec has no vocabulary.
    const ReadResult& result = results.add(part, table.row_spec);
    std::vector<RoutedIds> routed =
        route(part.ids, static_cast<std::uint32_t>(table.shards.size()));
    lanes.resize(std::max(lanes.size(), routed.size()));
    for (std::size_t shard = 0; shard < routed.size(); ++shard) {
      if (routed[shard].ids.empty()) continue;
      lanes[shard].push_back({&table.shards[shard], std::move(routed[shard]), &result});
    }
  }
  parallel_for(lanes.size(), results.bytes(), [&](std::size_t lane) {
    read_shards(lanes[lane], request.kind, writes_for(results.bytes()));
  });
}

void answer(const ServedVersion& served, const ReadDense& request, DenseReply& reply) {
  if (!served.dense_changed_at) {
    throw Error(ErrorKind::not_found,
                concat("there are no dense parameters in checkpoint ", printable(served.name),
                       ", which this follower serves"));
  }
  reply.changed = wants_values(request, *served.dense_changed_at);
  if (reply.changed) reply.tensors = served.dense_values;
}

// Rows keep their indices from version to version, so a scan can go on across a switch.
void answer(const ServedVersion& served, const Scan& request, ScanReply& reply) {
  constexpr std::size_t kPageBytes = std::size_t{1} << 20;
  const ServedTable& table = served.table(request.table.name, request.table.id);
  const TableSpec& spec = table.row_spec;
  check_shard(table.info.spec, request.shard);
  if (is_cursor_stale(request, table.scan_tag)) {
    throw Error(ErrorKind::unavailable,
                concat("table ", quote(spec.name),
                       ": the follower loaded it anew during the scan: scan again"));
  }
  RowStore& store = *table.shards[request.shard].rows;
  const ScanPage page =
      allocate_page(request, reply, spec, table.scan_tag, store.row_index_end(), kPageBytes);
  const RowStore::Page out{page.ids, columns_of(reply.rows)};
  keep_first(reply.rows, scan_now(store, page.first, page.count, out).size());
}

void answer(const ServedVersion& served, const Change& request, ChangeReply& reply) {
  const auto* const create = request.as<CreateTable>();
  if (create == nullptr || create->is_draft) {
    throw invalid_argument("this node is a read-only follower: send changes to the trainer");
  }
  const TableSpec& wanted = create->spec;
  const ServedTable* const table = served.find(wanted.name);
  if (table == nullptr) {
    throw table_error(wanted.name, "it is not in checkpoint ", printable(served.name),
                      ", and a read-only follower cannot create it");
  }
  check_same_table(table->info.spec, *create);
  reply.version = served.lineage.version;
  reply.table = std::make_shared<TableInfo>(table->info);
}

}  // namespace embank
