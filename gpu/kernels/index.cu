#include "core/kernels/hash.h"
#include "gpu/kernels/index.h"
#include "gpu/kernels/threads.cuh"

namespace embank::gpu {
namespace {

constexpr unsigned kPassed = Bucket::kDigestWords;
constexpr unsigned kProbers = Bucket::kDigestWords + 1;  // One for each word of a bucket's head.
constexpr std::uint64_t kEveryByte = 0x0101010101010101;

// The buckets in which an id may lie, in order.
class Probe {
 public:
  __device__ Probe(const IndexView& index, Id id) : mask_((1U << index.bucket_bits) - 1) {
    const std::uint64_t hash = mix64(static_cast<std::uint64_t>(id) ^ index.salt);
    std::uint64_t segment = hash & ((1U << index.level) - 1);
    if (segment < index.split) segment = hash & ((2U << index.level) - 1);
    buckets_ = index.segments[segment];
    home_ = static_cast<std::uint32_t>(hash >> 32);
    digest_ = hash >> 56 != 0 ? hash >> 56 : 1;
  }

  __device__ std::uint64_t digest() const { return digest_; }
  __device__ Bucket& bucket() const { return buckets_[(home_ + steps_) & mask_]; }
  // False once every bucket has been seen.
  __device__ bool advance() { return ++steps_ <= mask_; }

