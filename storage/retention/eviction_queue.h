#pragma once

#include <memory>
#include <vector>

#include "storage/retention/retention_index.h"

namespace embank {

// The id's partition in a table that has 2^bits.
inline std::uint32_t partition_among(Id id, std::uint32_t bits) {
  return partition_of(id) >> (kPartitionBits - bits);
}

// A limit is split evenly among the partitions, and the first ones take the remainder.
inline std::uint64_t share_of_limit(std::uint64_t limit, std::uint32_t bits,
                                    std::uint32_t partition) {
  return (limit >> bits) + (partition < (limit & ((1U << bits) - 1)) ? 1 : 0);
}

// Keeps a shard's rows, or its pending ids, within a limit that is split among the table's
// partitions. Within a partition, entries are evicted in order of (step, id).
class EvictionQueue {
 public:
  EvictionQueue(RetentionIndex& entries, std::uint64_t limit, std::uint32_t partition_bits);

  // Entries must be added in the order of their steps, and added again whenever the step changes.
  void add(RowIndex row_index, bool is_new);
  // Puts entries that were added in another order into that of their steps.
  void sort();
  // Lets the next entries come in any order. They are sorted before the next eviction.
  void expect_any_order() { is_sorted_ = false; }
  // Call this before the entry is erased or moves to another queue.
  void forget(Id id) { --sizes_[partition(id)]; }

  // Call this before adding or forgetting up to that many entries.
  void expect_changes(std::size_t count) const;

  // About what a queue with that many entries takes at most.
  static std::size_t bytes_for(std::size_t entries) {
    return entries * sizeof(RetentionIndex::QueueItem) * 5 / 2;
  }

  // How many more entries it would hold after its evictions, if these ids were added.
  std::size_t count_lasting(std::span<const Id> ids) const;

  std::size_t bytes() const {
    return bytes_ + sizes_.size() * sizeof(std::uint32_t) +
           unqueued_.capacity() * sizeof(Unqueued) + seen_.capacity() * sizeof(std::uint64_t);
  }

  // Appends the entries that are to be evicted. The caller forgets and erases them.
  void take_excess(std::vector<RowIndex>& victims);

 private:
  struct Oldest {
    Id id = 0;
    RetentionIndex::QueueItem item;

    bool operator<(const Oldest& other) const { return id > other.id; }
  };

  struct alignas(64) Queue {
    std::vector<RetentionIndex::QueueItem> later;  // By step, from `head` on.
    std::vector<Oldest> oldest;                    // A heap of those with `oldest_step`.
    std::uint64_t oldest_step = 0;
    std::size_t head = 0;
  };

  struct Unqueued {
    RetentionIndex::QueueItem item;
    std::uint32_t partition = 0;
  };

  // A shard has only some of the partitions, so their queues are allocated in groups of this many.
  static constexpr std::uint32_t kGroup = 64;

  std::uint32_t partition(Id id) const { return partition_among(id, bits_); }
  std::uint64_t limit(std::uint32_t partition) const {
    return share_of_limit(limit_, bits_, partition);
  }
  Queue& queue(std::uint32_t partition);
  void enqueue_all();
  void drop_repeats(Queue& queue);
  void drop_stale(Queue& queue) const;
  void make_room(Queue& queue, std::uint32_t partition);
  void prefetch_oldest(std::span<const std::uint32_t> partitions);
  RowIndex take_oldest(Queue& queue) const;

  RetentionIndex& entries_;
  std::uint64_t limit_;
  std::uint32_t bits_;
  bool is_sorted_ = true;
  std::vector<std::unique_ptr<std::array<Queue, kGroup>>> groups_;
  std::vector<std::uint32_t> sizes_;
  std::size_t bytes_ = 0;           // Of the groups and their vectors.
  std::vector<Unqueued> unqueued_;  // Queued many at a time, so that their cache misses overlap.
  std::vector<std::uint32_t> overfull_;  // It may repeat a partition.
  bool has_repeats_ = false;             // Whether any entry was added again.
  std::vector<std::uint64_t> seen_;  // A bit for each entry. All are 0, except in drop_repeats().
};

}  // namespace embank
