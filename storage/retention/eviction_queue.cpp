#include "storage/retention/eviction_queue.h"

#include <utility>

#include "core/kernels/hash.h"

namespace embank {

EvictionQueue::EvictionQueue(RetentionIndex& entries, std::uint64_t limit,
                             std::uint32_t partition_bits)
    : entries_(entries), limit_(limit), bits_(partition_bits), groups_(kPartitions / kGroup) {}

EvictionQueue::Queue& EvictionQueue::queue(std::uint32_t partition) {
  auto& group = groups_[partition / kGroup];
  if (!group) {
    group = std::make_unique<std::array<Queue, kGroup>>();
    bytes_ += sizeof *group;
  }
  return (*group)[partition % kGroup];
}

void EvictionQueue::add(RowIndex row_index, bool is_new) {
  constexpr std::size_t kMostUnqueued = 256;
  RetentionIndex::Entry& entry = entries_[row_index];
  const std::uint32_t own = partition(entry.id);
  ++entry.revision;
  unqueued_.push_back({{row_index, entry.revision}, own});
  if (sizes_.empty()) sizes_.resize(std::size_t{1} << bits_);
  if (is_new && sizes_[own]++ == limit(own)) overfull_.push_back(own);
  if (unqueued_.size() == kMostUnqueued) enqueue_all();
}

void EvictionQueue::sort() {
  is_sorted_ = true;
  enqueue_all();
  std::vector<std::pair<std::uint64_t, RetentionIndex::QueueItem>> by_step;
  for (const auto& group : groups_) {
    if (!group) continue;
    for (Queue& each : *group) {
      by_step.clear();
      const auto note = [&](RetentionIndex::QueueItem item) {
        if (entries_.is_current(item)) by_step.emplace_back(entries_[item.row_index].step, item);
      };
      for (const Oldest& oldest : each.oldest) note(oldest.item);
      for (const auto item : std::span(each.later).subspan(std::exchange(each.head, 0))) note(item);
      each.oldest.clear();
      const std::size_t capacity = each.later.capacity();
      each.later.resize(by_step.size());
      bytes_ += (each.later.capacity() - capacity) * sizeof(RetentionIndex::QueueItem);
      std::ranges::sort(by_step, {}, [](const auto& pair) { return pair.first; });
      std::ranges::transform(by_step, each.later.begin(),
                             [](const auto& pair) { return pair.second; });
    }
  }
}

std::size_t EvictionQueue::count_lasting(std::span<const Id> ids) const {
  if (ids.empty()) return 0;
  std::vector<std::uint32_t> sizes = sizes_;
  sizes.resize(std::size_t{1} << bits_);
  std::size_t count = 0;
  for (const Id id : ids) count += sizes[partition(id)]++ < limit(partition(id)) ? 1 : 0;
  return count;
}

void EvictionQueue::enqueue_all() {
  for (const Unqueued& each : unqueued_) __builtin_prefetch(&queue(each.partition));
  for (const Unqueued& each : unqueued_) {
    const std::vector<RetentionIndex::QueueItem>& later = queue(each.partition).later;
    __builtin_prefetch(later.data() + later.size());
  }
  for (const Unqueued& each : unqueued_) {
    Queue& to = queue(each.partition);
    if (to.later.size() == to.later.capacity()) make_room(to, each.partition);
    to.later.push_back(each.item);
  }
  unqueued_.clear();
}

// Drops stale items, or grows the queue. Its spare capacity differs between partitions, so that
// they do not all need this in the same step.
void EvictionQueue::make_room(Queue& queue, std::uint32_t partition) {
  constexpr std::size_t kAhead = 16;
  std::vector<RetentionIndex::QueueItem>& later = queue.later;
  std::size_t kept = 0;
  const std::size_t head = std::exchange(queue.head, 0);
  for (std::size_t i = head; i < std::min(head + kAhead, later.size()); ++i)
    entries_.prefetch(later[i].row_index);
  for (std::size_t i = head; i < later.size(); ++i) {
    if (i + kAhead < later.size()) entries_.prefetch(later[i + kAhead].row_index);
    later[kept] = later[i];
    kept += entries_.is_current(later[i]) ? 1 : 0;
  }
  later.resize(kept);
  if (const std::size_t before = later.capacity(); before <= kept + kept / 2) {
    constexpr std::size_t kAllocatorsShare = 16;
    later.reserve(7 + kept * (112 + partition % 48) / 64);
    bytes_ += (later.capacity() - before) * sizeof(RetentionIndex::QueueItem) +
              (before == 0 ? kAllocatorsShare : 0);
  }
  if (queue.oldest.size() <= 2 * std::size_t{sizes_[partition]}) return;
  std::erase_if(queue.oldest, [&](const Oldest& each) { return !entries_.is_current(each.item); });
  std::make_heap(queue.oldest.begin(), queue.oldest.end());
}

RowIndex EvictionQueue::take_oldest(Queue& queue) const {
  constexpr std::size_t kAhead = 4;
  std::vector<Oldest>& oldest = queue.oldest;
  const auto pop = [&] {
    std::pop_heap(oldest.begin(), oldest.end());
    const RowIndex row_index = oldest.back().item.row_index;
    oldest.pop_back();
    return row_index;
  };
  while (!oldest.empty() && !entries_.is_current(oldest.front().item)) pop();
  // An assign takes no step, so more may have joined the oldest since the last time.
  for (; queue.head < queue.later.size(); ++queue.head) {
    if (queue.head + kAhead < queue.later.size())
      entries_.prefetch(queue.later[queue.head + kAhead].row_index);
    const RetentionIndex::QueueItem item = queue.later[queue.head];
    if (!entries_.is_current(item)) continue;
    const RetentionIndex::Entry& entry = entries_[item.row_index];
    if (!oldest.empty() && entry.step != queue.oldest_step) break;
    queue.oldest_step = entry.step;
    oldest.push_back({entry.id, item});
    std::push_heap(oldest.begin(), oldest.end());
  }
  return pop();
}

void EvictionQueue::take_excess(std::vector<RowIndex>& victims) {
  enqueue_all();
  if (!is_sorted_ && !overfull_.empty()) sort();
  std::ranges::sort(overfull_);
  overfull_.erase(std::unique(overfull_.begin(), overfull_.end()), overfull_.end());
  // Evicting from a partition is a chain of cache misses, so earlier iterations prefetch its links.
  constexpr std::size_t kAhead = 4;
  for (std::size_t i = 0; i < overfull_.size(); ++i) {
    if (i + 2 * kAhead < overfull_.size()) {
      const Queue& far = queue(overfull_[i + 2 * kAhead]);
      __builtin_prefetch(far.later.data() + far.head);
      __builtin_prefetch(far.oldest.data());
    }
    if (i + kAhead < overfull_.size()) {
      const Queue& near = queue(overfull_[i + kAhead]);
      const std::size_t end = std::min<std::size_t>(near.head + kAhead, near.later.size());
      for (std::size_t at = near.head; at < end; ++at) entries_.prefetch(near.later[at].row_index);
      if (!near.oldest.empty()) entries_.prefetch(near.oldest.front().item.row_index);
    }
    Queue& from = queue(overfull_[i]);
    bytes_ -= from.oldest.capacity() * sizeof(Oldest);
    for (std::uint64_t size = sizes_[overfull_[i]]; size > limit(overfull_[i]); --size) {
      victims.push_back(take_oldest(from));
    }
    constexpr std::size_t kMostKept = 256;
    if (from.oldest.empty() && from.oldest.capacity() > kMostKept) from.oldest.shrink_to_fit();
    bytes_ += from.oldest.capacity() * sizeof(Oldest);
  }
  overfull_.clear();
}

}  // namespace embank
