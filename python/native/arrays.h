// Arrays cross between numpy and C++ by reference. The Python side has made them contiguous.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include <optional>
#include <vector>

#include "embank/array.h"

namespace embank::python {

namespace nb = nanobind;

template <class T>
using Numpy = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

// An array on a GPU, which arrives through DLPack.
template <class T>
using Cuda = nb::ndarray<T, nb::c_contig, nb::device::cuda>;

template <class T, class Device>
std::span<T> span_of(const nb::ndarray<T, nb::c_contig, Device>& array) {
  return {array.data(), array.size()};
}

template <class T, class Device>
std::optional<std::span<T>> span_of(
    const std::optional<nb::ndarray<T, nb::c_contig, Device>>& array) {
  return array ? std::optional(span_of(*array)) : std::nullopt;
}

// Wraps the array for numpy without a copy. Python may write to it, so nothing else may use it.
template <class T>
nb::object to_numpy(const Array<T>& array, const std::vector<std::size_t>& shape) {
  using Value = std::remove_const_t<T>;
  const auto* const kept =
      new Array<T>(array.empty() ? Array<T>(Array<Value>::uninitialized(1)) : array);
  const nb::capsule owner(kept, [](void* gone) noexcept { delete static_cast<Array<T>*>(gone); });
  return nb::ndarray<nb::numpy, Value>(const_cast<Value*>(kept->data()), shape.size(), shape.data(),
                                       owner)
      .cast();
}

}  // namespace embank::python
