// The JSON of Store::status and `embank status --json`.
#include "client/session/client_state.h"
#include "core/specs/options.h"
#include "core/specs/spec_json.h"

namespace embank {
namespace {

Json table_json(const TableInfo& table) {
  const ShardUsage total = total_usage(table);
  std::uint64_t fullest = 0;
  Json shards = Json::array();
  for (const ShardUsage& shard : table.shards) {
    fullest = std::max(fullest, shard.rows);
    shards.push_back(
        {{"rows", shard.rows}, {"bytes", shard.bytes}, {"device", device_name(shard.device)}});
  }
  const double balance = total.rows == 0 ? 1.0
                                         : static_cast<double>(fullest * table.shards.size()) /
                                               static_cast<double>(total.rows);
  return {{"dim", table.spec.dim},
          {"rows", total.rows},
          {"bytes", total.bytes},
          {"steps", table.steps},
          {"pending", total.pending},
          {"admissions", total.turnover.admissions},
          {"evictions", total.turnover.evictions},
          {"expirations", total.turnover.expirations},
          {"balance", balance},
          {"partitions", 1U << partition_bits(table.spec)},
          {"shards", shards},
          {"spec", as_json(table.spec)}};
}

Json drafts_json(const std::vector<TableInfo>& drafts) {
  Json all = Json::array();
  for (const TableInfo& draft : drafts) {
    const ShardUsage total = total_usage(draft);
    all.push_back({{"name", draft.spec.name},
                   {"id", draft.id},
                   {"rows", total.rows},
                   {"bytes", total.bytes}});
  }
  return all;
}

bool answered(const NodeStatus& node) {
  return node.shards > 0;
}

Json memory_json(const MemoryStatus& memory) {
  return memory.limit == 0 ? Json() : Json{{"limit", memory.limit}, {"used", memory.used}};
}

Json follower_json(const std::optional<FollowerStatus>& follower) {
  if (!follower) return nullptr;
  return {{"folder", follower->folder},
          {"checkpoint", follower->checkpoint},
          {"newest_version", follower->newest_version},
          {"lag_seconds", follower->lag_seconds},
          {"age_seconds", follower->age_seconds},
          {"problem", follower->problem.empty() ? Json() : Json(follower->problem)}};
}

Json nodes_json(const Description& description) {
  const StoreSettings& settings = description.settings;
  const bool is_alone = description.nodes.empty();
  const NodeStatus own = description.own_status();
  Json nodes = Json::array();
  for (NodeNumber i = 0; i < (is_alone ? 1 : description.nodes.size()); ++i) {
    const NodeStatus& node = is_alone ? own : description.nodes[i];
    nodes.push_back({{"name", is_alone ? settings.node_name : settings.cluster.nodes().at(i).name},
                     {"address", is_alone ? Json() : Json(settings.cluster.nodes().at(i).address)},
                     {"lead", i == settings.cluster.lead()},
                     {"state", node.state_name()},
                     {"problem", node.problem.empty() ? Json() : Json(node.problem)},
                     {"shards", answered(node) ? Json(node.shards) : Json()},
                     {"version", answered(node) ? Json(node.version) : Json()},
                     {"memory", memory_json(node.memory)}});
  }
  return nodes;
}

Json storage_json(const std::optional<StorageStatus>& storage) {
  if (!storage) return nullptr;
  const std::string& error = storage->checkpoint_error;
  return {{"durability", storage->durability},
          {"log_bytes", storage->log_bytes},
          {"checkpoint_dir", storage->checkpoint_dir},
          {"checkpoint_version", or_null(storage->checkpoint_version)},
          {"checkpoint_age_seconds", or_null(storage->checkpoint_age_seconds)},
          {"checkpoint_running", storage->checkpoint_running},
          {"checkpoint_error", error.empty() ? Json() : Json(error)}};
}

}  // namespace

std::string Store::status() const {
  const Description description = client_->run([&](const CallContext& context) {
    return client_->session().call(Describe{.everything = true, .usage = true}, context);
  });
  // The names are distinct, and inserting by name would search all the earlier ones.
  Json::object_t tables;
  tables.reserve(description.tables.size());
  for (const TableInfo& table : description.tables) {
    tables.emplace_back(table.spec.name, table_json(table));
  }
  Json::object_t shapes;
  for (const auto& [name, shape] : description.dense) shapes.emplace_back(name, shape);
  const bool is_known =
      description.nodes.empty() || std::ranges::any_of(description.nodes, answered);
  return to_text(Json{{"version", is_known ? Json(description.stamp.version) : Json()},
                      // As text, because many readers of JSON would round a 64-bit number.
                      {"epoch", concat(std::hex, description.stamp.epoch)},
                      {"nodes", nodes_json(description)},
                      {"training", as_json(description.settings.training)},
                      {"has_rounds", description.settings.training.mode != TrainingMode::async},
                      {"waiting_pushes", description.waiting_pushes},
                      {"limits", {{"max_push_bytes", description.settings.max_push_bytes}}},
                      {"storage", storage_json(description.storage)},
                      {"follower", follower_json(description.follower)},
                      {"tables", tables},
                      {"drafts", drafts_json(description.drafts)},
                      {"dense", {{"steps", description.dense_steps}, {"shapes", shapes}}}},
                 2);
}

}  // namespace embank
