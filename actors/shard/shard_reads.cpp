#include "actors/shard/shard_reads.h"

#include "core/requests/reads.h"

namespace embank {

ShardReads::ShardReads(const NodeState& node, ShardSet& shards)
    : node_(node), shards_(shards), settings_for_clients_(node.settings) {
  settings_for_clients_.forget_tables();
}

void ShardReads::start(const CallPtr<Describe>& call) {
  call->do_part([&] {
    const Catalog& catalog = node_.catalog;
    const auto contents = [&] {
      Contents all;
      for (const TableInfo* table : catalog.tables()) all.tables.push_back(table->spec.name);
      if (!catalog.has_dense()) return all;
      for (const auto& [name, shape] : catalog.dense().shapes) all.dense.push_back({name, shape});
      all.dense_steps = catalog.dense_entry().info.steps;
      return all;
    };
    Description& reply = call->reply;
    reply.settings = settings_for_clients_;
    describe(call->request, reply, contents,
             [&](const std::string& name) { return catalog.entry(name).info; });
    if (call->request.everything) {
      for (const auto& each : catalog.drafts()) reply.drafts.push_back(each.second.info);
    }
    if (!call->request.usage) return;
    const auto ask_shards = [&](TableInfo& table) {
      table.shards.resize(table.spec.shards.value());
      for (std::uint32_t shard = 0; shard < table.shards.size(); ++shard) {
        shards_.send_for(*call, table.id, shard, UsageTask{call, &table.shards[shard]});
      }
    };
    std::ranges::for_each(reply.tables, ask_shards);
    std::ranges::for_each(reply.drafts, ask_shards);
  });
}

void ShardReads::start(const CallPtr<Read>& call) {
  call->do_part([&] {
    const Read& request = call->request;
    struct Routed {
      TableId table;
      std::uint32_t shard;
      ReadTask task;
    };
    std::vector<Routed> routed;
    // All is checked and allocated first, so that a refused read leaves the caller's arrays alone.
    ReadAllocator results(request, call->reply);
    for (std::size_t part = 0; part < request.parts.size(); ++part) {
      const ReadPart& asked = request.parts[part];
      const TableInfo& table = node_.catalog.entry(asked.table.name, asked.table.id).info;
      results.add(asked, table.spec);
      if (asked.device && !asked.out.empty()) {
        routed.push_back({table.id, asked.device->shard, ReadTask{call, part, {asked.ids}}});
      }
      if (asked.device || asked.ids.empty()) continue;
      std::vector<RoutedIds> by_shard =
          node_.settings.cluster.route_to_shards(node_.settings.node, asked.ids, table.spec);
      for (std::uint32_t shard = 0; shard < by_shard.size(); ++shard) {
        if (by_shard[shard].ids.empty()) continue;
        routed.push_back({table.id, shard, ReadTask{call, part, std::move(by_shard[shard])}});
      }
    }
    const Writes writes = writes_for(results.bytes());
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
    if (has_members && is_cursor_stale(request, tag)) {
      throw Error(ErrorKind::unavailable,
                  concat("table ", quote(table.spec.name), ": ", node_.describe_self(),
                         " was restarted during the scan: scan again"));
    }
    shards_.send_for(*call, table.id, request.shard, ScanTask{call, tag});
  });
}

void ShardReads::start(const CallPtr<ReadDense>& call) {
  call->do_part([&] {
    call->reply.changed = wants_values(call->request, node_.catalog.dense().changed_at);
    if (call->reply.changed) shards_.send_for(*call, ReadDenseTask{call});
  });
}

}  // namespace embank
