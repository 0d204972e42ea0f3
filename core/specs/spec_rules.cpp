#include "core/specs/spec_rules.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>

#include "base/checksum.h"
#include "core/kernels/row_format.h"
#include "core/model/errors.h"

namespace embank {
namespace {

// Leaves room in float32 for the sums and multiples that are made of options.
constexpr double kLargestOption = 1e37;

void require(bool holds, const char* option, double value, const char* rule) {
  if (!std::isfinite(value) || std::abs(value) > kLargestOption) {
    throw OptionError({option}, concat("must be a finite float32 number, not ", value));
  }
  if (!holds) throw OptionError({option}, concat("must be ", rule, ", not ", value));
}

void require_finite(const char* option, double value) {
  require(true, option, value, "");
}

void require_not_negative(const char* option, double value) {
  require(value >= 0, option, value, "0 or more");
}

void check_slot_initial(const Optimizer& optimizer) {
  const std::vector<std::string> slots = slot_names(optimizer);
  for (const auto& given : optimizer.slot_initial) {
    const std::string& name = given.first;
    const auto slot = std::find(slots.begin(), slots.end(), name);
    if (slot == slots.end()) {
      throw OptionError({name}, concat("is not a slot of this optimizer, which has ",
                                       slots.empty() ? "none" : join(slots)));
    }
    within(name, [&] { check(given.second); });
    const auto index = static_cast<std::size_t>(slot - slots.begin());
    if (is_second_moment(name) && initial_slot_rule(optimizer, index, 0).lowest < 0) {
      throw OptionError({name}, "must not start below 0, because its root is taken");
    }
  }
}

// With no eps, a zero gradient would divide 0 by 0.
void check_eps(const Optimizer& optimizer, double eps) {
  using Kind = Optimizer::Kind;
  require_not_negative("eps", eps);
  if (optimizer.kind == Kind::sgd || optimizer.kind == Kind::ftrl) return;
  const bool starts_positive =
      optimizer.kind != Kind::adam && initial_slot_rule(optimizer, 0, 0).lowest > 0;
  require(starts_positive || eps >= std::numeric_limits<float>::min(), "eps", eps,
          "above 0 while the squared gradients can sum to 0");
}

std::string described(OptionError::Path path, const std::string& problem) {
  std::erase_if(path, OptionError::is_element);
  return path.empty() ? problem : concat(printable(join(path, ".")), " ", problem);
}

}  // namespace

OptionError::OptionError(Path path, const std::string& problem)
    : Error(ErrorKind::invalid_argument, described(path, problem)),
      path_(std::move(path)),
      problem_(problem) {}

OptionError OptionError::under(const std::string& parent) const {
  Path path{parent};
  path.insert(path.end(), path_.begin(), path_.end());
  return {std::move(path), problem_};
}

void check(const Initializer& initializer) {
  require_finite("value", initializer.value);
  require_finite("low", initializer.low);
  require(initializer.high >= initializer.low, "high", initializer.high, "at least low");
  require_finite("mean", initializer.mean);
  require_not_negative("std", initializer.std);
}

void check_lr(const Optimizer& optimizer, double lr) {
  require_not_negative("lr", lr);
  require(optimizer.kind != Optimizer::Kind::ftrl || lr >= 1e-30, "lr", lr,
          "above 0 for FTRL, which divides by it");
}

void check_numbers(const Hyperparameters& step, const Optimizer& optimizer) {
  require_not_negative("weight_decay", step.weight_decay);
  require_not_negative("momentum", step.momentum);
  if (step.nesterov && step.momentum == 0) {
    throw OptionError({"nesterov"}, "needs a momentum above 0");
  }
  for (const double beta : {step.beta1, step.beta2}) {
    require(beta >= 0 && beta < 1, "betas", beta, "at least 0 and below 1");
  }
  check_eps(optimizer, step.eps);
}

void check(const Optimizer& optimizer) {
  check_lr(optimizer, optimizer.lr);
  require_not_negative("initial_accumulator", optimizer.initial_accumulator);
  require(optimizer.lr_power <= 0, "lr_power", optimizer.lr_power, "0 or less");
  require_not_negative("l1", optimizer.l1);
  require_not_negative("l2", optimizer.l2);
  require_not_negative("l2_shrinkage", optimizer.l2_shrinkage);
  require_not_negative("beta", optimizer.beta);
  within("slot_initial", [&] { check_slot_initial(optimizer); });
  check_numbers(Hyperparameters::of(optimizer), optimizer);
}

std::optional<int> gpu_number(std::string_view device) {
  constexpr std::string_view kPrefix = "cuda:";
  if (!device.starts_with(kPrefix)) return std::nullopt;
  std::uint16_t number = 0;
  const char* const end = device.data() + device.size();
  const auto [stop, problem] = std::from_chars(device.data() + kPrefix.size(), end, number);
  if (problem != std::errc() || stop != end) return std::nullopt;
  return number;
}

void check_device(const std::string& device) {
  if (device == "auto" || device == "cpu" || device == "cuda" || gpu_number(device)) return;
  throw OptionError({}, concat("must be 'auto', 'cpu', 'cuda' or 'cuda:N', not ", quote(device)));
}

Id hash_id(std::string_view text) {
  return static_cast<Id>(checksum(bytes_of(text)));
}

TableSpec with_defaults(TableSpec spec) {
  within("device", [&] { check_device(spec.device); });
  if (!spec.initializer)
    spec.initializer = Initializer::truncated_normal(0, 1 / std::sqrt(spec.dim));
  spec.seed = spec.seed.value_or(static_cast<std::uint64_t>(hash_id(spec.name)));

  const InitialRule rule = row_format(spec).initial_row;
  if (std::max(-rule.lowest, rule.highest) >= overflow_threshold(spec.dtype)) {
    throw OptionError({"initializer"}, "gives values too large for the dtype");
  }
  return spec;
}

void check_name(std::string_view what, std::string_view name) {
  if (name.empty()) throw invalid_argument("a ", what, " needs a name that is not empty");
  if (name.size() > kMaxNameBytes) {
    throw invalid_argument(what, " ", quote(name), ": the name has ", name.size(),
                           " bytes, and may have at most ", kMaxNameBytes);
  }
  if (!is_utf8(name)) throw invalid_argument(what, " ", quote(name), ": the name is not UTF-8");
}

bool is_second_moment(std::string_view slot) {
  return slot == "accumulator" || slot == "v" || slot == "vmax";
}

}  // namespace embank
