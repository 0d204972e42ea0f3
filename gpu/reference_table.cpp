#include "gpu/reference_table.h"

#include "core/kernels/arithmetic/scalar_lanes.h"
#include "core/kernels/specialize.h"

namespace embank::gpu {
namespace {

#include "core/kernels/arithmetic/functions-inl.h"

#include "core/kernels/arithmetic/dtypes-inl.h"
#include "core/kernels/arithmetic/optimizers-inl.h"
#include "core/kernels/arithmetic/pooling-inl.h"
#include "core/kernels/arithmetic/random-inl.h"

using L = ScalarLanes;

// As a row of this dtype would hold it: the nearest value, or with `noise` a stochastic one.
float rounded(float value, DType dtype, std::optional<std::uint32_t> noise = std::nullopt) {
  with_dtype(dtype, [&](auto type) {
    using Type = Codec<type()>;
    value = Type::template widen<L>(noise ? Type::template stochastic<L>(value, *noise)
                                          : Type::template nearest<L>(value));
  });
  return value;
}

float mean_square(const std::vector<float>& values) {
  std::array<float, kSquareSums> sums{};
  for (std::size_t i = 0; i < values.size(); ++i) sums.at(i % kSquareSums) += values[i] * values[i];
  for (std::size_t half = kSquareSums / 2; half > 0; half /= 2) {
    for (std::size_t i = 0; i < half; ++i) sums.at(i) += sums.at(i + half);
  }
  return sums[0] / static_cast<float>(values.size());
}

}  // namespace

ReferenceTable::ReferenceTable(const TableSpec& spec)
    : format_(row_format(spec)), seed_(spec.seed.value()) {}

ReferenceTable::Record ReferenceTable::initial(Id id) const {
  const auto value = [&](const InitialRule& rule, std::uint32_t column) {
    return initial_value<L>(rule, derive_key(rule.key, static_cast<std::uint64_t>(id)), column);
  };
  Record record;
  for (std::uint32_t column = 0; column < format_.dim; ++column) {
    record.row.push_back(rounded(value(format_.initial_row, column), format_.dtype));
  }
  for (std::uint32_t i = 0; i < format_.slots * format_.slot_width; ++i) {
    record.slots.push_back(
        value(format_.initial_slots.at(i / format_.slot_width), i % format_.slot_width));
  }
  return record;
}

ReferenceTable::Record ReferenceTable::record(Id id) const {
  const auto stored = records_.find(id);
  return stored != records_.end() ? stored->second : initial(id);
}

std::vector<float> ReferenceTable::read(std::span<const Id> ids) const {
  std::vector<float> rows;
  for (const Id id : ids) {
    const std::vector<float> row = record(id).row;
    rows.insert(rows.end(), row.begin(), row.end());
  }
  return rows;
}

std::vector<float> ReferenceTable::read_slot(std::span<const Id> ids, std::size_t slot) const {
  std::vector<float> values;
  for (const Id id : ids) {
    const std::vector<float> slots = record(id).slots;
    const float* const first = slots.data() + slot * format_.slot_width;
    values.insert(values.end(), first, first + format_.slot_width);
  }
  return values;
}

std::vector<float> ReferenceTable::pool(std::span<const Id> ids, const BagLayout& bags) const {
  const std::size_t dim = format_.dim;
  const std::vector<float> rows = read(ids);
  std::vector<float> pooled((bags.offsets.size() - 1) * dim);
  for (std::size_t i = 0; i < pooled.size(); ++i) {
    const std::int64_t first = bags.offsets[i / dim];
    const std::int64_t end = bags.offsets[i / dim + 1];
    const float divisor = bag_divisor(bags.combiner, bags.weights, first, end);
    if (divisor == 0) continue;
    for (std::int64_t entry = first; entry < end; ++entry) {
      pooled[i] += entry_weight(bags.weights, entry) * rows[entry * dim + i % dim];
    }
    pooled[i] /= divisor;
  }
  return pooled;
}

void ReferenceTable::assign(std::span<const Id> ids, std::span<const float> rows) {
  const float* value = rows.data();
  for (const Id id : ids) {
    Record& record = records_[id] = initial(id);
    for (float& number : record.row) number = rounded(*value++, format_.dtype);
  }
}

void ReferenceTable::push(const std::vector<DeviceFeature>& features, UpdateRule rule) {
  const std::size_t dim = format_.dim;
  std::map<Id, std::vector<std::pair<const float*, float>>> terms;
  for (const auto& [ids, bags, grads, out] : features) {
    for (std::size_t i = 0; !bags && i < ids.size(); ++i) {
      terms[ids[i]].emplace_back(grads + i * dim, 1);
    }
    for (std::size_t bag = 0; bags && bag + 1 < bags->offsets.size(); ++bag) {
      const std::int64_t end = bags->offsets[bag + 1];
      const float divisor = bag_divisor(bags->combiner, bags->weights, bags->offsets[bag], end);
      for (std::int64_t i = bags->offsets[bag]; i < end; ++i) {
        terms[ids[i]].emplace_back(grads + bag * dim, entry_share(bags->weights, i, divisor));
      }
    }
  }
  rule.rounding_key = derive_key(seed_, rule.rounding_key);
  for (const auto& [id, own] : terms) {
    std::vector<float> sum(dim, kEmptySum);
    for (std::size_t column = 0; column < dim; ++column) {
      for (std::size_t first = 0; first < own.size(); first += kRunLength) {
        float run = kEmptySum;
        for (std::size_t i = first; i < std::min(first + kRunLength, own.size()); ++i) {
          run += own[i].second * own[i].first[column];
        }
        sum[column] += run;
      }
    }
    update(id, sum, rule);
  }
}

void ReferenceTable::update(Id id, const std::vector<float>& grad, const UpdateRule& rule) {
  Record& stored = records_[id] = record(id);
  const bool rowwise = rule.formula == UpdateRule::Formula::rowwise_adagrad;
  const float lr = rowwise ? rowwise_lr(rule, stored.slots.data(), mean_square(grad)) : rule.lr;
  const std::uint64_t key = derive_key(rule.rounding_key, static_cast<std::uint64_t>(id));
  for (std::uint32_t column = 0; column < format_.dim; ++column) {
    float& weight = stored.row[column];
    float* const slots = rowwise || stored.slots.empty() ? nullptr : &stored.slots[column];
    with_formula(rule.formula, [&](auto formula) {
      weight = optimizer_step<formula(), L>(rule, lr, weight, grad[column], {slots, format_.dim});
    });
    weight = rounded(weight, format_.dtype, column_bits<L>(key, column));
  }
}

void ReferenceTable::remove(std::span<const Id> ids) {
  for (const Id id : ids) records_.erase(id);
}

}  // namespace embank::gpu
