#include "core/cluster/routing.h"
#include "core/model/errors.h"
#include "gpu/gpu.h"
#include "gpu/kernels/records.h"
#include "gpu/kernels/sums.h"

namespace embank::gpu {
namespace {

// A call's tables, with their entries and owners numbered consecutively across all of them.
struct Layout {
  std::vector<FeatureView> views;
  std::vector<std::uint32_t> first_entries;  // Of each table, and then the total.
  std::size_t owners = 0;
  std::size_t longest = 0;
  bool sharded = false;
  bool needs_check = false;

  Layout() = default;
  explicit Layout(const std::vector<DeviceTable>& tables) {
    std::size_t entries = 0;
    for (const DeviceTable& table : tables) {
      first_entries.push_back(static_cast<std::uint32_t>(entries));
      for (const DeviceFeature& feature : table.features) {
        add(table, feature, entries);
        entries += feature.ids.size();
      }
      owners += table.shards;
      sharded = sharded || table.shards > 1;
    }
    if (entries > kMaxBatchIds) {
      throw invalid_argument("a call may hold at most ", kMaxBatchIds, " ids on one GPU");
    }
    first_entries.push_back(static_cast<std::uint32_t>(entries));
  }

  void add(const DeviceTable& table, const DeviceFeature& feature, std::size_t first_entry) {
    const BagLayout bags = feature.bags.value_or(BagLayout());
    views.push_back({.ids = feature.ids.data(),
                     .offsets = bags.offsets.data(),
                     .weights = bags.weights,
                     .grads = feature.grads,
                     .vocabulary_size = table.vocabulary_size.value_or(0),
                     .bags = feature.bags ? bags.offsets.size() - 1 : 0,
                     .count = static_cast<std::uint32_t>(feature.ids.size()),
                     .first_entry = static_cast<std::uint32_t>(first_entry),
                     .dim = table.dim,
                     .first_owner = static_cast<std::uint32_t>(owners),
                     .shards = table.shards,
                     .combiner = bags.combiner});
    longest = std::max({longest, feature.ids.size(), bags.offsets.size()});
    needs_check = needs_check || feature.bags || table.vocabulary_size;
  }
};

class GpuBatch final : public DeviceBatch {
 public:
  GpuBatch(Gpu& gpu, DeviceStream stream, std::function<void()> keep_waiting)
      : gpu_(gpu),
        where_(stream),
        stream_(cuda_stream(stream)),
        keep_waiting_(std::move(keep_waiting)) {}

  bool is_valid(const std::vector<DeviceTable>& tables) override {
    const CurrentDevice current(where_.device);
    const Layout layout(tables);
    if (!layout.needs_check) return true;
    std::uint32_t* const flag = zeroed_words(1);
    check_features(stream_, upload_features(layout), flag);
    return on_host<std::uint32_t>({flag, 1})[0] == 0;
  }

  std::optional<std::vector<DeviceDistinct>> find_distinct(
      const std::vector<DeviceTable>& tables) override {
    const CurrentDevice current(where_.device);
    tables_ = tables;
    layout_ = Layout(tables);
    features_ = upload_features(layout_);
    const std::size_t entries = layout_.first_entries.back();
    // A flag, and then the end of each owner's numbers: all that the host needs, in one copy.
    flag_ = zeroed_words(1 + layout_.owners);
    if (layout_.needs_check) check_features(stream_, features_, flag_);
    const BufferPtr ids = results_.emplace_back(scratch(entries * sizeof(Id)));
    if (entries > 0) {
      sorted_ = sort_entries(stream_, features_, entries, layout_.owners, layout_.sharded,
                             ids->data<Id>(), flag_ + 1, allocator());
    }
    const auto summary = on_host<std::uint32_t>({flag_, 1 + layout_.owners});
    if (summary[0] != 0) return std::nullopt;

    std::vector<DeviceDistinct> distinct(tables.size());
    const std::uint32_t* owner_end = summary.data() + 1;
    std::uint32_t end = 0;
    first_numbers_ = {0};
    for (std::size_t t = 0; t < tables.size(); ++t) {
      const std::uint32_t first = end;
      for (std::uint32_t shard = 0; shard < tables[t].shards; ++shard, ++owner_end) {
        distinct[t].shard_sizes.push_back(*owner_end > 0 ? *owner_end - end : 0);
        end = std::max(end, *owner_end);
      }
      distinct[t].ids = {ids, ids->data<const Id>() + first, end - first};
      first_numbers_.push_back(end);
    }
    return distinct;
  }

  bool sum_gradients(std::vector<DeviceDistinct>& distinct) override {
    const CurrentDevice current(where_.device);
    auto* const terms = scratch(layout_.first_entries.back() * sizeof(Term))->data<Term>();
    list_terms(stream_, features_, sorted_.ranks, terms, flag_);
    for (std::size_t first = 0, end = 0; first < tables_.size(); first = end) {
      const std::uint32_t dim = tables_[first].dim;
      while (end < tables_.size() && tables_[end].dim == dim) ++end;
      const Stretch stretch = stretch_of(first, end);
      const std::size_t rows = stretch.end_number - stretch.first_number;
      const BufferPtr sums = results_.emplace_back(scratch(rows * dim * sizeof(float)));
      sum_terms(stream_, sorted_, terms, stretch, sums->data<float>(), flag_, allocator());
      for (std::size_t t = first; t < end; ++t) {
        const std::size_t row = first_numbers_[t] - stretch.first_number;
        distinct[t].sums = {sums, sums->data<const float>() + row * dim,
                            distinct[t].ids.size() * dim};
      }
    }
    const bool finite = on_host<std::uint32_t>({flag_, 1})[0] == 0;
    // The caller may destroy its stream before the shards are done with these.
    for (const BufferPtr& result : results_) result->move_to(gpu_.queue().stream());
    return finite;
  }