 private:
  Bucket* buckets_;
  std::uint64_t digest_;
  std::uint32_t mask_;
  std::uint32_t home_;
  std::uint32_t steps_ = 0;
};

// The top bit of each byte of `word` that equals `byte`.
__device__ std::uint64_t matching_bytes(std::uint64_t word, std::uint64_t byte) {
  constexpr std::uint64_t kLowBits = 0x7f * kEveryByte;
  const std::uint64_t difference = word ^ (byte * kEveryByte);
  return ~(((difference & kLowBits) + kLowBits) | difference | kLowBits);
}

__device__ unsigned first_byte(std::uint64_t matches) {
  return static_cast<unsigned>(__ffsll(static_cast<long long>(matches)) - 1) / 8;
}

__global__ void find_kernel(TableView table, const Id* ids, std::size_t count,
                            RowIndex* row_indices) {
  const std::size_t i = thread_number() / kProbers;
  if (i >= count) return;
  const unsigned lane = threadIdx.x % kProbers;
  const Id id = ids[i];
  Probe probe(table.index, id);
  do {
    const Bucket& bucket = probe.bucket();
    const std::uint64_t word = bucket.head[lane];
    std::uint64_t matches = lane == kPassed ? 0 : matching_bytes(word, probe.digest());
    bool found = false;
    for (; matches != 0 && !found; matches &= matches - 1) {
      const RowIndex row_index = bucket.row_indices[lane * 8 + first_byte(matches)];
      found = table.records.id(row_index) == id;
      if (found) row_indices[i] = row_index;
    }
    if (__any_sync(group_mask<kProbers>(), found)) return;
    if (__any_sync(group_mask<kProbers>(), lane == kPassed && word == 0)) break;
  } while (probe.advance());
  if (lane == 0) row_indices[i] = kNoRowIndex;
}

__global__ void present_kernel(const RowIndex* row_indices, std::size_t count,
                               std::uint8_t* present) {
  if (thread_number() < count)
    present[thread_number()] = row_indices[thread_number()] != kNoRowIndex;
}

// The id must be absent, and no kernel may be looking ids up.
__device__ void insert_entry(const IndexView& index, Id id, RowIndex row_index) {
  Probe probe(index, id);
  do {
    Bucket& bucket = probe.bucket();
    for (unsigned w = 0; w < Bucket::kDigestWords; ++w) {
      std::uint64_t word = Atomic<std::uint64_t>(bucket.head[w]).load(kRelaxed);
      while (const std::uint64_t empty = matching_bytes(word, 0)) {
        const unsigned byte = first_byte(empty);
        const std::uint64_t taken = word | probe.digest() << (8 * byte);
        if (Atomic<std::uint64_t>(bucket.head[w]).compare_exchange_strong(word, taken, kRelaxed)) {
          bucket.row_indices[w * 8 + byte] = row_index;
          return;
        }
      }
    }
    Atomic<std::uint64_t>(bucket.head[kPassed]).fetch_add(1, kRelaxed);
  } while (probe.advance());
  __trap();  // The host keeps a quarter of each segment free.
}

__device__ void erase_entry(const IndexView& index, Id id, RowIndex row_index) {
  Probe probe(index, id);
  do {
    Bucket& bucket = probe.bucket();
    for (unsigned w = 0; w < Bucket::kDigestWords; ++w) {
      const std::uint64_t word = Atomic<std::uint64_t>(bucket.head[w]).load(kRelaxed);
      for (auto left = matching_bytes(word, probe.digest()); left != 0; left &= left - 1) {
        const unsigned byte = first_byte(left);
        if (bucket.row_indices[w * 8 + byte] != row_index) continue;
        const std::uint64_t others = ~(std::uint64_t{0xff} << (8 * byte));
        Atomic<std::uint64_t>(bucket.head[w]).fetch_and(others, kRelaxed);
        return;
      }
    }
    Atomic<std::uint64_t>(bucket.head[kPassed]).fetch_sub(1, kRelaxed);
  } while (probe.advance());
}

// Steps the count of rows up or down for each thread that `takes_part`, with one atomic operation
// on it for the whole block. Returns the position among the spares that this thread crossed.
__device__ std::uint32_t step_rows(std::uint32_t& rows, bool takes_part, bool up) {
  using BlockAtomic = cuda::atomic_ref<std::uint32_t, cuda::thread_scope_block>;
  __shared__ std::uint32_t steps;
  __shared__ std::uint32_t before;
  if (threadIdx.x == 0) steps = 0;
  __syncthreads();
  const std::uint32_t rank = takes_part ? BlockAtomic(steps).fetch_add(1, kRelaxed) : 0;
  __syncthreads();
  if (threadIdx.x == 0 && steps > 0) {
    before = Atomic<std::uint32_t>(rows).fetch_add(up ? steps : 0 - steps, kRelaxed);
  }
  __syncthreads();
  if (!takes_part) return 0;
  return up ? before + rank : before - 1 - rank;
}

__global__ void add_kernel(TableView table, const Id* ids, std::size_t count, RowIndex* row_indices,
                           RowIndex* new_row_indices) {
  const std::size_t i = thread_number();
  const bool absent = i < count && row_indices[i] == kNoRowIndex;
  const std::uint32_t position = step_rows(*table.records.rows, absent, true);
  if (i >= count) return;
  const RowIndex row_index = absent ? table.records.spare(position) : kNoRowIndex;
  new_row_indices[i] = row_index;
  // In the first generation, every stored row has the current generation already.
  if (absent || table.records.current > 1) {
    table.records.generation(absent ? row_index : row_indices[i]) = table.records.current;
  }
  if (!absent) return;
  row_indices[i] = row_index;
  table.records.id(row_index) = ids[i];
  insert_entry(table.index, ids[i], row_index);
}

__global__ void remove_kernel(TableView table, const Id* ids, std::size_t count,
                              const RowIndex* row_indices) {
  const std::size_t i = thread_number();
  const RowIndex row_index = i < count ? row_indices[i] : kNoRowIndex;
  const std::uint32_t position = step_rows(*table.records.rows, row_index != kNoRowIndex, false);
  if (row_index == kNoRowIndex) return;
  table.records.spare(position) = row_index;
  table.records.generation(row_index) = 0;
  erase_entry(table.index, ids[i], row_index);
}

__global__ void rehash_kernel(TableView table, const Bucket* old_buckets, std::size_t count) {
  if (thread_number() >= count * Bucket::kEntries) return;
  const Bucket& bucket = old_buckets[thread_number() / Bucket::kEntries];
  const std::size_t entry = thread_number() % Bucket::kEntries;
  if ((bucket.head[entry / 8] >> (entry % 8 * 8) & 0xff) == 0) return;
  const RowIndex row_index = bucket.row_indices[entry];
  insert_entry(table.index, table.records.id(row_index), row_index);
}

__global__ void open_kernel(RecordsView records, RowIndex first, std::size_t count) {
  if (thread_number() >= count) return;
  const auto row_index = static_cast<RowIndex>(first + thread_number());
  records.spare(row_index) = row_index;
  records.generation(row_index) = 0;
}

__global__ void list_kernel(RecordsView records, RowIndex first, std::size_t count,
                            Generations wanted, RowIndex* row_indices, Id* ids) {
  const std::size_t i = thread_number();
  if (i >= count) return;
  const auto row_index = static_cast<RowIndex>(first + i);
  const bool live = wanted.include(records.generation(row_index));
  row_indices[i] = live ? row_index : kNoRowIndex;
  ids[i] = live ? records.id(row_index) : 0;
}

__global__ void narrow_kernel(RecordsView records, RowIndex first, std::size_t count,
                              Generations wanted, RowIndex* row_indices) {
  if (thread_number() >= count) return;
  RowIndex& row_index = row_indices[thread_number()];
  if (row_index == kNoRowIndex) return;
  if (row_index < first || !wanted.include(records.generation(row_index))) row_index = kNoRowIndex;
}

__global__ void report_kernel(const std::uint32_t* rows, std::uint32_t stamp,
                              std::uint64_t* host_word) {
  using HostAtomic = cuda::atomic_ref<std::uint64_t, cuda::thread_scope_system>;
  if (threadIdx.x == 0) HostAtomic(*host_word).store(std::uint64_t{stamp} << 32 | *rows, kRelaxed);
}

__global__ void pointer_kernel(void** at, void* value) {
  if (threadIdx.x == 0) *at = value;
}

}  // namespace

void find_row_indices(cudaStream_t stream, const TableView& table, std::span<const Id> ids,
                      RowIndex* row_indices) {
  if (table.index.segments != nullptr) {
    launch(find_kernel, stream, ids.size() * kProbers, table, ids.data(), ids.size(), row_indices);
  } else if (!ids.empty()) {
    static_assert(kNoRowIndex == 0xffffffff);
    check(cudaMemsetAsync(row_indices, 0xff, ids.size() * sizeof(RowIndex), stream));
  }
}

void mark_present(cudaStream_t stream, std::span<const RowIndex> row_indices,
                  std::uint8_t* present) {
  launch(present_kernel, stream, row_indices.size(), row_indices.data(), row_indices.size(),
         present);
}

void add_absent(cudaStream_t stream, const TableView& table, std::span<const Id> ids,
                RowIndex* row_indices, RowIndex* new_row_indices) {
  launch(add_kernel, stream, ids.size(), table, ids.data(), ids.size(), row_indices,
         new_row_indices);
}

void remove_present(cudaStream_t stream, const TableView& table, std::span<const Id> ids,
                    const RowIndex* row_indices) {
  launch(remove_kernel, stream, ids.size(), table, ids.data(), ids.size(), row_indices);
}

void rehash(cudaStream_t stream, const TableView& table, std::span<const Bucket> old_segment) {
  launch(rehash_kernel, stream, old_segment.size() * Bucket::kEntries, table, old_segment.data(),
         old_segment.size());
}

void open_row_indices(cudaStream_t stream, const RecordsView& records, RowIndex first,
                      std::size_t count) {
  launch(open_kernel, stream, count, records, first, count);
}

void list_row_indices(cudaStream_t stream, const RecordsView& records, RowIndex first,
                      std::size_t count, Generations wanted, RowIndex* row_indices, Id* ids) {
  launch(list_kernel, stream, count, records, first, count, wanted, row_indices, ids);
}

void narrow_row_indices(cudaStream_t stream, const RecordsView& records, RowIndex first,
                        Generations wanted, std::span<RowIndex> row_indices) {
  launch(narrow_kernel, stream, row_indices.size(), records, first, row_indices.size(), wanted,
         row_indices.data());
}

void report_rows(cudaStream_t stream, const RecordsView& records, std::uint32_t stamp,
                 std::uint64_t* host_word) {
  launch(report_kernel, stream, 1, records.rows, stamp, host_word);
}

void set_pointer(cudaStream_t stream, void** at, void* value) {
  launch(pointer_kernel, stream, 1, at, value);
}

}  // namespace embank::gpu
