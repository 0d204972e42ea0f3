#include "storage/retention/retention.h"

#include <utility>

#include "base/assert.h"
#include "storage/retention/eviction_queue.h"
#include "storage/retention/expiry_wheel.h"

namespace embank {
namespace {

// A change looks at this many due rows, and two more for each of its ids. So the sweep keeps up,
// and costs a step little even if a whole table expires at once.
constexpr std::size_t kLeastSweep = 1024;

class RetainingStore final : public RowStore, private Retention {
 public:
  RetainingStore(const TableSpec& spec, std::unique_ptr<RowStore> rows) : rows_(std::move(rows)) {
    set_rules(spec);
  }

  Retention* retention() override { return this; }
  bool works_in_background() const override { return rows_->works_in_background(); }
  void when_done(Until until, Done done) override { rows_->when_done(until, std::move(done)); }

  void usage(ShardUsage& out) const override {
    const auto inner = std::make_shared<ShardUsage>();
    rows_->usage(*inner);
    keep_until_done(inner);
    const std::size_t expired = wheel_ ? wheel_->count_expired(clock_) : 0;
    out = {row_count_ - expired, inner->bytes + entries_.bytes() + queue_bytes(), inner->device,
           entries_.size() - row_count_, turnover_};
    out.turnover.expirations += expired;
  }

  Footprint footprint(Growth more) const override {
    const Footprint inner = rows_->footprint(more);
    const Footprint own = entries_.footprint(more.rows + more.pending);
    return {inner.used + own.used + queue_bytes(), inner.held + own.held + queue_bytes()};
  }

  void reserve(std::size_t more) override {
    rows_->reserve(more);
    entries_.reserve(more);
  }

  void read(const Batch& batch, Columns<float> out) const override { rows_->read(batch, out); }

  void pool(const Batch& batch, const BagLayout& bags, float* out) const override {
    rows_->pool(batch, bags, out);
  }

  void contains(const Batch& batch, std::uint8_t* out) const override {
    rows_->contains(batch, out);
  }

  void update(const Batch& batch, const float* grads, const UpdateRule& rule) override {
    sweep_due_ += 2 * batch.size();
    if (admit_after_ > 1) pending_queue_->expect_changes(batch.size());
    if (row_queue_) row_queue_->expect_changes(batch.size());
    if (!rows_->works_in_background()) return update_on_host(batch, grads, rule);
    const auto ids = Array<Id>::uninitialized(batch.size());
    const auto positions = Array<std::uint32_t>::uninitialized(batch.size());
    std::size_t count = 0;
    admit(batch, 0, batch.size(), [&](std::size_t i, const RetentionIndex::Entry&) {
      ids[count] = batch.ids[i];
      positions[count++] = static_cast<std::uint32_t>(batch.position(i));
    });
    rows_->update({{{ids.data(), count}, positions.data()}}, grads, rule);
    keep_until_done(std::pair(ids, positions));
  }

  void assign(Selection batch, Columns<const float> in) override {
    touch(batch.ids);
    rows_->assign(batch, in);
  }

  void remove(std::span<const Id> ids) override {
    entries_.for_each(ids, [&](std::size_t, RowIndex row_index) {
      if (row_index != kNoRowIndex && !entries_[row_index].is_free()) erase(row_index);
    });
    rows_->remove(ids);
  }

  std::size_t row_index_end() const override { return entries_.row_index_end(); }

  void set_generation(Generation generation) override { generation_ = generation; }

  void scan(std::size_t first, std::size_t count, Generations wanted,
            const Page& out) const override {
    *out.found = 0;
    for (std::size_t row_index = first; row_index < first + count; ++row_index) {
      if (!entries_[row_index].is_free()) add_to_page(entries_[row_index], wanted, out);
    }
    rows_->read({{{out.ids, *out.found}}}, out.columns);
  }

  void select(const Batch& batch, std::size_t first_row_index, Generations wanted,
              const Page& out) const override {
    *out.found = 0;
    entries_.for_each(batch.ids, [&](std::size_t, RowIndex row_index) {
      if (row_index != kNoRowIndex && row_index >= first_row_index)
        add_to_page(entries_[row_index], wanted, out);
    });
    rows_->read({{{out.ids, *out.found}}}, out.columns);
  }

 private:
  void set_listener(EvictionListener listener) override { listener_ = std::move(listener); }

  std::uint64_t clock() const override { return clock_; }

  void begin(std::uint64_t clock) override {
    EMBANK_ASSERT(!is_loading_);
    next_clock_ = clock;
  }

  void finish() override {
    clock_ = next_clock_;
    // An expired row is older than any other, so it never keeps one from staying.
    std::vector<RowIndex> victims;
    if (row_queue_) row_queue_->take_excess(victims);
    pending_queue_->take_excess(victims);
    evict(victims);
    sweep(kLeastSweep + std::exchange(sweep_due_, 0));
  }

