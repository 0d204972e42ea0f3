#pragma once

#include <memory>

#include "core/requests.h"
#include "core/row_kernels.h"

namespace embank {

// The rows and slots of one shard. Used by one thread at a time.
//
// Only reserve() and scan() can fail. Row i of a batch is row batch.position(i) of each matrix.
class RowStore {
 public:
  virtual ~RowStore() = default;

  virtual ShardUsage usage() const = 0;

  // Makes room for `more` rows beyond those stored. Throws Error or std::bad_alloc, and then
  // nothing has changed. update() and assign() must have room for every id that they are given.
  virtual void reserve(std::size_t more) = 0;

  // Fills the matrices that are given. An id that is not stored reads as its initial values.
  virtual void read(Selection batch, Columns<float> out) const = 0;

  virtual void contains(Selection batch, std::uint8_t* out) const = 0;

  // One optimizer step on distinct ids. An id that is not stored starts from its initial values.
  virtual void update(Selection batch, const float* grads, const UpdateRule& rule) = 0;

  // Slots that are not given start afresh. The last duplicate wins.
  virtual void assign(Selection batch, Columns<const float> in) = 0;

  virtual void remove(std::span<const Id> ids) = 0;

  struct Page {
    Array<Id> ids;
    std::uint64_t cursor = 0;
  };

  // At most `limit` stored ids. Start with cursor 0, and go on until it is 0 again. An id that is
  // stored throughout comes exactly once, whatever changes in between.
  virtual Page scan(std::uint64_t cursor, std::size_t limit) const = 0;
};

inline Columns<float> columns_of(const Rows& rows) {
  Columns<float> columns{rows.rows.data()};
  for (std::size_t slot = 0; slot < rows.slots.size(); ++slot) {
    columns.slots.at(slot) = rows.slots[slot].values.data();
  }
  return columns;
}

// A store in host memory. The spec must have its defaults filled in.
std::unique_ptr<RowStore> make_host_row_store(const TableSpec& spec);

}  // namespace embank
