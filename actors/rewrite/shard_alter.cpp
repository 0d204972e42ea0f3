#include "actors/rewrite/shard_alter.h"

#include <utility>

namespace embank {
namespace {

Footprint size_of(const RowStore& blank, const TableSpec& spec, Growth content) {
  return blank.footprint(content) + queue_footprint(spec, content.rows);
}

}  // namespace

Growth ShardAlter::count_arriving() const {
  Growth arriving;
  for (const Delivery& each : deliveries_) {
    arriving.rows += each.rows.ids.size();
    arriving.pending += each.pending.ids.size();
  }
  return arriving;
}

// The places of removed rows are rewritten too, so they count as held.
Footprint ShardAlter::growth_in_place(const ShardUsage& now, std::size_t row_indices) const {
  const Growth arriving = count_arriving();
  const std::size_t rows = now.rows - departures_.rows + arriving.rows;
  const auto growth = [&](std::size_t before, std::size_t after) {
    return excess(size_of(*blanks_.to, plan_->to, {after, now.pending + arriving.pending}),
                  size_of(*blanks_.from, plan_->from, {before, now.pending}));
  };
  return {growth(now.rows, rows).used, growth(row_indices, std::max(row_indices, rows)).held};
}

// The old store goes only at the end, except for a retention index, which is carried over.
Footprint ShardAlter::growth_by_copy(const ShardUsage& now) const {
  const Growth arriving = count_arriving();
  const Growth after{now.rows - departures_.rows + arriving.rows, now.pending + arriving.pending};
  const Footprint old_retention =
      excess(size_of(*blanks_.from, plan_->from, {now.rows, now.pending}),
             values_of(blanks_.from)->footprint({now.rows}));
  const Footprint values = values_of(blanks_.to)->footprint({after.rows});
  const Footprint retention = excess(size_of(*blanks_.to, plan_->to, after), values);
  return values + excess(retention, old_retention);
}

void ShardAlter::reserve(const std::shared_ptr<RowStore>& rows) {
  const TableSpec& to = plan_->to;
  const ShardUsage now = usage_now(*rows);
  const Growth arriving = count_arriving();
  const std::size_t staying = now.rows - departures_.rows;
  const std::shared_ptr<RowStore> values = values_of(rows);
  if (blanks_.is_same_device && departures_.rows <= staying) {
    // The budget is asked first, so that a hopeless alter maps no memory.
    charge_.add(growth_in_place(now, now.device == kCpu ? values->row_index_end() : now.rows));
    reformat_ = values->prepare_reformat(to, plan_->kept_slots(), arriving.rows);
  }
  if (!reformat_) {
    charge_.release();
    charge_.add(growth_by_copy(now));
    if (staying + arriving.rows > 0) values_of(blanks_.to)->reserve(staying + arriving.rows);
  }
  if (!to.has_retention()) return;
  if (Retention* const retention = rows->retention()) {
    retention->reserve_ids(arriving.rows + arriving.pending);
  } else {
    blanks_.to->retention()->reserve_ids(staying + arriving.rows + arriving.pending);
  }
}

bool ShardAlter::changes_rules() const {
  const auto rules = [](const TableSpec& spec) {
    return std::tie(spec.admit_after, spec.max_pending, spec.ttl_steps, spec.max_rows,
                    spec.vocabulary_size);
  };
  return rules(plan_->from) != rules(plan_->to);
}

// What the new table does not need is freed before anything is added, to keep the peak low.
void ShardAlter::apply(std::shared_ptr<RowStore>& rows) {
  const TableSpec& to = plan_->to;
  const bool loads_retention = to.has_retention() && changes_rules();
  if (!to.has_retention()) rows = values_of(rows);
  Retention* const kept = rows->retention();
  if (kept != nullptr && loads_retention) kept->reopen(to);
  for (const Array<const Id>& ids : std::exchange(departures_.ids, {})) {
    rows->remove(ids);
    finish_work(*rows);
  }

  const std::shared_ptr<RowStore> values = convert(values_of(rows));
  if (kept == nullptr) {
    rows = to.has_retention() ? add_retention(values) : values;
  } else if (values != kept->values()) {
    kept->set_values(values);
  }

  for (Delivery& each : deliveries_) deliver(std::exchange(each, {}), to, *rows);
  if (loads_retention) {
    rows->retention()->resume(plan_->clock);
    rows->retention()->finish();
  }
  finish_work(*rows);
  reformat_ = nullptr;
  blanks_ = {};
  charge_.release();
}

std::shared_ptr<RowStore> ShardAlter::convert(std::shared_ptr<RowStore> values) {
  if (reformat_) {
    reformat_();
    return values;
  }
  std::shared_ptr<RowStore> copy = values_of(blanks_.to);
  move_rows(*values, plan_->from, plan_->kept_slots(), *copy);
  return copy;
}

std::shared_ptr<RowStore> ShardAlter::add_retention(const std::shared_ptr<RowStore>& values) {
  Retention& retention = *blanks_.to->retention();
  retention.set_values(values);
  for_each_page(*values, plan_->to, PageColumns::none,
                [&](const RowPage& page) { retention.load_ages({page.ids}, nullptr); });
  return blanks_.to;
}

}  // namespace embank