  void drop_expired(std::span<const Id> ids) override {
    if (!wheel_ || !wheel_->is_due(clock_)) return;
    std::vector<RowIndex> victims;
    entries_.for_each(ids, [&](std::size_t, RowIndex row_index) {
      if (row_index != kNoRowIndex && has_expired(entries_[row_index], clock_))
        victims.push_back(row_index);
    });
    std::ranges::sort(victims);
    victims.erase(std::unique(victims.begin(), victims.end()), victims.end());
    evict(victims);
  }

  bool sweep(std::size_t most) override {
    if (!wheel_ || !wheel_->is_due(clock_)) return false;
    std::vector<RowIndex> victims;
    wheel_->take_expired(clock_, most, victims);
    evict(victims);
    return true;
  }

  Forecast forecast(const Batch& batch, ChangeKind kind) const override {
    std::size_t absent = 0;
    std::vector<Id> rows;
    std::vector<Id> pending;
    entries_.for_each(batch.ids, [&](std::size_t i, RowIndex row_index) {
      if (row_index != kNoRowIndex && entries_[row_index].is_row()) return;
      ++absent;
      if (kind == ChangeKind::assign || is_admitted(row_index, batch.count(i))) {
        rows.push_back(batch.ids[i]);
      } else if (row_index == kNoRowIndex) {
        pending.push_back(batch.ids[i]);
      }
    });
    return {absent, Growth{rows.size(), pending.size()},
            Growth{row_queue_ ? row_queue_->count_lasting(rows) : rows.size(),
                   pending_queue_->count_lasting(pending)}};
  }

  void assign_aged(const Batch& batch, Columns<const float> in,
                   const std::uint64_t* last_steps) override {
    const bool are_pending = batch.counts != nullptr;
    pending_queue_->expect_any_order();
    if (row_queue_) row_queue_->expect_any_order();
    entries_.for_each(batch.ids, [&](std::size_t i, RowIndex row_index) {
      if (row_index == kNoRowIndex) row_index = entries_.find(batch.ids[i]);
      const std::uint64_t step = std::min(last_steps[batch.position(i)], next_clock_);
      if (are_pending) {
        if (row_index == kNoRowIndex) add_pending(batch.ids[i], step, batch.count(i));
      } else if (row_index != kNoRowIndex && entries_[row_index].is_row()) {
        touch_row(row_index);
      } else {
        add_row(batch.ids[i], row_index, step);
      }
    });
    if (are_pending) return;
    // A row may have taken the index of one that left, which the wheel still has under a later
    // step.
    if (wheel_ && turnover_.evictions + turnover_.expirations > 0) wheel_->list_again();
    sweep_due_ += 2 * batch.size();
    rows_->assign(batch, in);
  }

  void load_rows(Selection batch, Columns<const float> in,
                 const std::uint64_t* last_steps) override {
    load_ages(batch, last_steps);
    rows_->assign(batch, in);
  }

  void load_ages(Selection batch, const std::uint64_t* last_steps) override {
    load(batch, [&](std::size_t position) {
      return std::pair(last_steps != nullptr ? last_steps[position] : ~std::uint64_t{0}, 0U);
    });
  }

  void load_pending(Selection batch, const PendingIds& pending) override {
    load(batch, [&](std::size_t at) { return std::pair(pending.since[at], pending.counts[at]); });
    rows_->remove(batch.ids);
  }

  template <class StepAndCount>
  void load(Selection batch, StepAndCount of) {
    is_loading_ = true;
    entries_.for_each(batch.ids, [&](std::size_t i, RowIndex row_index) {
      if (row_index == kNoRowIndex) row_index = entries_.find(batch.ids[i]);
      RetentionIndex::Entry& entry =
          entries_[row_index != kNoRowIndex ? row_index : entries_.add(batch.ids[i], generation_)];
      const auto [step, count] = of(batch.position(i));
      entry.set(step, count, generation_);
    });
  }

  void resume(std::uint64_t clock) override {
    is_loading_ = false;
    clock_ = next_clock_ = clock;
    for (RowIndex row_index = 0; row_index < entries_.row_index_end(); ++row_index) {
      RetentionIndex::Entry& entry = entries_[row_index];
      if (entry.is_free()) continue;
      entry.step = std::min(entry.step, clock);
      row_count_ += entry.is_row() ? 1 : 0;
      entry.is_row() ? enqueue_new_row(row_index) : pending_queue_->add(row_index, true);
    }
    pending_queue_->sort();
    if (row_queue_) row_queue_->sort();
  }

  const std::shared_ptr<RowStore>& values() const override { return rows_; }