  void spread_rows(std::size_t table, const float* rows) override {
    const CurrentDevice current(where_.device);
    const std::uint32_t dim = tables_[table].dim;
    const std::uint32_t* numbers = sorted_.numbers + layout_.first_entries[table];
    for (const DeviceFeature& feature : tables_[table].features) {
      const NumberedRows source{rows, numbers, first_numbers_[table], dim};
      if (feature.bags) {
        pool_matrix(stream_, source, *feature.bags, feature.out);
      } else {
        expand_matrix(stream_, source, feature.ids.size(), feature.out);
      }
      numbers += feature.ids.size();
    }
  }

  std::span<float> allocate(std::size_t count) override {
    return {scratch(count * sizeof(float))->data<float>(), count};
  }

  OnDevice mark() override {
    const CurrentDevice current(where_.device);
    Event event = make_event();
    check(cudaEventRecord(event.get(), stream_));
    return {where_, share(std::move(event), where_.device)};
  }

  void upload(void* to, const void* from, std::size_t bytes) override {
    const CurrentDevice current(where_.device);
    // From pageable memory, the driver has taken its copy by the time that this returns.
    if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream_));
  }

  void download(void* to, const void* from, std::size_t bytes) override {
    const CurrentDevice current(where_.device);
    wait();  // The copy would wait too, but with no deadline.
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream_));
    check(cudaStreamSynchronize(stream_));
  }

 private:
  // It spins at first, as CUDA's own waits do, because waking takes longer than most kernels.
  void wait() {
    using namespace std::chrono_literals;
    const OnDevice passed = mark();
    const auto start = std::chrono::steady_clock::now();
    auto next_question = start + 20ms;
    while (true) {
      const cudaError_t status = cudaEventQuery(static_cast<cudaEvent_t>(passed.ready.get()));
      if (status != cudaErrorNotReady) return check(status);
      cudaGetLastError();
      const auto now = std::chrono::steady_clock::now();
      if (now > next_question) {
        keep_waiting_();
        next_question = now + 20ms;
      }
      now < start + 2ms ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
    }
  }

  BufferPtr scratch(std::size_t bytes) {
    return buffers_.emplace_back(gpu_.allocate_scratch(bytes, where_));
  }

  Allocate allocator() {
    return [this](std::size_t bytes) -> void* { return scratch(bytes)->data(); };
  }

  std::uint32_t* zeroed_words(std::size_t count) {
    const BufferPtr words = scratch(count * sizeof(std::uint32_t));
    check(cudaMemsetAsync(words->data(), 0, words->size(), stream_));
    return words->data<std::uint32_t>();
  }

  Features upload_features(const Layout& layout) {
    const BufferPtr views = scratch(layout.views.size() * sizeof(FeatureView));
    upload(views->data(), layout.views.data(), views->size());
    return {views->data<FeatureView>(), static_cast<std::uint32_t>(layout.views.size()),
            layout.longest};
  }

  Stretch stretch_of(std::size_t first, std::size_t end) const {
    Stretch stretch{layout_.first_entries[first], layout_.first_entries[end], first_numbers_[first],
                    first_numbers_[end], tables_[first].dim};
    for (std::size_t t = first; t < end; ++t) {
      for (const DeviceFeature& feature : tables_[t].features) {
        if (reinterpret_cast<std::uintptr_t>(feature.grads) % 16 != 0) stretch.aligned = false;
      }
    }
    return stretch;
  }

  Gpu& gpu_;
  DeviceStream where_;
  cudaStream_t stream_;
  std::function<void()> keep_waiting_;
  std::vector<BufferPtr> buffers_;
  std::vector<BufferPtr> results_;  // The buffers that outlive this object, in a push.

  std::vector<DeviceTable> tables_;
  Layout layout_;
  Features features_;
  SortedEntries sorted_;
  std::vector<std::uint32_t> first_numbers_;  // Of each table, and then the total.
  std::uint32_t* flag_ = nullptr;
};

}  // namespace

std::unique_ptr<DeviceBatch> make_batch(Gpu& gpu, DeviceStream stream,
                                        std::function<void()> keep_waiting) {
  if (cuda_stream(stream) == cudaStreamPerThread) {
    throw invalid_argument("the per-thread default stream cannot be used: pass another stream");
  }
  const CurrentDevice current(stream.device);
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(cuda_stream(stream), &capture));
  if (capture != cudaStreamCaptureStatusNone) {
    throw invalid_argument("a call to the store cannot be captured in a CUDA graph");
  }
  return std::make_unique<GpuBatch>(gpu, stream, std::move(keep_waiting));
}

}  // namespace embank::gpu
