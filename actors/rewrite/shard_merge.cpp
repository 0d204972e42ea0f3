#include "actors/rewrite/shard_merge.h"

#include <utility>

#include "core/model/errors.h"

namespace embank {
namespace {

// Those of a page's ids that lie in some partitions.
struct IdsWithin {
  IdsWithin(PartitionRange partitions, std::span<const Id> all) {
    for (std::uint32_t i = 0; i < all.size(); ++i) {
      if (!is_within(partitions, all[i])) continue;
      ids.push_back(all[i]);
      positions.push_back(i);
    }
  }

  std::vector<Id> ids;
  std::vector<std::uint32_t> positions;
};

void assign_within(PartitionRange partitions, const RowPage& page, RowStore& rows) {
  const IdsWithin own(partitions, page.ids);
  rows.assign({own.ids, own.positions.data()}, as_input(page.columns));
  finish_work(rows);
}

struct Overlap {
  std::size_t rows = 0;    // The draft's, within the partitions.
  std::size_t absent = 0;  // Those of them that the table lacks.
};

Overlap compare_ids(RowStore& table, RowStore& draft, const TableSpec& spec,
                    PartitionRange partitions) {
  Overlap overlap;
  std::vector<std::uint8_t> present;
  for_each_page(draft, spec, PageColumns::none, [&](const RowPage& page) {
    const IdsWithin own(partitions, page.ids);
    present.resize(own.ids.size());
    table.contains({{own.ids}}, present.data());
    finish_work(table);
    overlap.rows += present.size();
    overlap.absent += static_cast<std::size_t>(std::ranges::count(present, 0));
  });
  return overlap;
}

}  // namespace

void ShardMerge::reserve(const std::shared_ptr<RowStore>& rows) {
  const bool may_adopt = sources_.size() == 1 && !sources_[0].is_shared &&
                         sources_[0].device == device_ && usage_now(*rows).rows == 0;
  std::size_t absent = 0;
  Footprint freed;
  for (Source& source : sources_) {
    const std::lock_guard lock(source.loan->mutex);
    if (!source.loan->rows) throw table_error(spec_.name, "its draft is gone");
    const std::shared_ptr<RowStore> draft = values_of(source.loan->rows);
    if (may_adopt) adoption_ = draft->prepare_reformat(spec_, row_format(spec_).slots, 0);
    const Overlap overlap = adoption_ ? Overlap{.absent = usage_now(*draft).rows}
                                      : compare_ids(*rows, *draft, spec_, partitions_);
    absent += overlap.absent;
    if (!source.is_shared) {
      freed = freed + source.loan->rows->footprint({});
    } else if (source.device == kCpu) {
      source.share = {partitions_, make_host_row_store(spec_),
                      std::make_shared<MemoryCharge>(budget_)};
      freed = freed + source.share.rows->footprint({overlap.rows});
      source.share.rows->reserve(overlap.rows);
      source.loan->shares.push_back(source.share);
    }
  }
  Footprint growth = excess(rows->footprint({absent}), rows->footprint({}));
  std::size_t in_blank = 0;
  if (blank_) {
    // The old values go only when they are copied, and only the retention index grows in place.
    const std::shared_ptr<RowStore> old = values_of(rows);
    in_blank = usage_now(*old).rows + absent;
    growth = blank_->footprint({in_blank}) +
             excess(growth, excess(old->footprint({absent}), old->footprint({})));
  }
  charge_.add(excess(growth + queue_footprint(spec_, absent), freed));
  if (adoption_) blank_ = nullptr;
  if (blank_ && in_blank > 0) blank_->reserve(in_blank);
  if (!adoption_ && !blank_) {
    if (absent > 0) rows->reserve(absent);
  } else if (Retention* const retention = rows->retention()) {
    retention->reserve_ids(absent);
  }
}

void ShardMerge::move_to_blank(std::shared_ptr<RowStore>& rows) {
  move_rows(*values_of(rows), spec_, 0, *blank_);
  if (Retention* const retention = rows->retention()) {
    retention->set_values(std::move(blank_));
  } else {
    rows = std::move(blank_);
  }
}

void ShardMerge::apply(std::shared_ptr<RowStore>& rows) {
  if (blank_) move_to_blank(rows);
  Retention* const retention = rows->retention();
  if (retention != nullptr) retention->begin(clock_);
  for (const Source& source : std::exchange(sources_, {})) {
    Loan& loan = *source.loan;
    std::unique_lock lock(loan.mutex);
    const bool is_first = !std::exchange(loan.is_taken, true);
    if (source.share.rows) {
      if (is_first) split(loan);
      lock.unlock();
      overwrite(*rows, *source.share.rows, true);
      source.share.charge->set({});
    } else if (source.is_shared) {
      overwrite(*rows, *values_of(loan.rows), false);
    } else {
      const std::shared_ptr<RowStore> draft = values_of(std::exchange(loan.rows, nullptr));
      // No one else will use these rows, so the draft's shard need not wait to find that out.
      lock.unlock();
      adoption_ ? adopt(rows, draft) : overwrite(*rows, *draft, true);
      loan.charge->set({});
    }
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

// The borrowers may run one after another. Rows that all of them read could be freed only by the
// last, so the first deals them out.
void ShardMerge::split(Loan& loan) const {
  const std::shared_ptr<RowStore> draft = values_of(std::exchange(loan.rows, nullptr));
  const std::vector<Loan::Share> shares = std::exchange(loan.shares, {});
  for_each_page(*draft, spec_, PageColumns::all, [&](const RowPage& page) {
    draft->release_before(page.next_index);
    for (const Loan::Share& share : shares) assign_within(share.partitions, page, *share.rows);
  });
  loan.charge->set({});
  for (const Loan::Share& share : shares) share.charge->set(share.rows->footprint({}));
}

void ShardMerge::overwrite(RowStore& rows, RowStore& draft, bool frees) const {
  for_each_page(draft, spec_, PageColumns::all, [&](const RowPage& page) {
    if (frees) draft.release_before(page.next_index);
    assign_within(partitions_, page, rows);
  });
}

}  // namespace embank
