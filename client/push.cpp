#include "client/push.h"

#include "client/feature_groups.h"
#include "client/parallel.h"
#include "core/row_format.h"
#include "core/spec_rules.h"

namespace embank {
namespace {

std::optional<std::size_t> find_not_finite(std::span<const float> values) {
  return find_overflow(values, overflow_threshold(DType::float32));
}

TablePart sum_gradients(const FeatureGroup& group, const std::vector<Gradient>& gradients) {
  const TableSpec& spec = group.spec();
  const Distinct distinct = find_distinct(group.ids);
  const auto values = Array<float>::uninitialized(distinct.ids.size() * spec.dim);
  GradientSums sums{values.data(), spec.dim};
  const std::uint32_t* numbers = distinct.numbers.data();
  for (const std::size_t member : group.members) {
    const auto& [feature, grads] = gradients[member];
    check_matrix(spec, "the gradients", grads.size(), feature.rows(), spec.dim);
    if (feature.offsets) {
      // An empty bag's gradient reaches no sum, so it is checked here.
      if (const auto bad = find_not_finite(grads)) {
        throw table_error(spec.name, "the gradient for bag ", *bad / spec.dim,
                          " is not finite: it has a NaN or infinity");
      }
      add_bag_gradients(sums, numbers, bag_layout(feature, spec), grads.data());
    } else {
      add_gradients(sums, numbers, {feature.ids}, grads.data());
    }
    numbers += feature.ids.size();
  }
  // A NaN or infinity survives any sum, and large gradients can add up to one.
  constexpr double kSurelyFinite = 1e37;
  if (const auto bad = sums.bound < kSurelyFinite ? std::nullopt : find_not_finite(values)) {
    throw gradient_not_finite(spec.name, distinct.ids[*bad / spec.dim]);
  }
  return {group.table.info->ref(), distinct.ids, values};
}

template <class T>
std::optional<T> choose(const PerTable<T>& given, const std::string& table,
                        std::optional<T> otherwise) {
  const auto own = given.tables.find(table);
  if (own != given.tables.end()) return own->second;
  return given.all ? given.all : otherwise;
}

// A value for a table that the push leaves out is unused, but a name that no table has is a slip.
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

Change prepare_push(const Push& push, Session& session, KnownTables& tables,
                    const CallContext& context) {
  std::vector<const Feature*> features;
  features.reserve(push.gradients.size());
  for (const Gradient& gradient : push.gradients) features.push_back(&gradient.feature);
  const GroupedFeatures grouped = group_by_table(features, tables, context);
  check_names(push.lr, tables, context);
  check_names(push.base_version, tables, context);

  Change change{.kind = ChangeKind::push,
                .tables = std::vector<TablePart>(grouped.groups.size()),
                .dense = copy_tensors(push.dense),
                .rank = session.options().rank,
                .gradients_checked = true};
  parallel_for(grouped.groups.size(), grouped.row_bytes, [&](std::size_t i) {
    const FeatureGroup& group = grouped.groups[i];
    const std::string& name = group.spec().name;
    change.tables[i] = sum_gradients(group, push.gradients);
    change.tables[i].step = {choose(push.lr, name, group.table.step.lr),
                             choose(push.base_version, name, group.table.step.base_version)};
  });

  StepOptions& dense = change.dense_step;
  dense.lr = push.lr.dense ? push.lr.dense : push.lr.all;
  dense.base_version = push.base_version.dense ? push.base_version.dense : push.base_version.all;
  if (!dense.base_version) dense.base_version = tables.latest_dense_pull(context.seen.epoch);
  return change;
}

}  // namespace embank
