// What a client does to a batch that lies on a GPU: the counterpart of distinct.h and
// matrix_kernels.h, with the same bits. gpu/ implements it, so that the client needs no CUDA.
#pragma once

#include <functional>

#include "core/kernels/matrix_kernels.h"
#include "core/model/device.h"

namespace embank {

// Every pointer is to the GPU's memory. The sizes have been checked, and the contents have not.
struct DeviceFeature {
  std::span<const Id> ids;
  std::optional<BagLayout> bags;
  const float* grads = nullptr;  // In a push.
  float* out = nullptr;          // In a pull.
};

struct DeviceTable {
  std::uint32_t dim = 0;
  std::optional<std::uint64_t> vocabulary_size;
  std::uint32_t shards = 1;
  std::vector<DeviceFeature> features;
};

// A table's distinct ids, on the GPU, in the order of their shards.
struct DeviceDistinct {
  Array<const Id> ids;
  std::vector<std::size_t> shard_sizes;
  Array<const float> sums;  // Set by sum_gradients.
};

// One call's work on one stream. The host waits a fixed number of times, however many tables there
// are. Any method can throw: out_of_capacity if the GPU's memory is full.
class DeviceBatch {
 public:
  virtual ~DeviceBatch() = default;

  // False for bad offsets or weights, or an id outside a vocabulary. Waits once, if any feature has
  // such things.
  virtual bool is_valid(const std::vector<DeviceTable>& tables) = 0;

  // Checks what is_valid checks, and returns nothing if that fails. Waits once. The calls below
  // refer to these tables.
  virtual std::optional<std::vector<DeviceDistinct>> find_distinct(
      const std::vector<DeviceTable>& tables) = 0;

  // False if a gradient or a sum is not finite. Waits once. The arrays are then complete, and may
  // outlive this object.
  virtual bool sum_gradients(std::vector<DeviceDistinct>& distinct) = 0;

  // Fills each feature's `out` from a row for each distinct id of the table.
  virtual void spread_rows(std::size_t table, const float* rows) = 0;

  // Device memory that lives as long as this object.
  virtual std::span<float> allocate(std::size_t count) = 0;

  // Records an event after the work that the stream has been given so far.
  virtual OnDevice mark() = 0;

  // Both have finished with the host's memory when they return.
  virtual void upload(void* to, const void* from, std::size_t bytes) = 0;
  virtual void download(void* to, const void* from, std::size_t bytes) = 0;

  template <class T>
  Array<const T> on_host(std::span<const T> values) {
    const auto copy = Array<T>::uninitialized(values.size());
    if (!copy.empty()) download(copy.data(), values.data(), values.size_bytes());
    return copy;
  }

  // Arrays that follow one another on the GPU come in one copy.
  template <class T>
  std::vector<Array<const T>> all_on_host(const std::vector<Array<const T>>& arrays) {
    std::vector<Array<const T>> copies;
    for (auto first = arrays.begin(), end = first; first != arrays.end();) {
      std::size_t size = 0;
      while (end != arrays.end() && end->data() == first->data() + size &&
             !end->owner().owner_before(first->owner()) &&
             !first->owner().owner_before(end->owner())) {
        size += end++->size();
      }
      const Array<const T> all = on_host(std::span<const T>(first->data(), size));
      for (std::size_t at = 0; first != end; at += first++->size()) {
        copies.push_back(all.slice(at, first->size()));
      }
    }
    return copies;
  }
};

class Accelerator {
 public:
  virtual ~Accelerator() = default;

  // `keep_waiting` is called now and then during a wait. What it throws ends the call.
  virtual std::unique_ptr<DeviceBatch> begin(DeviceStream stream,
                                             std::function<void()> keep_waiting) const = 0;
};

}  // namespace embank
