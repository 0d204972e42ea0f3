#pragma once

#include <algorithm>
#include <functional>
#include <future>
#include <memory>

#include "base/lent_memory.h"
#include "core/kernels/matrix_kernels.h"
#include "core/kernels/row_kernels.h"
#include "core/model/row_index.h"
#include "core/requests/requests.h"

namespace embank {

// The ids of a call. Row i of a batch is row batch.position(i) of each matrix.
struct Batch : Selection {
  // Set if the ids and matrices lie on a GPU. Such a batch has no `positions`.
  std::optional<OnDevice> device;
  // Set if the arrays of a read are lent, for a store that uses them in the background.
  std::shared_ptr<LentMemory> lent;
  // For admission: how often each row of the gradients was pushed. Null means once.
  const std::uint32_t* counts = nullptr;
  // For an update of a store on the host: where each id's row is, or kNoRowIndex if the caller does
  // not know. That spares lookups, and the store fills in the rest.
  RowIndex* row_indices = nullptr;

  std::uint32_t count(std::size_t i) const { return counts != nullptr ? counts[position(i)] : 1; }
};

struct Growth {
  std::size_t rows = 0;
  std::size_t pending = 0;
};

// Host memory in bytes. `held` also counts removed rows, whose memory stays until it is reused.
struct Footprint {
  std::uint64_t used = 0;
  std::uint64_t held = 0;

  Footprint operator+(Footprint other) const { return {used + other.used, held + other.held}; }
};

class Retention;
struct Ages;

// The rows and slots of one shard. Used by one thread at a time.
//
// Calls take effect in order. A store that works in the background only queues them: their arrays
// must then stay, and their results are not there, until when_done() says so.
//
// Only reserve() and pool() can run out of memory. Only read(), pool(), select() and update() of a
// store on a GPU take a batch that lies on one.
class RowStore {
 public:
  virtual ~RowStore() = default;

  virtual bool works_in_background() const = 0;

  // `queued` is enough for a read on a GPU: the caller's stream then waits for the rows.
  enum class Until : std::uint8_t { queued, finished };
  using Done = std::function<void(std::optional<Error> failure)>;

  // Calls `done`, on any thread, when all earlier calls are that far. It must be quick.
  virtual void when_done(Until until, Done done) = 0;

  virtual void usage(ShardUsage& out) const = 0;

  // The memory that the store would take after that much growth.
  virtual Footprint footprint(Growth /*more*/) const { return {}; }

  // Null unless ids come and go by the rules of the table's spec.
  virtual Retention* retention() { return nullptr; }

  // Makes room for `more` rows beyond those stored. Throws Error or std::bad_alloc, and then
  // nothing has changed. update() and assign() must have room for every id that is new.
  virtual void reserve(std::size_t more) = 0;

  // Fills the matrices that are given. An id that is not stored reads as its initial values.
  virtual void read(const Batch& batch, Columns<float> out) const = 0;

  // A pooled row for each bag. All arrays must lie on the store's own device.
  virtual void pool(const Batch& batch, const BagLayout& bags, float* out) const = 0;

  virtual void contains(const Batch& batch, std::uint8_t* out) const = 0;

  // One optimizer step on distinct ids. An id that is not stored starts from its initial values.
  virtual void update(const Batch& batch, const float* grads, const UpdateRule& rule) = 0;

  // Slots that are not given start afresh. The last duplicate wins.
  virtual void assign(Selection batch, Columns<const float> in) = 0;

  virtual void remove(std::span<const Id> ids) = 0;

  // Every row's index is below this number. A row keeps its index for as long as it is stored.
  virtual std::size_t row_index_end() const = 0;

  // Where scan() and select() put their results. It needs room for every row that may be found.
  struct Page {
    Id* ids = nullptr;
    Columns<float> columns;
    std::size_t* found = nullptr;
    Ages* ages = nullptr;  // For a checkpoint of a store with retention.
  };

  // From now on, a row that is added or changed gets this generation, which is at least 1. A store
  // that had none gives it to all its rows. With 0, it need no longer tell generations apart.
  virtual void set_generation(Generation generation) = 0;

  // Finds the rows of these generations among `count` row indices from `first` on.
  virtual void scan(std::size_t first, std::size_t count, Generations wanted,
                    const Page& out) const = 0;

  // Finds those of some distinct ids whose rows are of these generations, at that index or beyond.
  virtual void select(const Batch& batch, std::size_t first_row_index, Generations wanted,
                      const Page& out) const = 0;

  // Makes room to bring every record into the format of `spec`, which has the same dim, and to add
  // `more` rows afterwards. Returns the function that does so in place and cannot fail, or none if
  // the rows must be copied to another store. No row may be added before it is called.
  //
  // Rows are rounded as by assign(). The first `kept_slots` stay, and the others start afresh.
  using Reformat = std::function<void()>;
  virtual Reformat prepare_reformat(const TableSpec& /*spec*/, std::size_t /*kept_slots*/,
                                    std::size_t /*more*/) {
    return nullptr;
  }

  // For a store whose rows are being moved out: it may free all that scan() does not need from
  // that row index on. No other call is allowed afterwards.
  virtual void release_before(std::size_t /*row_index*/) {}
};

// Blocks until the store is that far, and returns its failure. An actor uses when_done() instead.
inline std::optional<Error> wait_for(RowStore& store,
                                     RowStore::Until until = RowStore::Until::finished) {
  if (!store.works_in_background()) return std::nullopt;
  const auto reply = std::make_shared<std::promise<std::optional<Error>>>();
  auto future = reply->get_future();
  store.when_done(until, [reply](std::optional<Error> failure) { reply->set_value(failure); });
  return future.get();
}

// Blocks until the store has finished all earlier calls, and throws its failure.
inline void finish_work(RowStore& store) {
  if (const std::optional<Error> failure = wait_for(store)) throw Error(*failure);
}

inline Columns<float> columns_of(const Rows& rows) {
  Columns<float> columns{rows.rows.data()};
  for (std::size_t slot = 0; slot < rows.slots.size(); ++slot) {
    columns.slots.at(slot) = rows.slots[slot].values.data();
  }
  return columns;
}

// The same matrices to be read, without the slots from `slots` on.
inline Columns<const float> as_input(Columns<float> columns, std::size_t slots = kMaxSlots) {
  Columns<const float> in{columns.rows};
  std::copy_n(columns.slots.begin(), slots, in.slots.begin());
  return in;
}

// Scans up to `most` row indices from `first` on, waits for the store, and gives the ids that it
// found, of any generation. `out.found` need not be set.
std::span<Id> scan_now(RowStore& store, std::size_t first, std::size_t most, RowStore::Page out);

// Throws unless the table can store these rows, and train on from the slots that are given.
void check_assigned(const TableSpec& spec, Selection batch, Columns<const float> in);

// A store in host memory. The spec must have its defaults filled in.
std::unique_ptr<RowStore> make_host_row_store(const TableSpec& spec);

}  // namespace embank