  void set_values(std::shared_ptr<RowStore> values) override {
    rows_ = std::move(values);
    rows_->set_generation(0);
    for (RowIndex row_index = 0; row_index < entries_.row_index_end(); ++row_index) {
      if (entries_[row_index].is_row()) entries_[row_index].number = kNoRowIndex;
    }
  }

  void reserve_ids(std::size_t more) override { entries_.reserve(more); }

  void touch(std::span<const Id> ids) override {
    entries_.for_each(ids, [&](std::size_t i, RowIndex row_index) {
      // A duplicate may have added the id since it was looked up.
      if (row_index == kNoRowIndex) row_index = entries_.find(ids[i]);
      row_index != kNoRowIndex&& entries_[row_index].is_row()
          ? touch_row(row_index)
          : add_row(ids[i], row_index, next_clock_);
    });
    sweep_due_ += 2 * ids.size();
  }

  void reopen(const TableSpec& spec) override {
    set_rules(spec);
    is_loading_ = true;
    row_count_ = 0;
    for (RowIndex row_index = 0; row_index < entries_.row_index_end(); ++row_index) {
      RetentionIndex::Entry& entry = entries_[row_index];
      entry.is_on_wheel = 0;
      if (entry.is_free() || entry.is_row()) continue;
      entry.number = count_under(spec, entry.id, entry.number);
      if (entry.number == 0) entries_.erase(row_index);
    }
  }

  void set_rules(const TableSpec& spec) {
    admit_after_ = spec.admit_after;
    pending_queue_.emplace(entries_, spec.max_pending, partition_bits(spec));
    row_queue_.reset();
    wheel_.reset();
    if (spec.max_rows) row_queue_.emplace(entries_, *spec.max_rows, partition_bits(spec));
    if (spec.ttl_steps) wheel_.emplace(entries_, *spec.ttl_steps);
  }

  std::size_t queue_bytes() const {
    return pending_queue_->bytes() + (row_queue_ ? row_queue_->bytes() : 0);
  }

  template <class Kept>
  void keep_until_done(Kept kept) const {
    if (rows_->works_in_background()) rows_->when_done(Until::finished, [kept](auto&&) {});
  }

  bool has_expired(const RetentionIndex::Entry& entry, std::uint64_t clock) const {
    return wheel_ && wheel_->has_expired(entry, clock);
  }

  // For an id that has no row.
  bool is_admitted(RowIndex row_index, std::uint64_t more) const {
    return (row_index == kNoRowIndex ? 0 : entries_[row_index].number) + more >= admit_after_;
  }

  // Records a slice of a push in the index, and calls take(i, entry) for its ids that have rows.
  template <class Take>
  void admit(const Batch& batch, std::size_t first, std::size_t count, Take take) {
    entries_.for_each(batch.ids.subspan(first, count), [&](std::size_t nth, RowIndex row_index) {
      const std::size_t i = first + nth;
      if (row_index != kNoRowIndex && entries_[row_index].is_row()) {
        take(i, touch_row(row_index));
      } else if (is_admitted(row_index, batch.count(i))) {
        take(i, add_row(batch.ids[i], row_index, next_clock_));
      } else {
        add_count(batch.ids[i], row_index, batch.count(i));
      }
    });
  }

  // An entry remembers where its row lies in `rows_`, so that an id is looked up only once.
  void update_on_host(const Batch& batch, const float* grads, const UpdateRule& rule) {
    constexpr std::size_t kAtOnce = IdIndex::kMaxBatch;
    std::array<Id, kAtOnce> ids;
    std::array<std::uint32_t, kAtOnce> positions;
    std::array<RowIndex, kAtOnce> row_indices;
    std::array<RetentionIndex::Entry*, kAtOnce> entries;
    for (std::size_t first = 0; first < batch.size(); first += kAtOnce) {
      std::size_t count = 0;
      admit(batch, first, std::min(kAtOnce, batch.size() - first),
            [&](std::size_t i, RetentionIndex::Entry& entry) {
              ids[count] = batch.ids[i];
              positions[count] = static_cast<std::uint32_t>(batch.position(i));
              row_indices[count] = entry.number;
              entries[count++] = &entry;
            });
      Batch admitted{{{ids.data(), count}, positions.data()}};
      admitted.row_indices = row_indices.data();
      rows_->update(admitted, grads, rule);
      for (std::size_t i = 0; i < count; ++i) entries[i]->number = row_indices[i];
    }
  }

  void add_count(Id id, RowIndex row_index, std::uint32_t more) {
    if (row_index != kNoRowIndex) {
      RetentionIndex::Entry& entry = entries_[row_index];
      return entry.set(entry.step, entry.number + more, generation_);
    }
    add_pending(id, next_clock_, more);
  }

  void add_pending(Id id, std::uint64_t since, std::uint32_t count) {
    const RowIndex row_index = entries_.add(id, generation_);
    entries_[row_index].set(since, count, generation_);
    pending_queue_->add(row_index, true);
  }

