#include "gpu/self_check.h"

#include <cstring>

#include "core/kernels/hash.h"
#include "core/model/errors.h"
#include "gpu/gpu.h"
#include "gpu/reference_table.h"

namespace embank::gpu {
namespace {

std::vector<Optimizer> one_of_each_formula() {
  using Kind = Optimizer::Kind;
  std::vector<Optimizer> all{Optimizer::sgd(0.1), Optimizer::rowwise_adagrad(0.1),
                             Optimizer::ftrl(0.1), Optimizer::adam(0.1), Optimizer::adam(0.1)};
  all.back().amsgrad = true;
  for (const auto flavor : {Optimizer::Flavor::torch, Optimizer::Flavor::tensorflow}) {
    all.push_back(Optimizer::of(Kind::adagrad, flavor));
    all.emplace_back(Optimizer::of(Kind::sgd, flavor)).momentum = 0.9;
  }
  return all;
}

// One table, taken through each of its calls beside a ReferenceTable.
class Trial {
 public:
  Trial(Gpu& gpu, const TableSpec& spec, Id count = kRunLength + 40)
      : gpu_(gpu), spec_(spec), reference_(spec), store_(make_row_store(spec, gpu)) {
    // One id has more than a run of duplicates.
    for (Id i = 0; i < count; ++i) {
      ids_.push_back(i < 24 ? (i % 20 - 10) * (Id{1} << 59) : 7 + i / 200 * (i % 3));
    }
    for (const std::int64_t id : {3, 4}) ids_.push_back(id);
    offsets_ = {0, 5, 5, 24, static_cast<std::int64_t>(ids_.size())};
  }
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial() { gpu_.queue().wait_until_finished(); }

  void run() {
    const std::vector<float> rows = numbers(2);
    const std::vector<Id> assigned{3, 4};
    store_->reserve(2);
    store_->assign({assigned}, {rows.data()});
    finish();
    reference_.assign(assigned, rows);

    const auto batch = make_batch(gpu_, {gpu_.device()}, [] {});
    const std::vector<float> weights = numbers(ids_.size(), 1);
    const BagLayout bags{offsets_, weights.data(), Combiner::sqrtn};
    const DeviceFeature plain{upload<Id>(*batch, ids_)};
    const DeviceFeature pooled{plain.ids,
                               BagLayout{upload<std::int64_t>(*batch, offsets_),
                                         upload<float>(*batch, weights).data(), bags.combiner}};
    check_push(*batch, plain, pooled, bags);
    check_pulls(*batch, plain, pooled, bags);
    check_contents(assigned);
  }

  void run_from(Gpu& caller) {
    const auto batch = make_batch(caller, {caller.device()}, [] {});
    const std::vector<float> rows = reference_.read(ids_);
    const std::span<float> out = batch->allocate(rows.size());
    store_->read({{upload<Id>(*batch, ids_)}, batch->mark()}, {out.data()});
    finish();
    expect_same(batch->on_host<float>(out), rows, "a read");
  }

 private:
  void check_push(DeviceBatch& batch, DeviceFeature plain, DeviceFeature pooled,
                  const BagLayout& bags) {
    const std::vector<float> grads = numbers(ids_.size());
    plain.grads = pooled.grads = upload<float>(batch, grads).data();
    auto distinct = batch.find_distinct({DeviceTable{spec_.dim, {}, 2, {plain, pooled}}});
    expect(distinct && batch.sum_gradients(*distinct), "the check of a push");
    const DeviceDistinct& sums = distinct->front();
    const UpdateRule rule = update_rule(spec_.optimizer, spec_.optimizer.lr, 1);
    store_->reserve(sums.ids.size());
    store_->update({{sums.ids}, OnDevice{{gpu_.device()}}}, sums.sums.data(), rule);
    finish();
    reference_.push({{ids_, std::nullopt, grads.data()}, {ids_, bags, grads.data()}}, rule);
  }

