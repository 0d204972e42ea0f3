#include "actors/commit/change_plan.h"

#include <set>

#include "core/specs/spec_json.h"
#include "core/specs/spec_rules.h"

namespace embank {
namespace {

// Leaves room to count on from any version or step that a client sets.
constexpr std::uint64_t kLargestCount = std::uint64_t{1} << 62;

void check_step(const Touch& touch, const Optimizer& optimizer) {
  try {
    if (touch.step.lr) check_lr(optimizer, *touch.step.lr);
    if (touch.step.hyperparameters) check(*touch.step.hyperparameters, optimizer);
  } catch (const OptionError& error) {
    throw invalid_argument(describe_table(touch.table), ": ", error.what());
  }
}

Piece matrices_of(const TablePart& part, ChangeKind kind, const TableSpec& spec) {
  check_values(spec, kind, part);
  Piece piece{.values = part.values, .counts = part.counts, .last_steps = part.last_steps};
  for (const SlotValues& slot : part.slots) {
    if (kind != ChangeKind::assign) throw table_error(spec.name, "only an assign takes slots");
    piece.slots.at(check_slot(spec, slot, part.ids.size())) = slot.values;
  }
  return piece;
}

// Finds a table's index among the touches, or gives their count if it is new. The first few are
// searched in place, so that a usual push allocates nothing here.
class TouchIndex {
 public:
  explicit TouchIndex(const std::vector<Touch>& touches) : touches_(touches) {}

  std::size_t find(TableId table) {
    constexpr std::size_t kMostSearched = 64;
    std::size_t i = 0;
    for (; i < std::min(touches_.size(), kMostSearched); ++i) {
      if (touches_[i].table.id == table) return i;
    }
    return i < kMostSearched ? i : later_.try_emplace(table, touches_.size()).first->second;
  }

