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

__global__ void find_kernel(TableView table, const Id* ids, std::size_t count, Place* places) {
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
      const Place place = bucket.places[lane * 8 + first_byte(matches)];
      found = table.records.id(place) == id;
      if (found) places[i] = place;
    }
    if (__any_sync(group_mask<kProbers>(), found)) return;
    if (__any_sync(group_mask<kProbers>(), lane == kPassed && word == 0)) break;
  } while (probe.advance());
  if (lane == 0) places[i] = kNoPlace;
}

__global__ void present_kernel(const Place* places, std::size_t count, std::uint8_t* present) {
  if (thread_number() < count) present[thread_number()] = places[thread_number()] != kNoPlace;
}

// The id must be absent, and no kernel may be looking ids up.
__device__ void enter(const IndexView& index, Id id, Place place) {
  Probe probe(index, id);
  do {
    Bucket& bucket = probe.bucket();
    for (unsigned w = 0; w < Bucket::kDigestWords; ++w) {
      std::uint64_t word = Atomic<std::uint64_t>(bucket.head[w]).load(kRelaxed);
      while (const std::uint64_t empty = matching_bytes(word, 0)) {
        const unsigned byte = first_byte(empty);
        const std::uint64_t taken = word | probe.digest() << (8 * byte);
        if (Atomic<std::uint64_t>(bucket.head[w]).compare_exchange_strong(word, taken, kRelaxed)) {
          bucket.places[w * 8 + byte] = place;
          return;
        }
      }
    }
    Atomic<std::uint64_t>(bucket.head[kPassed]).fetch_add(1, kRelaxed);
  } while (probe.advance());
  __trap();  // The host keeps a quarter of each segment free.
}

__device__ void strike_out(const IndexView& index, Id id, Place place) {
  Probe probe(index, id);
  do {
    Bucket& bucket = probe.bucket();
    for (unsigned w = 0; w < Bucket::kDigestWords; ++w) {
      const std::uint64_t word = Atomic<std::uint64_t>(bucket.head[w]).load(kRelaxed);
      for (auto left = matching_bytes(word, probe.digest()); left != 0; left &= left - 1) {
        const unsigned byte = first_byte(left);
        if (bucket.places[w * 8 + byte] != place) continue;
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

__global__ void add_kernel(TableView table, const Id* ids, std::size_t count, Place* places,
                           Place* new_places) {
  const std::size_t i = thread_number();
  const bool absent = i < count && places[i] == kNoPlace;
  const std::uint32_t position = step_rows(*table.records.rows, absent, true);
  if (i >= count) return;
  const Place place = absent ? table.records.spare(position) : kNoPlace;
  new_places[i] = place;
  // In the first generation, every stored row bears it already.
  if (absent || table.records.current > 1) {
    table.records.generation(absent ? place : places[i]) = table.records.current;
  }
  if (!absent) return;
  places[i] = place;
  table.records.id(place) = ids[i];
  enter(table.index, ids[i], place);
}

__global__ void remove_kernel(TableView table, const Id* ids, std::size_t count,
                              const Place* places) {
  const std::size_t i = thread_number();
  const Place place = i < count ? places[i] : kNoPlace;
  const std::uint32_t position = step_rows(*table.records.rows, place != kNoPlace, false);
  if (place == kNoPlace) return;
  table.records.spare(position) = place;
  table.records.generation(place) = 0;
  strike_out(table.index, ids[i], place);
}

__global__ void rehash_kernel(TableView table, const Bucket* old_buckets, std::size_t count) {
  if (thread_number() >= count * Bucket::kEntries) return;
  const Bucket& bucket = old_buckets[thread_number() / Bucket::kEntries];
  const std::size_t entry = thread_number() % Bucket::kEntries;
  if ((bucket.head[entry / 8] >> (entry % 8 * 8) & 0xff) == 0) return;
  const Place place = bucket.places[entry];
  enter(table.index, table.records.id(place), place);
}

__global__ void open_kernel(RecordsView records, Place first, std::size_t count) {
  if (thread_number() >= count) return;
  const auto place = static_cast<Place>(first + thread_number());
  records.spare(place) = place;
  records.generation(place) = 0;
}

__global__ void list_kernel(RecordsView records, Place first, std::size_t count, Generations wanted,
                            Place* places, Id* ids) {
  const std::size_t i = thread_number();
  if (i >= count) return;
  const auto place = static_cast<Place>(first + i);
  const bool live = wanted.include(records.generation(place));
  places[i] = live ? place : kNoPlace;
  ids[i] = live ? records.id(place) : 0;
}

__global__ void narrow_kernel(RecordsView records, Place first, std::size_t count,
                              Generations wanted, Place* places) {
  if (thread_number() >= count) return;
  Place& place = places[thread_number()];
  if (place == kNoPlace) return;
  if (place < first || !wanted.include(records.generation(place))) place = kNoPlace;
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

void find_places(cudaStream_t stream, const TableView& table, std::span<const Id> ids,
                 Place* places) {
  if (table.index.segments != nullptr) {
    launch(find_kernel, stream, ids.size() * kProbers, table, ids.data(), ids.size(), places);
  } else if (!ids.empty()) {
    static_assert(kNoPlace == 0xffffffff);
    check(cudaMemsetAsync(places, 0xff, ids.size() * sizeof(Place), stream));
  }
}

void mark_present(cudaStream_t stream, std::span<const Place> places, std::uint8_t* present) {
  launch(present_kernel, stream, places.size(), places.data(), places.size(), present);
}

void add_absent(cudaStream_t stream, const TableView& table, std::span<const Id> ids, Place* places,
                Place* new_places) {
  launch(add_kernel, stream, ids.size(), table, ids.data(), ids.size(), places, new_places);
}

void remove_present(cudaStream_t stream, const TableView& table, std::span<const Id> ids,
                    const Place* places) {
  launch(remove_kernel, stream, ids.size(), table, ids.data(), ids.size(), places);
}

void rehash(cudaStream_t stream, const TableView& table, std::span<const Bucket> old_segment) {
  launch(rehash_kernel, stream, old_segment.size() * Bucket::kEntries, table, old_segment.data(),
         old_segment.size());
}

void open_places(cudaStream_t stream, const RecordsView& records, Place first, std::size_t count) {
  launch(open_kernel, stream, count, records, first, count);
}

void list_places(cudaStream_t stream, const RecordsView& records, Place first, std::size_t count,
                 Generations wanted, Place* places, Id* ids) {
  launch(list_kernel, stream, count, records, first, count, wanted, places, ids);
}

void narrow_places(cudaStream_t stream, const RecordsView& records, Place first, Generations wanted,
                   std::span<Place> places) {
  launch(narrow_kernel, stream, places.size(), records, first, places.size(), wanted,
         places.data());
}

void report_rows(cudaStream_t stream, const RecordsView& records, std::uint32_t stamp,
                 std::uint64_t* host_word) {
  launch(report_kernel, stream, 1, records.rows, stamp, host_word);
}

void set_pointer(cudaStream_t stream, void** at, void* value) {
  launch(pointer_kernel, stream, 1, at, value);
}

}  // namespace embank::gpu
