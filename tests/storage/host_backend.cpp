#include "core/kernels/distinct.h"
#include "tests/storage/backend.h"

namespace embank::testing {
namespace {

class HostBackend final : public Backend {
 public:
  std::string name() const override { return "host"; }

  std::unique_ptr<RowStore> make(const TableSpec& spec) const override {
    return make_host_row_store(spec);
  }

  void push(RowStore& store, std::uint32_t dim, const std::vector<DeviceFeature>& features,
            const UpdateRule& rule) const override {
    std::vector<std::span<const Id>> batches;
    batches.reserve(features.size());
    for (const DeviceFeature& feature : features) batches.push_back(feature.ids);
    const Distinct distinct = find_distinct(batches);
    std::vector<float> summed(distinct.ids.size() * dim);
    GradientSums sums(summed.data(), distinct.ids.size(), dim);
    const std::uint32_t* numbers = distinct.numbers.data();
    for (const DeviceFeature& feature : features) {
      feature.bags ? add_bag_gradients(sums, numbers, *feature.bags, {feature.grads, sums.dim})
                   : add_gradients(sums, numbers, {feature.ids}, {feature.grads, sums.dim});
      numbers += feature.ids.size();
    }
    sums.finish();
    store.reserve(distinct.ids.size());
    store.update({{distinct.ids}}, summed.data(), rule);
  }

  void pull(RowStore& store, std::uint32_t, const DeviceFeature& feature) const override {
    feature.bags ? store.pool({{feature.ids}}, *feature.bags, feature.out)
                 : store.read({{feature.ids}}, {feature.out});
  }
};

}  // namespace

const std::vector<std::shared_ptr<Backend>>& backends() {
  static const std::vector<std::shared_ptr<Backend>> all{std::make_shared<HostBackend>()};
  return all;
}

}  // namespace embank::testing