 private:
  const std::vector<Touch>& touches_;
  std::map<TableId, std::size_t> later_;
};

void plan_tables(ChangePlan& plan, const Change& change, const Catalog& catalog,
                 const StoreSettings& settings) {
  std::vector<Touch>& touches = plan.proposal.touches;
  touches.reserve(change.tables().size() + 1);
  TouchIndex touch_of(touches);
  std::map<std::pair<TableId, std::uint32_t>, std::vector<Piece>> pieces;
  for (const TablePart& part : change.tables()) {
    const TableInfo& table = change.kind() == ChangeKind::assign
                                 ? catalog.draft_or_table(part.table).info
                                 : catalog.entry(part.table.name, part.table.id).info;
    const std::size_t known = touch_of.find(table.id);
    if (known == touches.size())
      check_step(touches.emplace_back(Touch{table.ref(), part.step}), table.spec.optimizer);
    const StepOptions& step = touches[known].step;
    if (step.lr != part.step.lr || step.base_version != part.step.base_version) {
      throw table_error(table.spec.name, "its parts differ in lr or base version");
    }
    if (const auto option = first_difference(step.hyperparameters, part.step.hyperparameters,
                                             table.spec.optimizer)) {
      throw table_error(table.spec.name, "its parts differ in ", *option);
    }
    if (change.portion == Portion::commit_request) continue;
    if (part.ids.size() > kMaxBatchIds) throw table_error(table.spec.name, "too many ids");
    if (!part.device) check_vocabulary(table.spec, part.ids);
    if (!part.last_steps.empty() && !catalog.drafts().contains(table.id))
      throw table_error(table.spec.name, "only a draft takes last steps");

    Piece piece = matrices_of(part, change.kind(), table.spec);
    if (part.device) {
      piece.routed = {part.ids};
      piece.device = part.device->arrays;
      if (!part.ids.empty()) pieces[{table.id, part.device->shard}].push_back(piece);
      continue;
    }
    std::vector<RoutedIds> shares =
        settings.cluster.route_to_shards(settings.node, part.ids, table.spec);
    for (std::uint32_t shard = 0; shard < shares.size(); ++shard) {
      if (shares[shard].ids.empty()) continue;
      piece.routed = std::move(shares[shard]);
      pieces[{table.id, shard}].push_back(piece);
    }
  }
  const auto* const push = change.as<PushGradients>();
  const bool is_checked = push != nullptr && push->gradients_checked;
  for (auto& [owner, own_pieces] : pieces) {
    plan.shard_parts.push_back(
        {owner.first,
         owner.second,
         {plan.proposal.ticket, change.kind(), std::move(own_pieces), is_checked}});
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

using Tensors = std::vector<const DensePart*>;

// Gives the first part of each tensor. A tensor's parts must follow one another without a gap.
Tensors dense_tensors(std::span<const DensePart> parts) {
  Tensors tensors;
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

void plan_dense(ChangePlan& plan, const Change& change, const Catalog& catalog,
                const StoreSettings& settings) {
  Proposal& proposal = plan.proposal;
  const auto* const init = change.as<InitDense>();
  const Optimizer& optimizer =
      init != nullptr ? init->optimizer : catalog.dense_entry().info.spec.optimizer;
  const bool is_commit_request = change.portion == Portion::commit_request;
  if (is_commit_request && change.kind() != ChangeKind::push) {
    for (const DensePart& tensor : change.dense()) {
      check_name("dense parameter", tensor.name);
      element_count(tensor.name, tensor.shape);
      proposal.dense.push_back({tensor.name, tensor.shape});
    }
  }
  for (const DensePart* tensor : is_commit_request ? Tensors() : dense_tensors(change.dense())) {
    if (settings.cluster.holder_of_dense(tensor->name) != settings.node) {
      throw dense_error(tensor->name, "it belongs to another node");
    }
    if (change.kind() == ChangeKind::push) {
      check_dense_gradient(*tensor, catalog);
    } else if (tensor->rows) {
      throw dense_error(tensor->name, "only a push can address single rows");
    } else {
      proposal.dense.push_back({tensor->name, tensor->shape});
    }
  }
  if (const auto* const push = change.as<PushGradients>()) {
    check_step(proposal.touches.emplace_back(Touch{{"", kDenseTable}, push->dense_step}),
               optimizer);
  }
  if (is_commit_request) return;
  const std::span<const DensePart> parts = change.dense();
  plan.dense_part = {proposal.ticket, change.kind(), {parts.begin(), parts.end()}, optimizer};
}

void fill_plan(ChangePlan& plan, const Change& change, const Catalog& catalog,
               const StoreSettings& settings) {
  Proposal& proposal = plan.proposal;
  if (change.refusal) throw Error(*change.refusal);
  const std::uint64_t bytes = payload_bytes(change);
  check_push_size(bytes, settings);
  if (change.portion == Portion::commit_request && bytes > 0) {
    throw invalid_argument("an outline has no ids or numbers");
  }
  plan_tables(plan, change, catalog, settings);
  if (const auto* const push = change.as<PushGradients>()) {
    proposal.rank = push->rank;
    proposal.round = push->round;
    if (!push->dense.empty()) plan_dense(plan, change, catalog, settings);
  } else if (const auto* const create = change.as<CreateTable>()) {
    CreateTable own = *create;
    own.spec = normalized(create->spec);
    own.placement.shards = default_shards(own.placement, settings);
    proposal.operation = std::make_shared<Operation>(std::move(own));
  } else if (changes_tables(change.kind())) {
    proposal.operation = std::make_shared<Operation>(change.operation);
  } else if (const auto* const init = change.as<InitDense>()) {
    if (init->min_version > kLargestCount) throw invalid_argument("version must be at most 2^62");
    proposal.operation =
        std::make_shared<Operation>(InitDense{{}, init->optimizer, init->min_version});
    plan_dense(plan, change, catalog, settings);
  } else if (change.as<AssignDense>() != nullptr) {
    plan_dense(plan, change, catalog, settings);
  } else if (proposal.touches.size() != 1) {
    throw invalid_argument("an assign or a remove takes exactly one table");
  } else if (const auto* const assign = change.as<AssignRows>()) {
    if (assign->steps > kLargestCount) {
      throw table_error(proposal.touches[0].table.name, "steps must be at most 2^62");
    }
    proposal.steps = assign->steps;
    proposal.digest = digest_of_assign(change);
  }
}

constexpr std::uint64_t kShardsForEachTable = 16;
constexpr std::size_t kMostDenseParameters = 65536;

template <class... Pieces>
Error no_room(const Pieces&... pieces) {
  return {ErrorKind::out_of_capacity, concat(pieces...)};
}

std::optional<Error> too_many_tables(const CreateTable& create, const Catalog& catalog,
                                     std::uint64_t max_tables) {
  const TableSpec& spec = create.spec;
  if (!create.is_draft && catalog.find(spec.name) != nullptr) return std::nullopt;
  const char* const remedy = ": drop a table, or raise max_tables under [limits]";
  if (catalog.table_count() >= max_tables) {
    return no_room("table ", quote(spec.name), ": the store has ", catalog.table_count(),
                   " tables, and max_tables is ", max_tables, remedy);
  }
  // Shards are limited too, because each is an actor even while it has no rows.
  const std::uint64_t shards =
      catalog.shard_count() + spec.shards.value_or(create.placement.shards);
  const std::uint64_t most = std::max<std::uint64_t>(kShardsForEachTable * max_tables, kMaxShards);
  if (shards <= most) return std::nullopt;
  return no_room("table ", quote(spec.name), ": a node would have ", shards,
                 " shards, and max_tables allows ", most, remedy);
}

std::optional<Error> too_much_dense(const Proposal& proposal, const Catalog& catalog,
                                    const StoreSettings& settings) {
  const Catalog::Dense none;
  const auto& stored = (catalog.has_dense() ? catalog.dense() : none).shapes;
  std::size_t count = 0;
  double numbers = 0;
  const auto add = [&](const std::string& name, const Shape& shape) {
    ++count;
    numbers += static_cast<double>(element_count(name, shape));
  };
  for (const auto& [name, shape] : proposal.dense) {
    if (!stored.contains(name)) add(name, shape);
  }
  if (count == 0) return std::nullopt;
  for (const auto& [name, shape] : stored) add(name, shape);
  if (count > kMostDenseParameters) {
    return no_room("a store has at most ", kMostDenseParameters, " dense parameters");
  }
  if (numbers * sizeof(float) / settings.cluster.size() <= static_cast<double>(settings.memory)) {
    return std::nullopt;
  }
  return no_room("the dense parameters would be larger than the node's memory of ",
                 format_bytes(settings.memory));
}

}  // namespace

// A GPU gets one shard, because more would only compete for it.
std::uint32_t default_shards(const Placement& placement, const StoreSettings& settings) {
  const std::vector<Device>& devices = placement.devices;
  if (settings.shards_given) return settings.shards;
  const auto count = static_cast<std::uint32_t>(devices.size());
  const bool has_cpu = std::count(devices.begin(), devices.end(), kCpu) > 0;
  return has_cpu ? std::max(settings.shards, count) : count;
}

void ChangePlan::mark_committed() {
  for (ShardPart& part : shard_parts) part.task.is_committed = true;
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
  const Proposal bare{.ticket = ticket, .id = change.id, .kind = change.kind()};
  ChangePlan plan{bare};
  if (auto refusal = failure_of([&] { fill_plan(plan, change, catalog, settings); })) {
    plan = {bare};
    plan.proposal.refusal = std::move(refusal);
  }
  return plan;
}

std::optional<Error> exceeded_limit(const Proposal& proposal, const Catalog& catalog,
                                    const StoreSettings& settings) {
  if (const auto* const create = std::get_if<CreateTable>(proposal.operation.get())) {
    return too_many_tables(*create, catalog, settings.max_tables);
  }
  const bool adds_dense = proposal.kind == ChangeKind::assign_dense ||
                          (proposal.kind == ChangeKind::init_dense && !catalog.has_dense());
  return adds_dense ? too_much_dense(proposal, catalog, settings) : std::nullopt;
}

void check_tickets(const Change& commit_request, const StoreSettings& settings) {
  if (commit_request.kind() == ChangeKind::push) return;
  std::set<NodeNumber> nodes;
  for (const PartTicket& part : commit_request.parts) {
    if (!nodes.insert(part.node).second) throw invalid_argument("an outline has one ticket a node");
  }
  if (commit_request.kind() != ChangeKind::init_dense &&
      commit_request.kind() != ChangeKind::assign_dense)
    return;
  for (const DensePart& tensor : commit_request.dense()) {
    if (nodes.contains(settings.cluster.holder_of_dense(tensor.name))) continue;
    throw dense_error(tensor.name, "the outline has no ticket of the node that owns it");
  }
}

Proposal proposal_of(const std::optional<Change>& commit_request, const Catalog& catalog,
                     const StoreSettings& settings,
                     const std::function<Placement(TableSpec&)>& place) {
  if (!commit_request) return {};
  Change request = *commit_request;
  if (auto* const create = request.as<CreateTable>()) create->placement = place(create->spec);
  Proposal proposal = plan_change(0, request, catalog, settings).proposal;
  if (proposal.refusal) throw invalid_argument(proposal.refusal->what());
  return proposal;
}

std::vector<Rewrite> rewrites_of(const Proposal& proposal, const Catalog& catalog) {
  std::vector<Rewrite> rewrites;
  if (!proposal.operation || !changes_tables(proposal.kind)) return rewrites;
  TablePlan plan;
  // A change that the sequencer will refuse rewrites nothing.
  failure_of([&] { plan = plan_table_change(*proposal.operation, proposal.id, catalog); });
  for (TablePlan::Heir& heir : plan.heirs) {
    if (!heir.is_rewrite) continue;
    Rewrite& rewrite = rewrites.emplace_back();
    rewrite.from = catalog.find(heir.entry.info.spec.name)->info;
    rewrite.to = std::move(heir.entry.info);
    rewrite.restarts_slots = heir.restarts_slots;
    if (heir.merged_draft != 0) rewrite.draft = catalog.drafts().at(heir.merged_draft).info;
  }
  return rewrites;
}

}  // namespace embank
