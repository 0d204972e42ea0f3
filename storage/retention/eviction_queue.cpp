#include "storage/retention/eviction_queue.h"

#include <utility>

#include "core/kernels/hash.h"

namespace embank {
namespace {

constexpr std::size_t kMostUnqueued = 256;
constexpr std::size_t kShortQueue = 64;

// The processor follows a longer queue by itself. Inlined by force: GCC removes a call to a
// function that only prefetches.
[[gnu::always_inline]] inline void prefetch_front(
    std::span<const RetentionIndex::QueueItem> items) {
  constexpr std::size_t kInLine = 8;
  for (std::size_t i = 0; i < std::min(items.size(), kShortQueue); i += kInLine)
    __builtin_prefetch(&items[i]);
}

}  // namespace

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
  RetentionIndex::Entry& entry = entries_[row_index];
  const std::uint32_t own = partition(entry.id);
  ++entry.revision;
  unqueued_.push_back({{row_index, entry.revision}, own});
  has_repeats_ |= !is_new;
  if (sizes_.empty()) sizes_.resize(std::size_t{1} << bits_);
  if (is_new && sizes_[own]++ == limit(own)) overfull_.push_back(own);
  if (unqueued_.size() == kMostUnqueued) enqueue_all();
}

// Reading all the shard's sizes in order takes less than a few cache misses, one at a time.
void EvictionQueue::expect_changes(std::size_t count) const {
  constexpr std::size_t kFewest = 64;
  constexpr std::size_t kInLine = 16;
  if (count < kFewest) return;
  for (std::size_t partition = 0; partition < sizes_.size(); partition += kInLine) {
    if (groups_[partition / kGroup]) __builtin_prefetch(&sizes_[partition]);
  }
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
  std::array<Queue*, kMostUnqueued> queues;
  const std::size_t count = unqueued_.size();
  for (std::size_t i = 0; i < count; ++i)
    __builtin_prefetch(queues[i] = &queue(unqueued_[i].partition));
  for (const Queue* to : std::span(queues.data(), count)) {
    __builtin_prefetch(to->later.data() + to->later.size());
    if (to->later.size() == to->later.capacity()) prefetch_front(to->later);
  }
  for (std::size_t i = 0; i < count; ++i) {
    Queue& to = *queues[i];
    if (to.later.size() == to.later.capacity()) make_room(to, unqueued_[i].partition);
    to.later.push_back(unqueued_[i].item);
  }
  unqueued_.clear();
}

// Keeps only the last item of each entry. That takes no look at the entries, which are seldom in
// the cache.
void EvictionQueue::drop_repeats(Queue& queue) {
  constexpr std::size_t kInWord = 64;
  std::vector<RetentionIndex::QueueItem>& later = queue.later;
  seen_.resize(entries_.row_index_end() / kInWord + 1);
  std::size_t first_kept = later.size();
  for (std::size_t i = later.size(); i > queue.head; --i) {
    const RetentionIndex::QueueItem item = later[first_kept - 1] = later[i - 1];
    std::uint64_t& word = seen_[item.row_index / kInWord];
    first_kept -= ~word >> item.row_index % kInWord & 1;
    word |= std::uint64_t{1} << item.row_index % kInWord;
  }
  for (const auto item : std::span(later).subspan(first_kept)) seen_[item.row_index / kInWord] = 0;
  queue.head = first_kept;
}

void EvictionQueue::drop_stale(Queue& queue) const {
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
}

// Drops stale items, or grows the queue. Its spare capacity differs between partitions, so that
// they do not all need this in the same step.
void EvictionQueue::make_room(Queue& queue, std::uint32_t partition) {
  std::vector<RetentionIndex::QueueItem>& later = queue.later;
  if (has_repeats_) drop_repeats(queue);
  // Items beyond the partition's size are of entries that have left it.
  if (later.size() - queue.head > sizes_[partition] + sizes_[partition] / 8) drop_stale(queue);
  later.erase(later.begin(), later.begin() + static_cast<std::ptrdiff_t>(queue.head));
  queue.head = 0;
  const std::size_t kept = later.size();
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

// Evicting from a partition is a chain of cache misses. Each pass fetches one link of many chains.
void EvictionQueue::prefetch_oldest(std::span<const std::uint32_t> partitions) {
  constexpr std::size_t kItems = 3;
  for (const std::uint32_t partition : partitions) __builtin_prefetch(&queue(partition));
  for (const std::uint32_t partition : partitions) {
    const Queue& from = queue(partition);
    prefetch_front(std::span(from.later).subspan(from.head));
    __builtin_prefetch(from.oldest.data());
  }
  for (const std::uint32_t partition : partitions) {
    Queue& from = queue(partition);
    // Most of the first items are stale, and each would take a look at its entry.
    if (has_repeats_ && from.later.size() - from.head <= kShortQueue) drop_repeats(from);
    for (std::size_t at = from.head; at < std::min(from.head + kItems, from.later.size()); ++at)
      entries_.prefetch(from.later[at].row_index);
    if (!from.oldest.empty()) entries_.prefetch(from.oldest.front().item.row_index);
  }
}

void EvictionQueue::take_excess(std::vector<RowIndex>& victims) {
  enqueue_all();
  if (!is_sorted_ && !overfull_.empty()) sort();
  std::ranges::sort(overfull_);
  overfull_.erase(std::unique(overfull_.begin(), overfull_.end()), overfull_.end());
  constexpr std::size_t kAtOnce = 64;
  for (std::size_t i = 0; i < overfull_.size(); ++i) {
    if (i % kAtOnce == 0) prefetch_oldest({&overfull_[i], std::min(kAtOnce, overfull_.size() - i)});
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
