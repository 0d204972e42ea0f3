#include "actors/change_plan.h"

#include <set>

#include "core/spec_json.h"
#include "core/spec_rules.h"

namespace embank {
namespace {

// Leaves room to count on from any version or step that a client sets.
constexpr std::uint64_t kLargestCount = std::uint64_t{1} << 62;

void check_step(const Touch& touch, const Optimizer& optimizer) {
  try {
    if (touch.step.lr) check_lr(optimizer, *touch.step.lr);
  } catch (const OptionError& error) {
    throw invalid_argument(describe_table(touch.table), ": ", error.what());
  }
}

Piece matrices_of(const TablePart& part, ChangeKind kind, const TableSpec& spec) {
  check_matrix(spec, kind == ChangeKind::push ? "the gradients" : "the rows", part.values.size(),
               part.ids.size(), kind == ChangeKind::remove ? 0 : spec.dim);
  Piece piece{.values = part.values};
  for (const SlotValues& slot : part.slots) {
    if (kind != ChangeKind::assign) throw table_error(spec.name, "only an assign takes slots");
    piece.slots.at(check_slot(spec, slot, part.ids.size())) = slot.values;
  }
  return piece;
}

void plan_tables(ChangePlan& plan, const Change& change, const Catalog& catalog) {
  std::vector<Touch>& touches = plan.proposal.touches;
  std::map<TableId, std::size_t> touch_of;
  std::map<std::pair<TableId, std::uint32_t>, std::vector<Piece>> pieces;
  for (const TablePart& part : change.tables) {
    const TableInfo& table = catalog.entry(part.table.name, part.table.id).info;
    const auto [known, first] = touch_of.try_emplace(table.id, touches.size());
    if (first)
      check_step(touches.emplace_back(Touch{table.ref(), part.step}), table.spec.optimizer);
    const StepOptions& step = touches[known->second].step;
    if (step.lr != part.step.lr || step.base_version != part.step.base_version) {
      throw table_error(table.spec.name, "its parts differ in lr or base version");
    }
    if (part.ids.size() > kMaxBatchIds) throw table_error(table.spec.name, "too many ids");
    if (!part.device) check_vocabulary(table.spec, part.ids);

    Piece piece = matrices_of(part, change.kind, table.spec);
    if (part.device) {
      piece.share = {part.ids};
      piece.device = part.device->arrays;
      if (!part.ids.empty()) pieces[{table.id, part.device->shard}].push_back(piece);
      continue;
    }
    std::vector<Share> shares = route(part.ids, table.spec.shards.value());
    for (std::uint32_t shard = 0; shard < shares.size(); ++shard) {
      if (shares[shard].ids.empty()) continue;
      piece.share = std::move(shares[shard]);
      pieces[{table.id, shard}].push_back(piece);
    }
  }
  for (auto& [owner, own_pieces] : pieces) {
    plan.shard_parts.push_back(
        {owner.first,
         owner.second,
         {plan.proposal.ticket, change.kind, std::move(own_pieces), change.gradients_checked}});
  }
}

void check_dense_gradient(const DensePart& part, const Catalog& catalog) {
  const auto stored = catalog.dense().shapes.find(part.name);
  if (stored == catalog.dense().shapes.end()) {
    throw Error(ErrorKind::not_found,
                concat("dense parameter ", quote(part.name), " does not exist"));
  }
  Shape expected = stored->second;
  if (part.rows) {
    if (expected.empty()) throw dense_error(part.name, "a scalar has no rows to address");
    for (const Id row : *part.rows) {
      if (static_cast<std::uint64_t>(row) >= expected[0]) {
        throw dense_error(part.name, "row ", row, " is outside its shape ", format_shape(expected));
      }
    }
    expected[0] = part.rows->size();
  }
  if (part.shape != expected) {
    throw dense_error(part.name, "the gradient has shape ", format_shape(part.shape),
                      ", but needs ", format_shape(expected));
  }
}

// The tensors that these parts make up, whose stretches must follow one another and leave no gap.
std::vector<const DensePart*> dense_tensors(const std::vector<DensePart>& parts) {
  std::vector<const DensePart*> tensors;
  std::set<std::string_view> names;
  for (auto part = parts.begin(); part != parts.end();) {
    const DensePart& first = *tensors.emplace_back(&*part);
    check_name("dense parameter", first.name);
    if (!names.insert(first.name).second) throw dense_error(first.name, "it is given twice");
    std::uint64_t size = 0;
    do {
      if (part->name != first.name || part->offset != size) {
        throw dense_error(part->name, "its parts do not follow one another");
      }
      size += part->values.size();
    } while (++part != parts.end() && part->offset > 0);
    check_tensor_size(first.name, first.shape, size);
  }
  return tensors;
}

void plan_dense(ChangePlan& plan, const Change& change, const Catalog& catalog) {
  Proposal& proposal = plan.proposal;
  const Optimizer& optimizer = change.kind == ChangeKind::init_dense
                                   ? change.dense_optimizer
                                   : catalog.dense_entry().info.spec.optimizer;
  for (const DensePart* tensor : dense_tensors(change.dense)) {
    if (change.kind == ChangeKind::push) {
      check_dense_gradient(*tensor, catalog);
    } else if (tensor->rows) {
      throw dense_error(tensor->name, "only a push can address single rows");
    } else {
      proposal.dense.push_back({tensor->name, tensor->shape});
    }
  }
  if (change.kind == ChangeKind::push) {
    check_step(proposal.touches.emplace_back(Touch{{"", kDenseTable}, change.dense_step}),
               optimizer);
  }
  plan.dense_part = {proposal.ticket, change.kind, change.dense, optimizer};
}

void fill_plan(ChangePlan& plan, const Change& change, const Catalog& catalog,
               const StoreSettings& settings) {
  Proposal& proposal = plan.proposal;
  check_push_size(payload_bytes(change), settings);
  switch (change.kind) {
    case ChangeKind::push:
      proposal.rank = change.rank;
      plan_tables(plan, change, catalog);
      if (!change.dense.empty()) plan_dense(plan, change, catalog);
      return;
    case ChangeKind::assign:
    case ChangeKind::remove:
      plan_tables(plan, change, catalog);
      if (proposal.touches.size() != 1 || !change.dense.empty()) {
        throw invalid_argument("an assign or a remove takes exactly one table");
      }
      if (change.steps > kLargestCount) {
        throw table_error(proposal.touches[0].table.name, "steps must be at most 2^62");
      }
      proposal.steps = change.steps;
      return;
    case ChangeKind::create_table:
      proposal.spec = normalized(change.spec);
      proposal.placement = change.placement.value_or(Placement{{kCpu}});
      proposal.shards_asked = proposal.spec.shards.has_value();
      if (!proposal.spec.shards)
        proposal.spec.shards = default_shards(proposal.placement, settings);
      return;
    case ChangeKind::drop_table:
      proposal.spec.name = change.spec.name;
      return;
    case ChangeKind::init_dense:
      if (change.min_version > kLargestCount)
        throw invalid_argument("version must be at most 2^62");
      proposal.min_version = change.min_version;
      proposal.spec.optimizer = change.dense_optimizer;
      [[fallthrough]];
    case ChangeKind::assign_dense:
      if (!change.tables.empty()) throw invalid_argument("a dense change takes no tables");
      return plan_dense(plan, change, catalog);
  }
}

}  // namespace

// More shards on one GPU would only share it.
std::uint32_t default_shards(const Placement& placement, const StoreSettings& settings) {
  const std::vector<Device>& devices = placement.devices;
  if (settings.shards_given) return settings.shards;
  const auto count = static_cast<std::uint32_t>(devices.size());
  const bool has_cpu = std::count(devices.begin(), devices.end(), kCpu) > 0;
  return has_cpu ? std::max(settings.shards, count) : count;
}

std::vector<ShardName> ChangePlan::shards() const {
  std::vector<ShardName> names;
  names.reserve(shard_parts.size() + 1);
  for (const ShardPart& part : shard_parts) names.emplace_back(part.table, part.shard);
  if (dense_part) names.emplace_back(kDenseTable, 0);
  return names;
}

ChangePlan plan_change(Ticket ticket, const Change& change, const Catalog& catalog,
                       const StoreSettings& settings) {
  const Proposal bare{.ticket = ticket, .id = change.id, .kind = change.kind};
  ChangePlan plan{bare};
  if (auto refusal = failure_of([&] { fill_plan(plan, change, catalog, settings); })) {
    plan = {bare};
    plan.proposal.refusal = std::move(refusal);
  }
  return plan;
}

}  // namespace embank
