#include "client/push.h"

#include "base/parallel.h"
#include "client/gradient_sums.h"
#include "core/specs/spec_rules.h"

namespace embank {
namespace {

template <class T>
std::optional<T> choose(const PerTable<T>& given, const std::string& table,
                        std::optional<T> otherwise) {
  const auto own = given.tables.find(table);
  if (own != given.tables.end()) return own->second;
  return given.all ? given.all : otherwise;
}

// An option may name a table that the push leaves out, but a name that no table has is an error.
template <class T>
void check_names(const PerTable<T>& given, KnownTables& tables, const CallContext& context) {
  for (const auto& entry : given.tables) tables.get(entry.first, context);
}

}  // namespace

std::vector<DensePart> copy_tensors(const std::vector<TensorView>& tensors) {
  std::vector<DensePart> parts;
  for (const TensorView& tensor : tensors) {
    check_name("dense parameter", tensor.name);
    check_tensor_size(tensor.name, tensor.shape, tensor.values.size());
    check_finite_tensor(tensor.name, tensor.values);
    parts.push_back({tensor.name, tensor.shape, 0, Array<const float>::copy_of(tensor.values)});
    if (tensor.rows) parts.back().rows = Array<const Id>::copy_of(*tensor.rows);
  }
  return parts;
}

Change prepare_assign(const TableInfo& table, std::span<const Id> ids, std::span<const float> rows,
                      const std::map<std::string, std::span<const float>>& slots,
                      std::optional<std::uint64_t> steps) {
  check_matrix(table.spec, "the rows", rows.size(), ids.size(), table.spec.dim);
  TablePart part{table.ref(), Array<const Id>::copy_of(ids), Array<const float>::copy_of(rows)};
  for (const auto& [name, values] : slots) {
    part.slots.push_back({name, Array<const float>::copy_of(values)});
    check_slot(table.spec, part.slots.back(), ids.size());
  }
  return {AssignRows{{std::move(part)}, steps, digest_of_rows(ids, rows)}};
}

Change prepare_push(const Push& push, Session& session, KnownTables& tables,
                    const CallContext& context, std::vector<PartSource>* sources) {
  std::vector<const Feature*> features;
  features.reserve(push.gradients.size());
  for (const Gradient& gradient : push.gradients) features.push_back(&gradient.feature);
  const GroupedFeatures grouped = group_by_table(features, tables, context);
  const auto is_newer = [&](const FeatureGroup& group) {
    return group.table.revision > push.revision.value();
  };
  if (push.revision && (std::ranges::any_of(grouped.groups, is_newer) ||
                        std::ranges::any_of(grouped.on_devices, is_newer))) {
    throw TablesChanged();
  }
  check_names(push.lr, tables, context);
  check_names(push.base_version, tables, context);
  for (const auto& entry : push.hyperparameters) tables.get(entry.first, context);

  PushGradients change{.tables = std::vector<TablePart>(grouped.groups.size()),
                       .dense = copy_tensors(push.dense),
                       .rank = session.options().rank,
                       .round = push.round,
                       .gradients_checked = true,
                       .sent_as = session.options().wire_dtype};
  const auto step_of = [&](const FeatureGroup& group) {
    const std::string& name = group.spec().name;
    const auto own = push.hyperparameters.find(name);
    return StepOptions{choose(push.lr, name, group.table.step.lr),
                       choose(push.base_version, name, group.table.step.base_version),
                       own != push.hyperparameters.end()
                           ? std::make_shared<const Hyperparameters>(own->second)
                           : nullptr};
  };
  const auto source_of = [&](const FeatureGroup& group) {
    return PartSource{group.table.info, push.revision || !choose(push.lr, group.spec().name, {})};
  };
  if (sources != nullptr) sources->resize(grouped.groups.size());
  parallel_for(grouped.groups.size(), grouped.row_bytes, [&](std::size_t i) {
    PartSource* const source = sources != nullptr ? &(*sources)[i] : nullptr;
    if (source != nullptr) *source = source_of(grouped.groups[i]);
    change.tables[i] = sum_gradients(grouped.groups[i], push.gradients, session.nodes(),
                                     source != nullptr ? &source->positions : nullptr);
    change.tables[i].step = step_of(grouped.groups[i]);
  });
  for (const DeviceGroups& stream : group_by_stream(grouped, session, context)) {
    // The ranks of a round are merged on the host, and the log is written from there.
    const StoreSettings settings = session.settings();
    const bool may_stay =
        !settings.training.round_for(change.round, change.rank) && !settings.storage.logs_changes();
    std::vector<std::vector<TablePart>> parts = sum_gradients(stream, push.gradients, may_stay);
    for (std::size_t t = 0; t < parts.size(); ++t) {
      for (TablePart& part : parts[t]) {
        change.tables.emplace_back(std::move(part)).step = step_of(*stream.groups[t]);
        if (sources != nullptr) sources->push_back(source_of(*stream.groups[t]));
      }
    }
  }

  if (change.sent_as != DType::float32) {
    parallel_for(change.tables.size(), grouped.row_bytes, [&](std::size_t i) {
      const TablePart& part = change.tables[i];
      check_sendable(part.table.name, "gradient", part.ids, part.values, change.sent_as);
    });
  }

  StepOptions& dense = change.dense_step;
  dense.lr = push.lr.dense ? push.lr.dense : push.lr.all;
  dense.base_version = push.base_version.dense ? push.base_version.dense : push.base_version.all;
  if (!dense.base_version) dense.base_version = tables.latest_dense_pull(context.generation);
  return {std::move(change)};
}

}  // namespace embank
