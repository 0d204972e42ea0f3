// The optimizers. docs/tables.md has the same formulas. See scalar_lanes.h.

// The slots of the lanes being updated: slot k starts `k * stride` numbers after the first.
template <class L>
struct SlotLanes {
  float* first;
  std::size_t stride;

  EMBANK_HOST_DEVICE typename L::Float get(std::size_t slot) const {
    return L::load(first + slot * stride);
  }
  EMBANK_HOST_DEVICE typename L::Float set(std::size_t slot, typename L::Float value) const {
    L::store(value, first + slot * stride);
    return value;
  }
};

// For a row's mean square, column j adds to partial sum j % 16, and then the sums are folded in
// halves. So the order is the same for every width of vector.
inline constexpr unsigned kSquareSums = 16;

// Row-wise Adagrad updates its one slot first. Returns the learning rate of this row.
EMBANK_HOST_DEVICE float rowwise_lr(const UpdateRule& rule, float* accumulator, float mean_square) {
  *accumulator += mean_square;
  return rule.lr / (ScalarLanes::sqrt(*accumulator) + rule.eps);
}

template <class L, class Float = typename L::Float>
EMBANK_HOST_DEVICE Float ftrl_step(const UpdateRule& rule, Float w, Float g, SlotLanes<L> slots) {
  const Float lr = L::number(rule.lr);
  const Float zero = L::number(0);
  const Float before = power<L>(slots.get(0), rule.power);
  const Float after = power<L>(slots.set(0, slots.get(0) + g * g), rule.power);
  const Float shrunk = g + L::number(rule.twice_shrinkage) * w;
  const Float linear = slots.set(1, slots.get(1) + (shrunk - (after - before) / lr * w));
  const Float curvature = (after + L::number(rule.beta)) / lr + L::number(rule.twice_l2);
  const Float result = (clamped<L>(linear, -rule.l1, rule.l1) - linear) / curvature;
  return L::if_less(zero, curvature, result, zero);
}

// Updates the slots in place, and returns the new weights. `row_lr` is rule.lr, or the result of
// rowwise_lr.
template <UpdateRule::Formula kFormula, class L, class Float = typename L::Float>
EMBANK_HOST_DEVICE Float optimizer_step(const UpdateRule& rule, float row_lr, Float w, Float g,
                                        [[maybe_unused]] SlotLanes<L> slots) {
  using Formula = UpdateRule::Formula;
  [[maybe_unused]] const Float lr = L::number(row_lr);
  [[maybe_unused]] const Float eps = L::number(rule.eps);
  [[maybe_unused]] const Float momentum = L::number(rule.momentum);
  if (rule.coupled_decay != 0) g = g + L::number(rule.coupled_decay) * w;
  if (rule.decoupled_decay != 0) w = w - L::number(rule.decoupled_decay) * w;

  if constexpr (kFormula == Formula::sgd || kFormula == Formula::rowwise_adagrad) {
    return w - lr * g;
  } else if constexpr (kFormula == Formula::momentum) {
    const Float velocity = slots.set(0, momentum * slots.get(0) + g);
    return w - lr * (rule.nesterov ? g + momentum * velocity : velocity);
  } else if constexpr (kFormula == Formula::keras_momentum) {
    const Float velocity = slots.set(0, momentum * slots.get(0) - lr * g);
    return w + (rule.nesterov ? momentum * velocity - lr * g : velocity);
  } else if constexpr (kFormula == Formula::adagrad) {
    return w - lr * g / (L::sqrt(slots.set(0, slots.get(0) + g * g)) + eps);
  } else if constexpr (kFormula == Formula::keras_adagrad) {
    return w - lr * g / L::sqrt(slots.set(0, slots.get(0) + g * g) + eps);
  } else if constexpr (kFormula == Formula::ftrl) {
    return ftrl_step<L>(rule, w, g, slots);
  } else {
    // Adam and AMSGrad. The bias correction is part of the rule: see update_rule.cpp.
    const Float m =
        slots.set(0, L::number(rule.beta1) * slots.get(0) + L::number(rule.one_minus_beta1) * g);
    Float v = slots.set(
        1, L::number(rule.beta2) * slots.get(1) + L::number(rule.one_minus_beta2) * (g * g));
    if constexpr (kFormula == Formula::amsgrad) v = slots.set(2, larger<L>(slots.get(2), v));
    return w - lr * m / (L::sqrt(v) + eps);
  }
}
