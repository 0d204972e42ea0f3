#include "gpu/gpus.h"
#include "tests/gpu/support.h"

namespace embank::testing {
namespace {

class GpuBackend final : public Backend {
 public:
  enum class Way : std::uint8_t { direct, unaligned, spread, host };

  GpuBackend(std::string name, std::shared_ptr<gpu::Gpu> rows, std::shared_ptr<gpu::Gpu> caller,
             Way way)
      : name_(std::move(name)), rows_(std::move(rows)), caller_(std::move(caller)), way_(way) {}

  std::string name() const override { return name_; }

  std::unique_ptr<RowStore> make(const TableSpec& spec) const override {
    return gpu::make_row_store(spec, *rows_);
  }

  void push(RowStore& store, std::uint32_t dim, const std::vector<DeviceFeature>& features,
            const UpdateRule& rule) const override {
    const Caller caller(*caller_);
    DeviceTable table{dim, {}, way_ == Way::spread ? 3U : 1U};
    for (const DeviceFeature& feature : features) {
      table.features.push_back(caller.upload(feature, dim, shift()));
    }
    std::vector<DeviceDistinct> distinct = caller.batch->find_distinct({table}).value();
    if (!caller.batch->sum_gradients(distinct)) throw std::logic_error("a sum is not finite");
    auto [ids, shard_sizes, sums] = distinct[0];
    store.reserve(ids.size());
    if (way_ == Way::host) {
      ids = caller.batch->on_host<Id>(ids);
      sums = caller.batch->on_host<float>(sums);
      store.update({{ids}}, sums.data(), rule);
    } else {
      store.update({{ids}, OnDevice{{caller_->device()}}}, sums.data(), rule);
    }
    finish(store);
  }

  void pull(RowStore& store, std::uint32_t dim, const DeviceFeature& wanted) const override {
    if (way_ == Way::host && !wanted.bags) {
      store.read({{wanted.ids}}, {wanted.out});
      return finish(store);
    }
    const Caller caller(*caller_);
    DeviceBatch& batch = *caller.batch;
    const DeviceFeature feature = caller.upload(wanted, dim, shift());
    if (way_ == Way::spread) {
      const auto ids = batch.find_distinct({DeviceTable{dim, {}, 3, {feature}}}).value()[0].ids;
      float* const rows = batch.allocate(ids.size() * dim).data();
      store.read({{ids}, batch.mark()}, {rows});
      wait_until_queued(store);
      batch.spread_rows(0, rows);
    } else {
      feature.bags ? store.pool({{feature.ids}, batch.mark()}, *feature.bags, feature.out)
                   : store.read({{feature.ids}, batch.mark()}, {feature.out});
      wait_until_queued(store);
    }
    if (rows_of(wanted) > 0) batch.download(wanted.out, feature.out, rows_of(wanted) * dim * 4);
  }

 private:
  std::size_t shift() const { return way_ == Way::unaligned ? 1 : 0; }

  static void wait_until_queued(RowStore& store) { finish(store, RowStore::Until::queued); }

  std::string name_;
  std::shared_ptr<gpu::Gpu> rows_;
  std::shared_ptr<gpu::Gpu> caller_;
  Way way_;
};

}  // namespace

const std::vector<std::shared_ptr<Backend>>& backends() {
  // Never destroyed, because CUDA may have ended by then.
  static const auto* const all = [] {
    using Way = GpuBackend::Way;
    const Device last = gpu::count() - 1;
    const auto whole = std::make_shared<gpu::Gpu>(0);
    const auto small = std::make_shared<gpu::Gpu>(0, kSmall);
    const auto other = std::make_shared<gpu::Gpu>(last, kSmall);
    if (last > 0) other->set_link(0, true);
    return new std::vector<std::shared_ptr<Backend>>{
        std::make_shared<GpuBackend>("arrays on the GPU", whole, whole, Way::direct),
        std::make_shared<GpuBackend>("unaligned arrays", small, small, Way::unaligned),
        std::make_shared<GpuBackend>("arrays on the host", small, small, Way::host),
        std::make_shared<GpuBackend>("arrays on the last GPU", small, other, Way::spread)};
  }();
  return *all;
}

}  // namespace embank::testing
