#include "node/serving/answers.h"

#include "base/parallel.h"
#include "core/model/errors.h"
#include "core/model/spec_json.h"

namespace embank {
namespace {

struct ShardRead {
  const ServedShard* shard = nullptr;
  RoutedIds share;
  const ReadResult* result = nullptr;
};

// All are queued before any is waited for, so that a GPU takes them in one trip.
void read_shards(const std::vector<ShardRead>& reads, ReadKind kind, Writes writes) {
  std::optional<Error> failure = failure_of([&] {
    for (const auto& [shard, share, result] : reads) {
      kind == ReadKind::contains
          ? shard->rows->contains({share.selection()}, result->present.data())
          : shard->rows->read({share.selection()}, {result->rows.rows.data(), {}, writes});
    }
  });
  for (const ShardRead& read : reads) {
    if (std::optional<Error> own = wait_for(*read.shard->rows)) failure = std::move(own);
  }
  if (failure) throw Error(*failure);
  for (const auto& [shard, share, result] : reads) {
    if (!shard->overlay) continue;
    kind == ReadKind::contains
        ? shard->overlay->patch_presence(share.selection(), result->present.data())
        : shard->overlay->patch_rows(share.selection(), result->rows.rows.data());
  }
}

TableInfo describe_served(const ServedTable& table, bool with_usage) {
  TableInfo info = table.info;
  for (const ServedShard& shard : table.shards) {
    if (with_usage) info.shards.push_back(shard.usage);
  }
  return info;
}

}  // namespace

void answer(const ServedVersion& served, const Describe& request, Description& reply) {
  for (const std::string& name : request.tables) {
    reply.tables.push_back(describe_served(served.table(name), request.usage));
  }
  if (!request.everything) return;
  reply.tables.clear();
  for (const ServedTable& table : served.tables) {
    reply.tables.push_back(describe_served(table, request.usage));
  }
  if (!served.dense) return;
  reply.dense = served.dense->parameters;
  reply.dense_steps = served.dense->steps;
}

void answer(const ServedVersion& served, const Read& request, ReadReply& reply) {
  reply.oldest_version = served.lineage.version;
  reply.parts.reserve(request.parts.size());
  // By the shard's number, so that no two threads meet in a store.
  std::vector<std::vector<ShardRead>> lanes;
  std::uint64_t budget = request.max_reply_bytes;
  for (const ReadPart& part : request.parts) {
    const ServedTable& table = served.table(part.table.name, part.table.id);
    const std::size_t count = part.ids.size();
    check_vocabulary(table.info.spec, part.ids);
    charge_reply(request, table.row_spec, count, budget);
    ReadResult& result = reply.parts.emplace_back();
    if (request.kind == ReadKind::contains) {
      result.present = Array<std::uint8_t>::uninitialized(count);
    } else {
      result.rows = allocate_rows(table.row_spec, count, false);
    }
    std::vector<RoutedIds> shares =
        route(part.ids, static_cast<std::uint32_t>(table.shards.size()));
    lanes.resize(std::max(lanes.size(), shares.size()));
    for (std::size_t shard = 0; shard < shares.size(); ++shard) {
      if (shares[shard].ids.empty()) continue;
      lanes[shard].push_back({&table.shards[shard], std::move(shares[shard]), &result});
    }
  }
  const std::uint64_t bytes = request.max_reply_bytes - budget;
  parallel_for(lanes.size(), bytes, [&](std::size_t lane) {
    read_shards(lanes[lane], request.kind, writes_for(bytes));
  });
}

void answer(const ServedVersion& served, const ReadDense& request, DenseReply& reply) {
  if (!served.dense) {
    throw Error(ErrorKind::not_found,
                concat("there are no dense parameters in checkpoint ", printable(served.name),
                       ", which this follower serves"));
  }
  reply.changed = !request.since || served.dense->changed_at > *request.since;
  if (reply.changed) reply.tensors = served.dense_values;
}

// Rows keep their places from version to version, so a place is a cursor.
void answer(const ServedVersion& served, const Scan& request, ScanReply& reply) {
  constexpr std::size_t kPageBytes = std::size_t{1} << 20;
  const ServedTable& table = served.table(request.table.name, request.table.id);
  const TableSpec& spec = table.row_spec;
  check_shard(table.info.spec, request.shard);
  if (request.cursor != 0 && request.cursor >> 32 != table.scan_tag) {
    throw Error(ErrorKind::unavailable,
                concat("table ", quote(spec.name),
                       ": the follower loaded it anew during the scan: scan again"));
  }
  RowStore& store = *table.shards[request.shard].rows;
  const std::size_t cursor = static_cast<std::uint32_t>(request.cursor);
  const std::size_t end =
      request.cursor == 0 ? store.row_indices() : std::min(cursor, store.row_indices());
  const std::size_t count = std::min(end, kPageBytes / (sizeof(Id) + spec.dim * sizeof(float)));
  const auto ids = Array<Id>::uninitialized(count);
  std::size_t found = 0;
  reply.rows = allocate_rows(spec, count, false);
  reply.rows.ids = ids;
  reply.cursor = end > count ? std::uint64_t{table.scan_tag} << 32 | (end - count) : 0;
  store.scan(end - count, count, {}, {ids.data(), columns_of(reply.rows), &found});
  finish_work(store);
  keep_first(reply.rows, found);
}

void answer(const ServedVersion& served, const Change& request, ChangeReply& reply) {
  const auto* const create = request.as<CreateTable>();
  if (create == nullptr) {
    throw invalid_argument("this node is a read-only follower: send changes to the trainer");
  }
  const TableSpec wanted = normalized(create->spec);
  const ServedTable* const table = served.find(wanted.name);
  if (table == nullptr) {
    throw table_error(wanted.name, "it is not in checkpoint ", printable(served.name),
                      ", and a read-only follower cannot create it");
  }
  check_same_table(table->info.spec, wanted);
  reply.version = served.lineage.version;
  reply.table = std::make_shared<TableInfo>(table->info);
}

}  // namespace embank
