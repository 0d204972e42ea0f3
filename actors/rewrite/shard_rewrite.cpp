#include "actors/rewrite/shard_rewrite.h"

#include "storage/checkpoint/row_files.h"
#include "storage/retention/eviction_queue.h"

namespace embank {

void RewriteCharge::add(Footprint more) {
  const Footprint wanted = total_ + more;
  if (charge_.set(wanted, is_committed_ ? MemoryBudget::Need::forced : MemoryBudget::Need::rows)) {
    total_ = wanted;
    return;
  }
  throw Error(
      ErrorKind::out_of_capacity,
      concat("the node's memory limit of ", format_bytes(budget_->status().limit),
             " leaves no room for this change, which needs at least ", format_bytes(wanted.held),
             " more. Remove rows, drop a table, or raise memory under [[node]]"));
}

void RewriteCharge::release() {
  total_ = {};
  charge_.set({});
}

Footprint excess(Footprint after, Footprint before) {
  return {after.used - std::min(after.used, before.used),
          after.held - std::min(after.held, before.held)};
}

Footprint queue_footprint(const TableSpec& spec, std::size_t rows) {
  const std::size_t bytes = spec.max_rows ? EvictionQueue::bytes_for(rows) : 0;
  return {bytes, bytes};
}

ShardUsage usage_now(RowStore& store) {
  ShardUsage usage;
  store.usage(usage);
  finish_work(store);
  return usage;
}

void for_each_page(RowStore& store, const TableSpec& spec, PageColumns columns,
                   const std::function<void(const RowPage&)>& visit) {
  const std::size_t end = store.row_index_end();
  const std::size_t most = std::min(rows_per_chunk(spec), end);
  const auto ids = Array<Id>::uninitialized(most);
  const Rows rows = columns == PageColumns::none
                        ? Rows()
                        : allocate_rows(spec, most, columns == PageColumns::all);
  for (std::size_t first = 0; first < end; first += most) {
    RowPage page{.columns = columns_of(rows), .next_index = std::min(first + most, end)};
    page.ids = scan_now(store, first, most, {ids.data(), page.columns, nullptr, &page.ages});
    visit(page);
  }
}

void move_rows(RowStore& from, const TableSpec& spec, std::size_t slots, RowStore& to) {
  const PageColumns columns = slots > 0 ? PageColumns::all : PageColumns::rows;
  for_each_page(from, spec, columns, [&](const RowPage& page) {
    from.release_before(page.next_index);
    to.assign({page.ids}, as_input(page.columns, slots));
    finish_work(to);
  });
}

}  // namespace embank
