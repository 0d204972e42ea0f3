#pragma once

#include "base/progress.h"
#include "node/serving/slices.h"

namespace embank {

// How a shard at one version differs from the row store beneath it. It lies in host memory, and is
// used by one thread at a time.
class Overlay {
 public:
  explicit Overlay(const TableSpec& spec) : dim_(spec.dim), rows_(make_host_row_store(spec)) {}

  // What set() and remove() would take for that many ids.
  std::uint64_t bytes_to_set(std::size_t ids) const { return bytes_to_add(*rows_, ids); }
  static std::uint64_t bytes_to_remove(std::size_t ids) {
    return ids * (2 * sizeof(Id) + IdIndex::kMostBytesPerId);
  }

  // Each id is given at most once, to one of them.
  void set(Selection batch, const float* rows);
  void remove(std::span<const Id> ids);

  // These correct what was read from the store beneath.
  void patch_rows(Selection batch, float* rows) const;
  void patch_presence(Selection batch, std::uint8_t* present) const;

  // Writes the overlay into a store that has room, holding `reads` for a slice at a time. Patched
  // reads give the same results before, during and after. If it throws, it may be called again.
  void fold_into(RowStore& beneath, FairMutex& reads, Progress& progress) const;

 private:
  // Calls visit(slice, i, is_stored) for each id that the overlay sets or removes.
  template <class Visit>
  void for_each_hit(Selection batch, Visit visit) const;

  std::uint32_t dim_;
  std::unique_ptr<RowStore> rows_;
  std::vector<Id> removed_;
  IdIndex removed_index_;
};

}  // namespace embank
