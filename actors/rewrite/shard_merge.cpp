#include "actors/rewrite/shard_merge.h"

#include "core/model/errors.h"

namespace embank {

Selection ShardMerge::own_part(const Source& source, std::span<const Id> ids) {
  if (!source.is_shared) return {ids};
  own_ids_.clear();
  own_positions_.clear();
  for (std::uint32_t i = 0; i < ids.size(); ++i) {
    const std::uint32_t partition = partition_of(ids[i]);
    if (!partitions_.overlaps({partition, partition + 1})) continue;
    own_ids_.push_back(ids[i]);
    own_positions_.push_back(i);
  }
  return {own_ids_, own_positions_.data()};
}

std::size_t ShardMerge::count_absent(RowStore& rows, const Source& source, RowStore& draft) {
  std::size_t absent = 0;
  std::vector<std::uint8_t> present;
  for_each_page(draft, spec_, PageColumns::none, [&](const RowPage& page) {
    const std::span<const Id> ids = own_part(source, page.ids).ids;
    present.resize(ids.size());
    rows.contains({{ids}}, present.data());
    finish_work(rows);
    absent += static_cast<std::size_t>(std::ranges::count(present, 0));
  });
  return absent;
}

void ShardMerge::reserve(const std::shared_ptr<RowStore>& rows) {
  const bool may_adopt = sources_.size() == 1 && !sources_[0].is_shared &&
                         sources_[0].device == device_ && usage_now(*rows).rows == 0;
  std::size_t absent = 0;
  Footprint freed;
  for (const Source& source : sources_) {
    const std::lock_guard lock(source.loan->mutex);
    if (!source.loan->rows) throw table_error(spec_.name, "its draft is gone");
    const std::shared_ptr<RowStore> draft = values_of(source.loan->rows);
    if (may_adopt) adoption_ = draft->prepare_reformat(spec_, row_format(spec_).slots, 0);
    absent += adoption_ ? usage_now(*draft).rows : count_absent(*rows, source, *draft);
    if (!source.is_shared) freed = freed + draft->footprint({});
  }
  const Footprint growth = excess(rows->footprint({absent}), rows->footprint({}));
  charge_.add(excess(growth + queue_footprint(spec_, absent), freed));
  if (!adoption_) {
    if (absent > 0) rows->reserve(absent);
  } else if (Retention* const retention = rows->retention()) {
    retention->reserve_ids(absent);
  }
}

void ShardMerge::apply(std::shared_ptr<RowStore>& rows) {
  Retention* const retention = rows->retention();
  if (retention != nullptr) retention->begin(clock_);
  for (const Source& source : std::exchange(sources_, {})) {
    Loan& loan = *source.loan;
    std::unique_lock lock(loan.mutex);
    loan.is_taken = true;
    const std::shared_ptr<RowStore> draft = values_of(loan.rows);
    const bool is_last = --loan.borrowers == 0;
    if (is_last) loan.rows = nullptr;
    // No one else will use these rows, so the draft's shard need not wait to find that out.
    if (is_last) lock.unlock();
    adoption_ ? adopt(rows, draft) : overwrite(*rows, source, *draft, is_last);
    if (is_last) loan.charge->set({});
  }
  if (retention != nullptr) retention->finish();
  charge_.release();
}

void ShardMerge::adopt(std::shared_ptr<RowStore>& rows, const std::shared_ptr<RowStore>& draft) {
  adoption_();
  Retention* const retention = rows->retention();
  if (retention == nullptr) {
    rows = draft;
    return;
  }
  retention->set_values(draft);
  for_each_page(*draft, spec_, PageColumns::none,
                [&](const RowPage& page) { retention->touch(page.ids); });
}

void ShardMerge::overwrite(RowStore& rows, const Source& source, RowStore& draft, bool frees) {
  for_each_page(draft, spec_, PageColumns::all, [&](const RowPage& page) {
    if (frees) draft.release_before(page.next_index);
    rows.assign(own_part(source, page.ids), as_input(page.columns));
    finish_work(rows);
  });
}

}  // namespace embank
