#pragma once

#include "core/kernels/accelerator.h"
#include "storage/rows/row_store.h"

namespace embank::testing {

// A kind of RowStore, with a way by which batches reach it. All arrays here are on the host, and
// each call has finished when it returns.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string name() const = 0;
  virtual std::unique_ptr<RowStore> make(const TableSpec& spec) const = 0;

  // Sums the duplicates, reserves room and updates.
  virtual void push(RowStore& store, std::uint32_t dim, const std::vector<DeviceFeature>& features,
                    const UpdateRule& rule) const = 0;
  // Into feature.out.
  virtual void pull(RowStore& store, std::uint32_t dim, const DeviceFeature& feature) const = 0;
};

// Each program that runs the suite has its own.
const std::vector<std::shared_ptr<Backend>>& backends();

inline std::size_t rows_of(const DeviceFeature& feature) {
  return feature.bags ? feature.bags->offsets.size() - 1 : feature.ids.size();
}

// Waits for the store's work, and throws its failure.
inline void finish(RowStore& store, RowStore::Until until = RowStore::Until::finished) {
  if (const std::optional<Error> failure = wait_for(store, until)) throw Error(*failure);
}

// With the defaults that a stored spec has.
inline TableSpec spec_of(std::uint32_t dim, const Optimizer& optimizer = {},
                         const Initializer& initializer = Initializer::truncated_normal(),
                         DType dtype = DType::float32) {
  return {"t", dim, optimizer, initializer, 12345, dtype};
}

}  // namespace embank::testing
