// Admission, expiry and the cap, for rows on any device. docs/retention.md has the rules.
//
// Time is the table's clock, which counts its steps. Every decision depends on the changes to one
// partition alone, so the layout cannot matter. No result depends on when an expired row is freed.
#pragma once

#include <vector>

#include "storage/rows/row_store.h"

namespace embank {

// Ids that have no row yet, with the clock when each was first counted.
struct PendingIds {
  std::vector<Id> ids;
  std::vector<std::uint64_t> since;
  std::vector<std::uint32_t> counts;
};

// What a checkpoint needs beside a page of rows. It is filled before the call returns.
struct Ages {
  std::uint64_t clock = 0;                // Set by the caller, to the checkpoint's clock.
  std::vector<std::uint64_t> last_steps;  // One for each row of the page.
  PendingIds pending;
  std::vector<Id> expired;  // Expired rows, not yet freed, that an earlier checkpoint may hold.

  std::size_t bytes() const {
    return sizeof(Id) * (last_steps.size() + 3 * pending.ids.size() + expired.size());
  }
};

// What a change would add, if it were applied now.
struct Forecast {
  std::size_t absent = 0;  // Ids with no row. Other pushes could get them all admitted first.
  Growth peak;
  Growth lasting;  // After its evictions.
};

// The rules of a store that with_retention() made. Its owner puts each change between begin() and
// finish(), and passes the ids of each change and each read to drop_expired() first.
class Retention {
 public:
  // Called just before ids are evicted or expire. `outdated` has those that a checkpoint may hold.
  using EvictionListener =
      std::function<void(const Array<const Id>& ids, std::span<const Id> outdated)>;

  virtual void set_listener(EvictionListener listener) = 0;

  virtual std::uint64_t clock() const = 0;

  // The clock will be at this value after the change.
  virtual void begin(std::uint64_t clock) = 0;
  // Evicts what is over the limits, and frees a bounded number of expired rows.
  virtual void finish() = 0;

  virtual void drop_expired(std::span<const Id> ids) = 0;
  // Looks at up to that many rows, and frees the expired ones. False if none was due.
  virtual bool sweep(std::size_t most) = 0;

  // The batch's ids must be distinct.
  virtual Forecast forecast(const Batch& batch, ChangeKind kind) const = 0;

  // An assign to a draft, whose new rows were last touched at `last_steps`, indexed by position. If
  // the batch has counts, its new ids become pending instead, and `in` is not used.
  virtual void assign_aged(const Batch& batch, Columns<const float> in,
                           const std::uint64_t* last_steps) = 0;

  // These fill a new store, which needs room for the ids, and then resume() must be called.
  // `last_steps` and `pending` are indexed by position. Null `last_steps` means the current clock.
  virtual void load_rows(Selection batch, Columns<const float> in,
                         const std::uint64_t* last_steps) = 0;
  virtual void load_pending(Selection batch, const PendingIds& pending) = 0;
  virtual void resume(std::uint64_t clock) = 0;

  // The rest is for a table that is altered or merged into, where rules and values change apart.

  // The wrapped store, which holds the values of the rows and knows nothing of the rules.
  virtual const std::shared_ptr<RowStore>& values() const = 0;
  // Wraps another. Rows that only it has must then be named to load_ages() or touch().
  virtual void set_values(std::shared_ptr<RowStore> values) = 0;
  // What reserve(), load_rows() and assign() do, but not to values().
  virtual void reserve_ids(std::size_t more) = 0;
  virtual void load_ages(Selection batch, const std::uint64_t* last_steps) = 0;
  virtual void touch(std::span<const Id> ids) = 0;
  // Takes the rules of another spec, and keeps the ages and the counts that still apply. The store
  // can then be loaded into and removed from, until resume(). Sweep first, or expired rows return.
  virtual void reopen(const TableSpec& spec) = 0;

 protected:
  ~Retention() = default;
};

// Makes room for saved rows, with their slots, and puts them into a new store of either kind.
void load_rows(RowStore& store, Selection batch, const Rows& rows, const std::uint64_t* last_steps);

inline bool is_in_vocabulary(const TableSpec& spec, Id id) {
  return !spec.vocabulary_size ||
         (id >= 0 && static_cast<std::uint64_t>(id) < *spec.vocabulary_size);
}

// What a pending id's count becomes under another spec, or 0 if it is dropped. If it has reached a
// lower admit_after, the id's next push admits it.
std::uint32_t count_under(const TableSpec& spec, Id id, std::uint32_t count);

// The store that holds the values of `store`'s rows: the one that it wraps, or itself.
inline std::shared_ptr<RowStore> values_of(const std::shared_ptr<RowStore>& store) {
  return store->retention() != nullptr ? store->retention()->values() : store;
}

// Wraps `rows`, which must be empty, and keeps its own index in host memory. The result takes no
// batch on a GPU, except in a read of a table without expiry.
std::unique_ptr<RowStore> with_retention(const TableSpec& spec, std::unique_ptr<RowStore> rows);

}  // namespace embank
