#include <atomic>
#include <cstring>

#include "core/kernels/distinct.h"
#include "core/kernels/hash.h"
#include "core/model/errors.h"
#include "gpu/kernels/index.h"
#include "gpu/kernels/records.h"
#include "gpu/table_memory.h"
#include "gpu/transfer.h"

namespace embank::gpu {
namespace {

// What queued kernels know of the shard: a copy, since it may have grown by the time that they run.
struct View {
  TableView table;
  RowFormat format;
  Gpu::Workspace workspace;

  Found at(std::span<const Id> ids, const RowIndex* row_indices) const {
    return {table.records, format, ids.data(), row_indices, ids.size()};
  }
  Found find(cudaStream_t stream, std::span<const Id> ids) const {
    find_row_indices(stream, table, ids, workspace.row_indices);
    return at(ids, workspace.row_indices);
  }
  Found find_or_add(cudaStream_t stream, std::span<const Id> ids) const {
    find_row_indices(stream, table, ids, workspace.row_indices);
    add_absent(stream, table, ids, workspace.row_indices, workspace.new_row_indices);
    return at(ids, workspace.row_indices);
  }
};

// Only the GPU knows how many ids of a batch were new. It reports its count after each change, and
// until then every id counts as new. So reserving room never waits for it.
class RowCount {
 public:
  explicit RowCount(Gpu& gpu) : gpu_(gpu) {}
  RowCount(const RowCount&) = delete;
  RowCount& operator=(const RowCount&) = delete;
  ~RowCount() {
    if (word_ == nullptr) return;
    gpu_.queue().when_finished([&gpu = gpu_, word = word_](auto&&) { gpu.give_back(word); });
  }

  // Call this before the first change.
  void prepare() {
    if (word_ == nullptr) word_ = gpu_.take_host_word();
  }

  void note_change(std::size_t ids_offered, const RecordsView& records) {
    offered_ += static_cast<std::uint32_t>(ids_offered);
    gpu_.queue().launch([records, stamp = offered_, word = word_](cudaStream_t stream) {
      report_rows(stream, records, stamp, word);
    });
  }

  // Exact once the queue has finished.
  std::size_t at_most() const {
    if (word_ == nullptr) return 0;
    const std::uint64_t report = std::atomic_ref(*word_).load(std::memory_order_relaxed);
    return (report & 0xffffffff) + static_cast<std::uint32_t>(offered_ - (report >> 32));
  }

 private:
  Gpu& gpu_;
  std::uint64_t* word_ = nullptr;
  std::uint32_t offered_ = 0;  // It may wrap round.
};

class GpuRowStore final : public RowStore {
 public:
  GpuRowStore(const TableSpec& spec, Gpu& gpu)
      : gpu_(gpu),
        format_(padded(row_format(spec))),
        seed_(spec.seed.value()),
        count_(gpu),
        memory_(gpu, format_.record_bytes) {}

  bool works_in_background() const override { return true; }

  void when_done(Until until, Done done) override {
    if (until == Until::queued) return gpu_.queue().when_launched(std::move(done));
    gpu_.queue().when_finished(std::move(done));
  }

  void usage(ShardUsage& out) const override {
    const std::size_t bytes =
        memory_.index_bytes() +
        memory_.row_capacity() * (format_.record_bytes + RecordsView::kExtraBytes);
    out = {0, bytes, gpu_.device()};
    // The count is copied in the stream's order, so that later changes do not show in it.
    const std::uint32_t* const rows = memory_.view().records.rows;
    if (rows == nullptr) return;
    gpu_.queue().add([&out, rows](WorkQueue::Trip& trip) {
      const WorkQueue::Staging at = trip.stage(0, sizeof *rows);
      trip.launch([=](cudaStream_t stream) {
        check(cudaMemcpyAsync(at.device_out, rows, sizeof *rows, cudaMemcpyDeviceToDevice, stream));
      });
      trip.on_return([&out, at] { out.rows = *reinterpret_cast<std::uint32_t*>(at.host_out); });
    });
  }

  void reserve(std::size_t more) override {
    gpu_.queue().check_intact();
    if (try_to_reserve(more)) return;
    // The one place that waits for the GPU: queued work may free memory, or add fewer rows.
    gpu_.queue().wait_until_finished();
    gpu_.trim();
    if (try_to_reserve(more)) return;
    gpu_.queue().wait_until_finished();
    gpu_.trim();
    throw Error(ErrorKind::out_of_capacity,
                concat("the memory of ", device_name(gpu_.device()), " is full: it has ",
                       format_bytes(gpu_.free_bytes()), " free, and room for ", more,
                       " more rows takes at least ",
                       format_bytes(memory_.bytes_to_grow(count_.at_most() + more))));
  }

