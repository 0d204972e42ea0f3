// The JSON that the status page polls. The names of tables and nodes are always values, never keys.
#include "core/model/errors.h"
#include "core/specs/options.h"
#include "core/specs/spec_json.h"
#include "node/http/reports.h"

namespace embank {
namespace {

constexpr std::size_t kCheckpointsShown = 10;

Json node_entry(const NodeAddress& address, const NodeStatus& node) {
  const bool answered = node.shards > 0;
  return {{"name", address.name},
          {"address", address.address},
          {"state", node.state_name()},
          {"problem", node.problem},
          {"version", answered ? Json(node.version) : Json()},
          {"memory_used", answered ? Json(node.memory.used) : Json()},
          {"memory_limit", has_limit(node.memory) ? Json(node.memory.limit) : Json()}};
}

Json node_entries(const Description& store, const StoreSettings& settings) {
  Json nodes = Json::array();
  for (std::size_t i = 0; i < store.nodes.size(); ++i) {
    nodes.push_back(node_entry(settings.cluster.nodes().at(i), store.nodes[i]));
  }
  if (nodes.empty()) nodes.push_back(node_entry({settings.node_name, ""}, store.own_status()));
  return nodes;
}

Json table_entry(const TableInfo& table) {
  Json shard_rows = Json::array();
  std::vector<std::string> devices;
  for (const ShardUsage& shard : table.shards) {
    shard_rows.push_back(shard.rows);
    std::string device = device_name(shard.device);
    if (std::ranges::count(devices, device) == 0) devices.push_back(std::move(device));
  }
  const ShardUsage total = total_usage(table);
  return {{"name", table.spec.name},
          {"dim", table.spec.dim},
          {"dtype", name_of(table.spec.dtype)},
          {"optimizer", as_json(table.spec.optimizer)["kind"]},
          {"devices", join(devices)},
          {"steps", table.steps},
          {"rows", total.rows},
          {"bytes", total.bytes},
          {"shard_rows", std::move(shard_rows)}};
}

Json storage_entry(const StorageStatus& storage, StatusSource& source) {
  std::vector<CheckpointInfo> kept;
  const auto failure = failure_of([&] { kept = source.checkpoints(); });
  Json newest = Json::array();
  for (auto each = kept.rbegin(); each != kept.rend() && newest.size() < kCheckpointsShown;
       ++each) {
    newest.push_back({{"version", each->version},
                      {"bytes", each->bytes},
                      {"full", each->full},
                      {"automatic", each->automatic},
                      {"created", each->created}});
  }
  return {{"durability", storage.durability},
          {"log_bytes", storage.log_bytes},
          {"checkpoint_age_seconds", or_null(storage.checkpoint_age_seconds)},
          {"checkpoint_running", storage.checkpoint_running},
          {"checkpoint_error", storage.checkpoint_error},
          {"checkpoint_count", failure ? Json() : Json(kept.size())},
          {"checkpoints", std::move(newest)}};
}

Json follower_entry(const FollowerStatus& follower) {
  return {{"checkpoint", follower.checkpoint},
          {"newest_version", follower.newest_version},
          {"lag_seconds", follower.lag_seconds},
          {"age_seconds", follower.age_seconds},
          {"problem", follower.problem}};
}

Json store_entry(const Description& store, const HttpParts& node) {
  Json tables = Json::array();
  for (const TableInfo& table : store.tables) tables.push_back(table_entry(table));
  std::uint64_t draft_bytes = 0;
  for (const TableInfo& draft : store.drafts) draft_bytes += total_usage(draft).bytes;
  return {{"version", store.stamp.version},
          {"training", as_json(node.settings.training)},
          {"waiting_pushes", store.waiting_pushes},
          {"nodes", node_entries(store, node.settings)},
          {"storage", store.storage ? storage_entry(*store.storage, node.source) : Json()},
          {"follower", store.follower ? follower_entry(*store.follower) : Json()},
          {"draft_bytes", draft_bytes},
          {"tables", std::move(tables)}};
}

}  // namespace

std::string store_json(const HttpParts& node) {
  Json store;
  const auto failure = failure_of([&] { store = store_entry(node.source.whole_store(), node); });
  return to_text(Json{{"node", node.settings.node_name},
                      {"release", EMBANK_VERSION},
                      {"problem", failure ? failure->what() : ""},
                      {"store", std::move(store)}});
}

std::string traffic_json(const Traffic& traffic, double start_time) {
  Json methods = Json::object();
  for (std::size_t i = 0; i < traffic.calls.size(); ++i) {
    const Traffic::Calls& calls = traffic.calls[i];
    methods[Traffic::kMethodNames[i]] = {{"ids", calls.ids.get()},
                                         {"errors", calls.errors.get()},
                                         {"counts", calls.seconds.snapshot()}};
  }
  const std::chrono::duration<double> now = Clock::now().time_since_epoch();
  return to_text(Json{{"start_time", start_time},
                      {"seconds", now.count()},
                      {"bounds", kSecondsBounds},
                      {"methods", std::move(methods)},
                      {"connections", traffic.connections.get()},
                      {"calls_in_progress", traffic.calls_in_progress.get()}});
}

}  // namespace embank
