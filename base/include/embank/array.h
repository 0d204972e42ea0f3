#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>

namespace embank {

// Uninitialised memory. Large blocks are aligned to a page and return to a process-wide pool, so
// that a training loop pays for their page faults once. Throws std::bad_alloc.
std::shared_ptr<std::byte> allocate_bytes(std::size_t size);

// A span that keeps its memory alive. Copies and slices share that memory.
template <class T>
class Array {
 public:
  using value_type = std::remove_const_t<T>;

  Array() = default;

  template <class Owner>
  Array(const std::shared_ptr<Owner>& owner, T* data, std::size_t size)
      : data_(owner, data), size_(size) {}

  // From Array<float> to Array<const float>.
  template <class Mutable, class = std::enable_if_t<std::is_same_v<const Mutable, T>>>
  Array(const Array<Mutable>& other) : data_(other.owner()), size_(other.size()) {}

  static Array uninitialized(std::size_t size) {
    if (size == 0) return {};
    auto bytes = allocate_bytes(size * sizeof(T));
    return {bytes, reinterpret_cast<T*>(bytes.get()), size};
  }

  static Array copy_of(std::span<const value_type> values) {
    auto copy = Array<value_type>::uninitialized(values.size());
    std::copy(values.begin(), values.end(), copy.begin());
    return copy;
  }

  // Owns nothing: the caller keeps `values` alive.
  static Array borrow(std::span<T> values) {
    return {std::shared_ptr<T>(), values.data(), values.size()};
  }

  Array slice(std::size_t first, std::size_t count) const { return {data_, data() + first, count}; }

  T* data() const { return data_.get(); }
  std::size_t size() const { return size_; }
  std::size_t size_bytes() const { return size_ * sizeof(T); }
  bool empty() const { return size_ == 0; }
  T* begin() const { return data(); }
  T* end() const { return data() + size_; }
  T& operator[](std::size_t index) const { return data()[index]; }
  const std::shared_ptr<T>& owner() const { return data_; }

 private:
  std::shared_ptr<T> data_;
  std::size_t size_ = 0;
};

}  // namespace embank