  void check_pulls(DeviceBatch& batch, DeviceFeature plain, DeviceFeature pooled,
                   const BagLayout& bags) {
    const std::vector<Id> removed{ids_[0], ids_[1]};
    store_->remove(removed);
    finish();
    reference_.remove(removed);
    const std::vector<float> rows = reference_.read(ids_);
    const std::vector<float> sums = reference_.pool(ids_, bags);

    const std::span<float> out = batch.allocate(rows.size());
    store_->pool({{plain.ids}, batch.mark()}, *pooled.bags, out.data());
    finish();
    expect_same(batch.on_host<float>(out.first(sums.size())), sums, "a pooled read");

    plain.out = out.data();
    pooled.out = batch.allocate(sums.size()).data();
    const auto distinct = batch.find_distinct({DeviceTable{spec_.dim, {}, 1, {plain, pooled}}});
    expect(distinct.has_value(), "the check of a pull");
    float* const fetched = batch.allocate(rows.size()).data();
    store_->read({{distinct->front().ids}, batch.mark()}, {fetched});
    finish();
    batch.spread_rows(0, fetched);
    expect_same(batch.on_host<float>(out), rows, "a read");
    expect_same(batch.on_host<float>({pooled.out, sums.size()}), sums, "pooling");
    expect(!batch.is_valid({DeviceTable{spec_.dim, 7, 1, {plain}}}), "the check of a vocabulary");
  }

  void check_contents(const std::vector<Id>& stored) {
    const RowFormat format = row_format(spec_);
    const std::size_t end = store_->row_index_end();
    std::vector<Id> ids(end);
    std::vector<std::vector<float>> slots(format.slots,
                                          std::vector<float>(end * format.slot_width));
    std::size_t found = 0;
    RowStore::Page page{ids.data(), {}, &found};
    for (std::size_t s = 0; s < slots.size(); ++s) page.columns.slots.at(s) = slots[s].data();
    const std::vector<Id> asked{stored[0], ids_[0]};
    std::array<std::uint8_t, 2> present{};
    std::vector<Id> selected(asked.size());
    std::size_t selected_count = 0;
    store_->select({{asked}}, 0, {}, {selected.data(), {}, &selected_count});
    store_->scan(0, end, {}, page);
    store_->contains({{asked}}, present.data());
    finish();
    expect(found == reference_.size() && present[0] == 1 && present[1] == 0 && selected_count == 1,
           "the index");
    ids.resize(found);
    for (std::size_t s = 0; s < slots.size(); ++s) {
      expect_same({slots[s].data(), found * format.slot_width}, reference_.read_slot(ids, s),
                  "the optimizer's state");
    }
  }

  // Between 1/16 and 1, with every bit in use.
  std::vector<float> numbers(std::size_t rows, std::size_t width = 0) const {
    std::vector<float> values(rows * (width > 0 ? width : spec_.dim));
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = 1 / static_cast<float>(1 + i % 13);
    return values;
  }

  template <class T>
  static std::span<const T> upload(DeviceBatch& batch, std::span<const T> values) {
    void* const copy = batch.allocate(values.size_bytes() / sizeof(float)).data();
    batch.upload(copy, values.data(), values.size_bytes());
    return {static_cast<const T*>(copy), values.size()};
  }

  void finish() {
    gpu_.queue().wait_until_finished();
    gpu_.queue().check_intact();
  }

  void expect(bool holds, const char* what) const {
    if (holds) return;
    throw invalid_argument("its self-check failed: ", what, " is wrong for ", spec_.name);
  }

  void expect_same(std::span<const float> got, std::span<const float> wanted,
                   const char* what) const {
    expect(got.size() == wanted.size() &&
               std::memcmp(got.data(), wanted.data(), got.size_bytes()) == 0,
           what);
  }

  Gpu& gpu_;
  TableSpec spec_;
  ReferenceTable reference_;
  std::unique_ptr<RowStore> store_;
  std::vector<Id> ids_;
  std::vector<std::int64_t> offsets_;
};

}  // namespace

// Each formula and each dtype has a kernel for rows that are loaded four numbers at a time, and one
// for the others.
void check_kernels(Gpu& gpu) {
  std::size_t formula = 0;
  for (const Optimizer& optimizer : one_of_each_formula()) {
    for (const std::uint32_t dim : {3, 8}) {
      Trial(gpu, TableSpec{.name = concat("optimizer ", formula, " at dim ", dim),
                           .dim = dim,
                           .optimizer = optimizer,
                           .initializer = Initializer::normal(),
                           .seed = formula,
                           .dtype = static_cast<DType>(formula % 3)})
          .run();
    }
    ++formula;
  }
  // CUB sorts a few thousand entries with other kernels than more.
  constexpr Id kManyIds = 6000;
  Trial(gpu, TableSpec{"a large batch", 1, {}, Initializer::normal(), 1}, kManyIds).run();
}

void check_copies(Gpu& rows, Gpu& caller) {
  const std::string name = "a caller on " + device_name(caller.device());
  const TableSpec spec{name, 4, Optimizer(), Initializer::normal(), random_bits()};
  Trial(rows, spec).run_from(caller);
}

}  // namespace embank::gpu
