// The scalar part of pooling. See scalar_lanes.h.

// `weights` is null for all ones.
EMBANK_HOST_DEVICE float entry_weight(const float* weights, std::int64_t entry) {
  return weights != nullptr ? weights[entry] : 1.0F;
}

// What the weighted sum of entries [first, end) is divided by. If that is 0, the bag reads as zeros
// and passes no gradient on.
EMBANK_HOST_DEVICE float bag_divisor(Combiner combiner, const float* weights, std::int64_t first,
                                     std::int64_t end) {
  if (combiner == Combiner::sum) return 1;
  // In double, so that the squares of float32 weights neither overflow nor vanish.
  auto total = static_cast<double>(weights != nullptr ? 0 : end - first);
  for (std::int64_t i = first; weights != nullptr && i < end; ++i) {
    const double weight = weights[i];
    total += combiner == Combiner::mean ? weight : weight * weight;
  }
  return static_cast<float>(combiner == Combiner::mean ? total : std::sqrt(total));
}

// How much of its bag's gradient an entry takes.
EMBANK_HOST_DEVICE float entry_share(const float* weights, std::int64_t entry, float divisor) {
  return divisor == 0 ? 0 : entry_weight(weights, entry) / divisor;
}

// The start of a sum. Unlike +0, it changes nothing that is added to it, not even a negative zero.
inline constexpr float kEmptySum = -0.0F;
