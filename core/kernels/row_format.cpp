#include "core/kernels/row_format.h"

#include <algorithm>
#include <limits>

#include "core/kernels/hash.h"

namespace embank {
namespace {

InitialRule initial_rule(const Initializer& initializer, std::uint64_t key) {
  using Draw = InitialRule::Draw;
  using Kind = Initializer::Kind;
  const auto rule = [&](Draw draw, double offset, double scale, double lowest, double highest) {
    return InitialRule{draw,
                       static_cast<float>(offset),
                       static_cast<float>(scale),
                       static_cast<float>(lowest),
                       static_cast<float>(highest),
                       key};
  };
  const auto around_mean = [&](Draw draw, double deviations) {
    const double reach = deviations * initializer.std;
    return rule(draw, initializer.mean, initializer.std, initializer.mean - reach,
                initializer.mean + reach);
  };
  const auto constant = [&](double value) { return rule(Draw::none, value, 0, value, value); };
  switch (initializer.kind) {
    case Kind::zeros:
      return constant(0);
    case Kind::ones:
      return constant(1);
    case Kind::constant:
      return constant(initializer.value);
    case Kind::uniform:
      return rule(Draw::uniform, initializer.low, initializer.high - initializer.low,
                  initializer.low, initializer.high);
    case Kind::normal:
      return around_mean(Draw::normal, 6);  // A draw from 24 bits never gets that far.
    case Kind::truncated_normal:
      return around_mean(Draw::truncated_normal, 2);
  }
  return {};
}

}  // namespace

std::vector<std::string> slot_names(const Optimizer& optimizer) {
  switch (optimizer.kind) {
    case Optimizer::Kind::sgd:
      if (optimizer.momentum == 0) return {};
      return {"momentum"};
    case Optimizer::Kind::adagrad:
    case Optimizer::Kind::rowwise_adagrad:
      return {"accumulator"};
    case Optimizer::Kind::adam:
      if (optimizer.amsgrad) return {"m", "v", "vmax"};
      return {"m", "v"};
    case Optimizer::Kind::ftrl:
      return {"accumulator", "linear"};
  }
  return {};
}

std::size_t count_kept_slots(const Optimizer& from, const Optimizer& to) {
  // TensorFlow's momentum holds steps, with the learning rate in them. Torch's holds gradients.
  if (from.kind != to.kind || (from.kind == Optimizer::Kind::sgd && from.flavor != to.flavor))
    return 0;
  return std::min(slot_names(from).size(), slot_names(to).size());
}

std::uint64_t slot_width(const Optimizer& optimizer, std::uint64_t dim) {
  return optimizer.kind == Optimizer::Kind::rowwise_adagrad ? 1 : dim;
}

InitialRule initial_slot_rule(const Optimizer& optimizer, std::size_t slot, std::uint64_t seed) {
  const std::string name = slot_names(optimizer).at(slot);
  auto initializer =
      Initializer::constant(name == "accumulator" ? optimizer.initial_accumulator : 0);
  if (const auto given = optimizer.slot_initial.find(name); given != optimizer.slot_initial.end()) {
    initializer = given->second;
  }
  return initial_rule(initializer, derive_key(seed, 1 + slot));
}

RowFormat row_format(const TableSpec& spec) {
  RowFormat format;
  format.dim = spec.dim;
  format.dtype = spec.dtype;
  format.row_bytes = spec.dtype == DType::float32 ? spec.dim * 4 : (spec.dim + 1) / 2 * 4;
  format.slots = static_cast<std::uint32_t>(slot_names(spec.optimizer).size());
  format.slot_width = static_cast<std::uint32_t>(slot_width(spec.optimizer, spec.dim));
  format.record_bytes = format.row_bytes + format.slots * format.slot_width * 4;
  format.initial_row = initial_rule(spec.initializer.value(), derive_key(spec.seed.value(), 0));
  for (std::size_t slot = 0; slot < format.slots; ++slot) {
    format.initial_slots[slot] = initial_slot_rule(spec.optimizer, slot, spec.seed.value());
  }
  return format;
}

float overflow_threshold(DType dtype) {
  switch (dtype) {
    case DType::float16:
      return 65520.0F;
    case DType::bfloat16:
      return 0x1.ffp127F;
    case DType::float32:
      break;
  }
  return std::numeric_limits<float>::infinity();
}

}  // namespace embank
