#include "actors/shard/shard_reads.h"

namespace embank {
namespace {

ReadResult prepare_result(const Read& read, const ReadPart& part, const TableSpec& spec,
                          std::uint64_t& budget) {
  if (part.device) return {{.dim = spec.dim, .rows = part.out}};
  const std::size_t count = part.ids.size();
  if (count > kMaxBatchIds) throw table_error(spec.name, "too many ids");
  check_vocabulary(spec, part.ids);
  charge_reply(read, spec, count, budget);
  if (read.kind == ReadKind::contains)
    return {.present = Array<std::uint8_t>::uninitialized(count)};
  if (part.out.empty()) return {allocate_rows(spec, count, read.kind == ReadKind::retrieve)};
  check_matrix(spec, "out", part.out.size(), count, spec.dim);
  return {{.dim = spec.dim, .rows = part.out}};
}

}  // namespace

ShardReads::ShardReads(const NodeState& node, ShardSet& shards)
    : node_(node), shards_(shards), settings_for_clients_(node.settings) {
  settings_for_clients_.tables.clear();
}

void ShardReads::start(const CallPtr<Describe>& call) {
  call->do_part([&] {
    const Describe& request = call->request;
    Description& reply = call->reply;
    reply.settings = settings_for_clients_;
    for (const std::string& name : request.tables)
      reply.tables.push_back(node_.catalog.entry(name).info);
    if (request.everything) {
      reply.tables.clear();
      for (const TableInfo* table : node_.catalog.tables()) reply.tables.push_back(*table);
    }
    if (request.everything && node_.catalog.has_dense()) {
      for (const auto& [name, shape] : node_.catalog.dense().shapes)
        reply.dense.push_back({name, shape});
      reply.dense_steps = node_.catalog.dense_entry().info.steps;
    }
    if (!request.usage) return;
    for (TableInfo& table : reply.tables) {
      table.shards.resize(table.spec.shards.value());
      for (std::uint32_t shard = 0; shard < table.shards.size(); ++shard) {
        shards_.send_for(*call, table.id, shard, UsageTask{call, &table.shards[shard]});
      }
    }
  });
}

void ShardReads::start(const CallPtr<Read>& call) {
  call->do_part([&] {
    const Read& request = call->request;
    ReadReply& reply = call->reply;
    reply.oldest_version = reply.stamp.version;
    struct Routed {
      TableId table;
      std::uint32_t shard;
      ReadTask task;
    };
    std::vector<Routed> routed;
    // All is checked and allocated first, so that a refused read leaves the caller's arrays alone.
    std::uint64_t budget = request.max_reply_bytes;
    for (std::size_t part = 0; part < request.parts.size(); ++part) {
      const ReadPart& asked = request.parts[part];
      const TableInfo& table = node_.catalog.entry(asked.table.name, asked.table.id).info;
      reply.parts.push_back(prepare_result(request, asked, table.spec, budget));
      if (asked.device && !asked.out.empty()) {
        routed.push_back({table.id, asked.device->shard, ReadTask{call, part, {asked.ids}}});
      }
      if (asked.device || asked.ids.empty()) continue;
      std::vector<RoutedIds> shares =
          node_.settings.cluster.route_to_shards(node_.settings.node, asked.ids, table.spec);
      for (std::uint32_t shard = 0; shard < shares.size(); ++shard) {
        if (shares[shard].ids.empty()) continue;
        routed.push_back({table.id, shard, ReadTask{call, part, std::move(shares[shard])}});
      }
    }
    const Writes writes = writes_for(request.max_reply_bytes - budget);
    for (auto& [table, shard, task] : routed) {
      task.writes = writes;
      shards_.send_for(*call, table, shard, std::move(task));
    }
  });
}

void ShardReads::start(const CallPtr<Scan>& call) {
  call->do_part([&] {
    const Scan& request = call->request;
    const TableInfo& table = node_.catalog.entry(request.table.name, request.table.id).info;
    check_shard(table.spec, request.shard);
    // A member's restart gives its rows new indices within one epoch.
    const bool has_members = !node_.settings.cluster.is_single();
    const auto tag = static_cast<std::uint32_t>(has_members ? node_.incarnation : 0);
    if (has_members && request.cursor != 0 && request.cursor >> 32 != tag) {
      throw Error(ErrorKind::unavailable,
                  concat("table ", quote(table.spec.name), ": ", node_.describe_self(),
                         " was restarted during the scan: scan again"));
    }
    shards_.send_for(*call, table.id, request.shard, ScanTask{call, tag});
  });
}

void ShardReads::start(const CallPtr<ReadDense>& call) {
  call->do_part([&] {
    const Version changed_at = node_.catalog.dense().changed_at;
    call->reply.changed = !call->request.since || changed_at > *call->request.since;
    if (!call->reply.changed) return;
    shards_.send_for(*call, ReadDenseTask{call});
  });
}

}  // namespace embank