  RetentionIndex::Entry& add_row(Id id, RowIndex row_index, std::uint64_t step) {
    if (row_index == kNoRowIndex) {
      row_index = entries_.add(id, generation_);
    } else {
      pending_queue_->forget(id);
    }
    RetentionIndex::Entry& entry = entries_[row_index];
    ++entry.revision;
    entry.set(step, 0, generation_);
    ++row_count_;
    ++turnover_.admissions;
    enqueue_new_row(row_index);
    return entry;
  }

  RetentionIndex::Entry& touch_row(RowIndex row_index) {
    RetentionIndex::Entry& entry = entries_[row_index];
    entry.changed = generation_;
    const bool has_moved = std::exchange(entry.step, next_clock_) != next_clock_;
    if (row_queue_ && has_moved) row_queue_->add(row_index, false);
    return entry;
  }

  void enqueue_new_row(RowIndex row_index) {
    if (row_queue_) row_queue_->add(row_index, true);
    if (wheel_) wheel_->add(row_index);
  }

  void erase(RowIndex row_index) {
    const RetentionIndex::Entry& entry = entries_[row_index];
    if (!is_loading_) {
      if (!entry.is_row()) pending_queue_->forget(entry.id);
      if (entry.is_row() && row_queue_) row_queue_->forget(entry.id);
      row_count_ -= entry.is_row() ? 1 : 0;
    }
    entries_.erase(row_index);
  }

  void evict(std::span<const RowIndex> row_indices) {
    if (row_indices.empty()) return;
    // The ids of rows fill this from the front, and pending ids from the back.
    const auto ids = Array<Id>::uninitialized(row_indices.size());
    std::size_t rows = 0;
    std::size_t pending = 0;
    std::vector<Id> outdated;
    for (const RowIndex row_index : row_indices) {
      const RetentionIndex::Entry& entry = entries_[row_index];
      ids[entry.is_row() ? rows++ : row_indices.size() - ++pending] = entry.id;
      if (entry.born != generation_) outdated.push_back(entry.id);
      if (entry.is_row())
        ++(has_expired(entry, clock_) ? turnover_.expirations : turnover_.evictions);
    }
    if (listener_) listener_(ids, outdated);
    entries_.for_each(ids, [&](std::size_t, RowIndex row_index) { erase(row_index); });
    rows_->remove({ids.data(), rows});
    keep_until_done(ids);
  }

  void add_to_page(const RetentionIndex::Entry& entry, Generations wanted, const Page& out) const {
    Ages* const ages = out.ages;
    if (entry.changed > wanted.newest) return;
    if (has_expired(entry, ages != nullptr ? ages->clock : clock_)) {
      if (ages != nullptr && entry.born <= wanted.after) ages->expired.push_back(entry.id);
      return;
    }
    if (generation_ != 0 && !wanted.include(entry.changed)) return;
    if (entry.is_row()) {
      out.ids[(*out.found)++] = entry.id;
      if (ages != nullptr) ages->last_steps.push_back(entry.step);
    } else if (ages != nullptr) {
      ages->pending.ids.push_back(entry.id);
      ages->pending.since.push_back(entry.step);
      ages->pending.counts.push_back(entry.number);
    }
  }

  std::shared_ptr<RowStore> rows_;
  std::uint32_t admit_after_ = 1;
  RetentionIndex entries_;
  std::optional<EvictionQueue> pending_queue_;  // Always set.
  std::optional<EvictionQueue> row_queue_;
  std::optional<ExpiryWheel> wheel_;
  EvictionListener listener_;
  std::size_t row_count_ = 0;  // With those that have expired and are not freed yet.
  std::uint64_t clock_ = 0;
  std::uint64_t next_clock_ = 0;
  std::size_t sweep_due_ = 0;
  Generation generation_ = 0;
  bool is_loading_ = false;  // While it is set, no entry is queued or counted.
  Turnover turnover_;
};

}  // namespace

void load_rows(RowStore& store, Selection batch, const Rows& rows,
               const std::uint64_t* last_steps) {
  const Columns<const float> in = as_input(columns_of(rows));
  store.reserve(batch.size());
  Retention* const retention = store.retention();
  retention != nullptr ? retention->load_rows(batch, in, last_steps) : store.assign(batch, in);
}

std::uint32_t count_under(const TableSpec& spec, Id id, std::uint32_t count) {
  return is_in_vocabulary(spec, id) ? std::min(count, spec.admit_after - 1) : 0;
}

std::unique_ptr<RowStore> with_retention(const TableSpec& spec, std::unique_ptr<RowStore> rows) {
  return std::make_unique<RetainingStore>(spec, std::move(rows));
}

}  // namespace embank
