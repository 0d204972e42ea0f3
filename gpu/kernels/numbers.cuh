// The CPU's arithmetic, and the loads and stores that feed it.
#pragma once

#include "core/kernels/arithmetic/scalar_lanes.h"
#include "core/kernels/specialize.h"
#include "gpu/kernels/threads.cuh"

namespace embank::gpu {

#include "core/kernels/arithmetic/functions-inl.h"

#include "core/kernels/arithmetic/dtypes-inl.h"
#include "core/kernels/arithmetic/optimizers-inl.h"
#include "core/kernels/arithmetic/pooling-inl.h"
#include "core/kernels/arithmetic/random-inl.h"

// Numbers that move in one instruction: 16 bytes for four floats.
template <class T, unsigned kWidth>
struct alignas(sizeof(T) * kWidth) Pack {
  T at[kWidth];
};

template <unsigned kWidth, class T>
__device__ Pack<T, kWidth> load(const T* from) {
  return *reinterpret_cast<const Pack<T, kWidth>*>(from);
}

template <class T, unsigned kWidth>
__device__ void store(const Pack<T, kWidth>& pack, T* to) {
  *reinterpret_cast<Pack<T, kWidth>*>(to) = pack;
}

// {value(0), value(1), ...}
template <class T, unsigned kWidth, class Value>
__device__ Pack<T, kWidth> make_pack(Value value) {
  Pack<T, kWidth> pack;
#pragma unroll
  for (unsigned i = 0; i < kWidth; ++i) pack.at[i] = static_cast<T>(value(i));
  return pack;
}

template <DType kType>
using Stored = typename Codec<kType>::Stored;

template <DType kType, unsigned kWidth>
__device__ Pack<float, kWidth> widened(const Pack<Stored<kType>, kWidth>& stored) {
  return make_pack<float, kWidth>(
      [&](unsigned i) { return Codec<kType>::template widen<ScalarLanes>(stored.at[i]); });
}

template <DType kType, unsigned kWidth>
__device__ Pack<Stored<kType>, kWidth> narrowed(const Pack<float, kWidth>& values) {
  return make_pack<Stored<kType>, kWidth>(
      [&](unsigned i) { return Codec<kType>::template nearest<ScalarLanes>(values.at[i]); });
}

template <unsigned kWidth>
__device__ Pack<float, kWidth> initial_values(const InitialRule& rule, Id id, unsigned column) {
  const std::uint64_t key = derive_key(rule.key, static_cast<std::uint64_t>(id));
  return make_pack<float, kWidth>(
      [&](unsigned i) { return initial_value<ScalarLanes>(rule, key, column + i); });
}

// Calls body(Constant<the width of a pack>(), the teams) for rows of this many numbers.
template <class Body>
void with_packs(std::size_t width, bool aligned, Body body) {
  const unsigned pack = width % 4 == 0 && aligned ? 4 : 1;
  specialize<1U, 4U>(pack, [&](auto constant) { body(constant, Teams(width / pack)); });
}

template <class... Pointers>
bool are_aligned(Pointers... pointers) {
  return (reinterpret_cast<std::uintptr_t>(pointers) | ...) % 16 == 0;
}

}  // namespace embank::gpu
