#include "actors/rewrite/row_moves.h"

#include "actors/shard/rewrite.h"

namespace embank {
namespace {

// The ids, ages and counts of those of a page's ids that are wanted.
template <class Wanted>
MovedRows pick_ids(const RowPage& page, Wanted is_wanted) {
  std::vector<Id> ids;
  std::vector<std::uint64_t> last_steps;
  for (std::size_t i = 0; i < page.ids.size(); ++i) {
    if (!is_wanted(page.ids[i])) continue;
    ids.push_back(page.ids[i]);
    if (!page.ages.last_steps.empty()) last_steps.push_back(page.ages.last_steps[i]);
  }
  const PendingIds& all = page.ages.pending;
  PendingIds pending;
  for (std::size_t i = 0; i < all.ids.size(); ++i) {
    if (!is_wanted(all.ids[i])) continue;
    pending.ids.push_back(all.ids[i]);
    pending.since.push_back(all.since[i]);
    pending.counts.push_back(all.counts[i]);
  }
  return {.ids = Array<const Id>::copy_of(ids),
          .last_steps = Array<const std::uint64_t>::copy_of(last_steps),
          .pending = Array<const Id>::copy_of(pending.ids),
          .since = Array<const std::uint64_t>::copy_of(pending.since),
          .counts = Array<const std::uint32_t>::copy_of(pending.counts)};
}

// Slots that start afresh are left out.
void add_values(MovedRows& moved, const AlterPlan& plan, RowStore& store) {
  Rows rows = allocate_rows(plan.from, moved.ids.size(), plan.kept_slots() > 0);
  rows.slots.resize(plan.kept_slots());
  if (!moved.ids.empty()) store.read({{moved.ids}}, columns_of(rows));
  finish_work(store);
  moved.rows = rows.rows;
  for (const Slot& slot : rows.slots) moved.slots.emplace_back(slot.values);
}

}  // namespace

RowMoves::Outgoing RowMoves::collect(RowStore& rows, std::uint32_t shard) {
  const AlterPlan& plan = *plan_;
  const PartitionRange of_node = cluster_.partitions_of(node_, plan.to);
  const PartitionRange of_shard = cluster_.partitions_of(node_, plan.to, shard);
  const auto charge = std::make_shared<RewriteCharge>(budget_, plan.is_committed);
  Outgoing outgoing{.deliveries = Deliveries(plan.to.shards.value())};
  // Notes that these ids leave the shard, and says whether there are any.
  const auto departs = [&](const MovedRows& moved) {
    outgoing.departures.rows += moved.ids.size();
    for (const Array<const Id>& ids : {moved.ids, moved.pending}) {
      if (!ids.empty()) outgoing.departures.ids.push_back(ids);
    }
    return !moved.ids.empty() || !moved.pending.empty();
  };
  for_each_page(rows, plan.from, PageColumns::none, [&](const RowPage& page) {
    MovedRows near =
        pick_ids(page, [&](Id id) { return is_within(of_node, id) && !is_within(of_shard, id); });
    if (departs(near)) {
      add_values(near, plan, rows);
      constexpr std::size_t kRoutingBytes = sizeof(Id) + sizeof(std::uint32_t);
      const std::uint64_t bytes =
          payload_bytes({&near, 1}) + (near.ids.size() + near.pending.size()) * kRoutingBytes;
      charge->add({bytes, bytes});
      route(near, outgoing.deliveries, charge);
    }
    MovedRows far = pick_ids(page, [&](Id id) { return !is_within(of_node, id); });
    if (departs(far) && !plan.is_committed) {
      add_values(far, plan, rows);
      const std::uint64_t leaving = leaving_bytes_ += payload_bytes({&far, 1});
      if (leaving > kMostMovedBytes) throw too_much_would_move(plan.to);
      outgoing.leaving.push_back(std::move(far));
    }
  });
  return outgoing;
}

void RowMoves::check(const MovedRows& moved) const {
  const TableSpec& to = plan_->to;
  const std::size_t rows = moved.ids.size();
  const auto is_slot = [&](const Array<const float>& slot) {
    return slot.size() == rows * slot_width(to.optimizer, to.dim);
  };
  if (moved.rows.size() != rows * to.dim || moved.slots.size() != plan_->kept_slots() ||
      !std::ranges::all_of(moved.slots, is_slot) ||
      moved.last_steps.size() != (plan_->from.has_retention() ? rows : 0) ||
      moved.since.size() != moved.pending.size() || moved.counts.size() != moved.pending.size()) {
    throw table_error(to.name, "the rows that another node sent do not fit it");
  }
}

void RowMoves::route(const MovedRows& moved, Deliveries& deliveries,
                     const std::shared_ptr<RewriteCharge>& charge) const {
  check(moved);
  const auto by_shard = [&](const Array<const Id>& ids) {
    return cluster_.route_to_shards(node_, ids, plan_->to, ClusterMap::ForeignIds::skip);
  };
  const std::vector<RoutedIds> rows = by_shard(moved.ids);
  const std::vector<RoutedIds> pending = by_shard(moved.pending);
  for (std::size_t shard = 0; shard < deliveries.size(); ++shard) {
    if (rows[shard].ids.empty() && pending[shard].ids.empty()) continue;
    deliveries[shard].push_back({moved, rows[shard], pending[shard], charge});
  }
}

void deliver(const Delivery& delivery, const TableSpec& to, RowStore& rows) {
  const MovedRows& moved = delivery.moved;
  Columns<const float> in{moved.rows.data()};
  for (std::size_t slot = 0; slot < moved.slots.size(); ++slot)
    in.slots.at(slot) = moved.slots[slot].data();
  Retention* const retention = rows.retention();
  if (retention == nullptr) {
    rows.assign(delivery.rows.selection(), in);
    return finish_work(rows);
  }
  retention->load_rows(delivery.rows.selection(), in,
                       moved.last_steps.empty() ? nullptr : moved.last_steps.data());
  const Selection offered = delivery.pending.selection();
  PendingIds pending;
  for (std::size_t i = 0; i < offered.size(); ++i) {
    const std::uint32_t count = count_under(to, offered.ids[i], moved.counts[offered.position(i)]);
    if (count == 0) continue;
    pending.ids.push_back(offered.ids[i]);
    pending.since.push_back(moved.since[offered.position(i)]);
    pending.counts.push_back(count);
  }
  retention->load_pending({pending.ids}, pending);
  finish_work(rows);
}

}  // namespace embank