  void read(const Batch& batch, Columns<float> out) const override {
    for_each_piece(gpu_, batch, Matrices::of(out, format_),
                   [shard = view()](cudaStream_t stream, auto ids, const Pointers& rows) {
                     read_found(stream, shard.find(stream, ids), as_columns<float>(rows));
                   });
  }

  void pool(const Batch& batch, const BagLayout& bags, float* out) const override {
    // A bag is pooled in one go, so all ids are looked up first.
    const BufferPtr own_row_indices = batch.size() > gpu_.sizes().piece_ids
                                          ? gpu_.allocate(batch.size() * sizeof(RowIndex))
                                          : nullptr;
    RowIndex* const row_indices =
        own_row_indices ? own_row_indices->data<RowIndex>() : gpu_.workspace().row_indices;
    launch_on_batch(gpu_, batch, [=, shard = view(), ids = batch.ids](cudaStream_t stream) {
      find_row_indices(stream, shard.table, ids, row_indices);
      pool_found(stream, shard.at(ids, row_indices), bags, out);
    });
  }

  void contains(const Batch& batch, std::uint8_t* out) const override {
    for_each_piece(gpu_, batch, {Matrices::Way::out, {reinterpret_cast<std::byte*>(out)}, {1}},
                   [shard = view()](cudaStream_t stream, auto ids, const Pointers& flags) {
                     mark_present(stream, {shard.find(stream, ids).row_indices, ids.size()},
                                  reinterpret_cast<std::uint8_t*>(flags[0]));
                   });
  }

  void update(const Batch& batch, const float* grads, const UpdateRule& rule) override {
    if (batch.size() == 0) return;
    UpdateRule seeded = rule;
    seeded.rounding_key = derive_key(seed_, rule.rounding_key);
    for_each_piece(gpu_, batch, Matrices::of(Columns<const float>{grads}, format_),
                   [shard = view(), seeded](cudaStream_t stream, auto ids, const Pointers& rows) {
                     const Found found = shard.find_or_add(stream, ids);
                     write_found(stream, shard.at(ids, shard.workspace.new_row_indices), {});
                     update_found(stream, found, seeded, as_columns<const float>(rows).rows,
                                  shard.workspace.rates);
                   });
    count_.note_change(batch.size(), memory_.view().records);
  }

  void assign(Selection batch, Columns<const float> in) override {
    if (batch.size() == 0) return;
    const Distinct distinct = find_distinct({&batch.ids, 1});
    const auto last = Array<std::uint32_t>::uninitialized(distinct.ids.size());
    for (std::size_t i = 0; i < batch.size(); ++i) {
      last[distinct.numbers[i]] = static_cast<std::uint32_t>(batch.position(i));
    }
    for_each_piece(gpu_, {{distinct.ids, last.data()}}, Matrices::of(in, format_),
                   [shard = view(), kept = std::pair(distinct.ids, last)](
                       cudaStream_t stream, auto ids, const Pointers& rows) {
                     write_found(stream, shard.find_or_add(stream, ids),
                                 as_columns<const float>(rows));
                   });
    count_.note_change(distinct.ids.size(), memory_.view().records);
  }

  void remove(std::span<const Id> ids) override {
    if (ids.empty() || memory_.row_capacity() == 0) return;
    const Array<const Id> distinct = find_distinct({&ids, 1}).ids;
    for_each_piece(gpu_, {{distinct}}, {},
                   [shard = view(), distinct](cudaStream_t stream, auto some, const Pointers&) {
                     remove_present(stream, shard.table, some,
                                    shard.find(stream, some).row_indices);
                   });
    count_.note_change(0, memory_.view().records);
  }

  std::size_t row_index_end() const override { return row_index_end_; }

  void set_generation(Generation generation) override {
    generation_ = std::max<Generation>(generation, 1);  // 0 marks a free row index.
  }

  void scan(std::size_t first, std::size_t count, Generations wanted,
            const Page& out) const override {
    fill_page(count, out,
              [=, records = view().table.records](cudaStream_t stream, std::size_t done,
                                                  std::span<Id> ids, RowIndex* row_indices) {
                list_row_indices(stream, records, static_cast<RowIndex>(first + done), ids.size(),
                                 wanted, row_indices, ids.data());
              });
  }

  void select(const Batch& batch, std::size_t first_row_index, Generations wanted,
              const Page& out) const override {
    fill_page(batch.size(), out,
              [=, table = view().table, here = gpu_.device()](
                  cudaStream_t stream, std::size_t done, std::span<Id> ids, RowIndex* row_indices) {
                const Id* const from = batch.ids.data() + done;
                check(batch.device
                          ? cudaMemcpyPeerAsync(ids.data(), here, from, batch.device->stream.device,
                                                ids.size_bytes(), stream)
                          : cudaMemcpyAsync(ids.data(), from, ids.size_bytes(),
                                            cudaMemcpyHostToDevice, stream));
                find_row_indices(stream, table, ids, row_indices);
                narrow_row_indices(stream, table.records, static_cast<RowIndex>(first_row_index),
                                   wanted, {row_indices, ids.size()});
              });
  }

  // Records are not rewritten in place: memory that was freed on the way could go to another
  // program, and leave the change half applied.
  Reformat prepare_reformat(const TableSpec& spec, std::size_t kept_slots,
                            std::size_t more) override {
    const RowFormat format = padded(row_format(spec));
    if (!keeps_records(format_, format, kept_slots)) return nullptr;
    if (more > 0) reserve(more);
    return [this, format, seed = spec.seed.value()] {
      format_ = format;
      seed_ = seed;
    };
  }

 private:
  // Lists the ids and row indices of the candidates, leaving out the first `done`.
  using List = std::function<void(cudaStream_t, std::size_t done, std::span<Id>, RowIndex*)>;

  View view() const {
    View shard{memory_.view(), format_, gpu_.workspace()};
    shard.table.records.current = generation_;
    return shard;
  }

  void fill_page(std::size_t candidates, const Page& out, List list) const {
    *out.found = 0;
    const Matrices matrices = Matrices::of(out.columns, format_);
    const std::size_t most = matrices.rows_per_trip(gpu_.sizes(), sizeof(Id) + sizeof(RowIndex));
    gpu_.queue().add([=, shard = view()](WorkQueue::Trip& trip) {
      for (std::size_t done = 0; done < candidates; done += most) {
        fill_piece(trip, shard, list, done, std::min(most, candidates - done), matrices, out);
      }
    });
  }

  bool try_to_reserve(std::size_t more) {
    // Asking first keeps a hopeless request from taking all that the trainer has left.
    constexpr std::size_t kWorthAsking = std::size_t{256} << 20;
    const std::size_t rows = count_.at_most() + more;
    if (rows > kNoRowIndex) throw shard_is_full();
    if (!memory_.has_room(rows)) {
      const std::size_t bytes = memory_.bytes_to_grow(rows);
      if (bytes > kWorthAsking && bytes > gpu_.free_bytes()) return false;
      try {
        count_.prepare();
        memory_.grow(rows);
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::out_of_capacity) throw;
        return false;
      }
    }
    row_index_end_ = std::max(row_index_end_, rows);
    return true;
  }

  // Every candidate is downloaded, and the host keeps those that have a row.
  static void fill_piece(WorkQueue::Trip& trip, const View& shard, const List& list,
                         std::size_t done, std::size_t count, const Matrices& matrices,
                         const Page& out) {
    const std::size_t row_indices_at = aligned(count * sizeof(Id));
    const std::size_t rows_at = row_indices_at + aligned(count * sizeof(RowIndex));
    const WorkQueue::Staging at = trip.stage(0, rows_at + matrices.packed_bytes(count));
    trip.launch([=](cudaStream_t stream) {
      auto* const ids = reinterpret_cast<Id*>(at.device_out);
      auto* const row_indices = reinterpret_cast<RowIndex*>(at.device_out + row_indices_at);
      list(stream, done, {ids, count}, row_indices);
      read_found(stream, shard.at({ids, count}, row_indices),
                 as_columns<float>(matrices.packed_at(at.device_out + rows_at, count)));
    });
    trip.on_return([=] {
      const auto* const ids = reinterpret_cast<const Id*>(at.host_out);
      const auto* const row_indices =
          reinterpret_cast<const RowIndex*>(at.host_out + row_indices_at);
      const Pointers rows = matrices.packed_at(at.host_out + rows_at, count);
      for (std::size_t i = 0; i < count; ++i) {
        if (row_indices[i] == kNoRowIndex) continue;
        const std::size_t row = (*out.found)++;
        out.ids[row] = ids[i];
        matrices.for_each([&](std::size_t m) {
          const std::size_t bytes = matrices.row_bytes[m];
          std::memcpy(matrices.data[m] + row * bytes, rows[m] + i * bytes, bytes);
        });
      }
    });
  }

  Gpu& gpu_;
  RowFormat format_;
  std::uint64_t seed_;
  Generation generation_ = 1;
  RowCount count_;  // Destroyed after `memory_`: its wait is what frees that memory.
  TableMemory memory_;
  std::size_t row_index_end_ = 0;  // An upper bound, since freed indices are reused first.
};

}  // namespace

std::unique_ptr<RowStore> make_row_store(const TableSpec& spec, Gpu& gpu) {
  return std::make_unique<GpuRowStore>(spec, gpu);
}

}  // namespace embank::gpu
