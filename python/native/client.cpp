// The C++ client with plain tuples for arguments. python/embank/_native.pyi has their types.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <thread>

#include "actors/caf/engine.h"
#include "core/model/errors.h"
#include "core/specs/options.h"
#include "core/specs/spec_json.h"
#include "core/specs/spec_rules.h"
#include "gpu/gpus.h"
#include "node/embedded/local_store.h"
#include "python/native/arrays.h"
#include "python/native/bindings.h"
#include "python/native/features.h"
#include "python/native/gil.h"

namespace embank::python {
namespace {

using Ids = Numpy<const Id>;
using Floats = Numpy<const float>;
using Name = const std::string&;

// The feature, its rows or gradients, the GPU and the stream.
template <class T>
using DeviceTuple =
    std::tuple<FeatureOf<Cuda<const Id>, Cuda<const float>>, Cuda<T>, int, std::uintptr_t>;
// A feature with its gradients, or a table's name with sums.
using GradientPair =
    std::variant<std::pair<std::string, const SummedGradient*>, std::pair<FeatureTuple, Floats>>;
// name, values, rows
using TensorTuple = std::tuple<std::string, Floats, std::optional<Ids>>;
using HyperparametersTuple = std::tuple<double, bool, double, double, double, double, bool, bool>;
template <class T>
using PerTableTuple = std::tuple<std::optional<T>, std::map<std::string, T>, std::optional<T>>;

template <class T>
Feature feature_on_gpu(const DeviceTuple<T>& given) {
  const auto& [arrays, matrix, device, stream] = given;
  const auto& [table, ids, offsets, weights, combiner] = arrays;
  if (ids.device_id() != device || matrix.device_id() != device ||
      (offsets && offsets->device_id() != device) || (weights && weights->device_id() != device)) {
    throw table_error(table, "the arrays of a feature must lie on one GPU");
  }
  Feature feature = feature_of(arrays);
  feature.stream = {device, stream};
  return feature;
}

Gradient gradient_of(const GradientPair& given) {
  if (const auto* const plain = std::get_if<1>(&given))
    return {feature_of(plain->first), span_of(plain->second)};
  const auto& [table, summed] = std::get<0>(given);
  if (summed == nullptr) throw nb::type_error("a push needs sums, not None");
  return {Feature{table, summed->distinct.ids}, summed->values, summed};
}

std::vector<TensorView> tensors_of(const std::vector<TensorTuple>& given) {
  std::vector<TensorView> tensors;
  tensors.reserve(given.size());
  for (const auto& [name, values, rows] : given) {
    tensors.push_back({name, Shape(values.shape_ptr(), values.shape_ptr() + values.ndim()),
                       span_of(values), span_of(rows)});
  }
  return tensors;
}

template <class T>
PerTable<T> per_table(const PerTableTuple<T>& given) {
  return {std::get<0>(given), std::get<1>(given), std::get<2>(given)};
}

nb::tuple rows_tuple(const Rows& rows) {
  const std::size_t count = rows.ids.size();
  nb::dict slots;
  for (const Slot& slot : rows.slots) {
    slots[slot.name.c_str()] = to_numpy(slot.values, {count, slot.width});
  }
  return nb::make_tuple(to_numpy(rows.ids, {count}), to_numpy(rows.rows, {count, rows.dim}), slots);
}

ClientOptions client_options(double timeout, std::optional<std::uint32_t> rank) {
  return {std::chrono::duration<double>(timeout), rank, WithoutGil::check_signals, nullptr,
          &gpu::accelerator()};
}

// A forked child has the object, but not its threads, and shares its sockets with the parent.
struct DeleteInOwnProcess {
  pid_t owner = getpid();
  template <class T>
  void operator()(const T* object) const {
    if (getpid() == owner) delete object;
  }
};

using SlotArrays = std::map<std::string, Floats>;

std::map<std::string, std::span<const float>> slots_of(const SlotArrays& given) {
  std::map<std::string, std::span<const float>> slots;
  for (const auto& [slot, values] : given) slots[slot] = span_of(values);
  return slots;
}

class OwnDraft {
 public:
  explicit OwnDraft(Draft draft) : draft_(new Draft(std::move(draft))) {}

  const Draft& get() const {
    if (getpid() == draft_.get_deleter().owner) return *draft_;
    throw table_error(draft_->spec().name, "a draft cannot be used after a fork");
  }

  std::uint64_t id() const { return draft_->id(); }

  Version assign(const Ids& ids, const Floats& rows, const SlotArrays& slots,
                 std::optional<std::uint64_t> steps) const {
    return get().assign(span_of(ids), span_of(rows), slots_of(slots), steps);
  }

  void drop() const {
    if (getpid() == draft_.get_deleter().owner) draft_->drop();
  }

 private:
  std::unique_ptr<const Draft, DeleteInOwnProcess> draft_;
};

// The fields of an OwnLr.
using OwnLrTuple =
    std::tuple<std::string, double, std::uint64_t, std::uint64_t, std::string, std::uint64_t>;

// Methods that take or make Python objects release the GIL themselves. The others run without it.
class Client {
 public:
  explicit Client(Store store) : store_(new Store(std::move(store))) {}

  const Store& store() const { return *store_; }
  Table table(Name name) const { return store_->unchecked_table(name); }

  nb::tuple pull(const std::vector<std::pair<FeatureTuple, std::optional<Numpy<float>>>>& given,
                 Version min_version, const std::vector<DeviceTuple<float>>& on_devices) const {
    std::vector<Lookup> lookups;
    lookups.reserve(given.size() + on_devices.size());
    for (const auto& [feature, out] : given) lookups.push_back({feature_of(feature), span_of(out)});
    for (const auto& lookup : on_devices) {
      lookups.push_back({feature_on_gpu(lookup), span_of(std::get<1>(lookup))});
    }
    const Pulled pulled = without_gil([&] { return store_->pull(lookups, min_version); });
    nb::list matrices;
    for (std::size_t i = 0; i < given.size(); ++i) {
      const Matrix& matrix = pulled.matrices[i];
      matrices.append(lookups[i].out
                          ? nb::none()
                          : to_numpy(matrix.values, {lookups[i].feature.rows(), matrix.dim}));
    }
    return nb::make_tuple(matrices, pulled.version, pulled.newest_version);
  }

  // Gives each feature's rows, in the shape of its ids, and what sum_ahead needs of the feature.
  nb::tuple pull_for_layers(std::vector<FeatureTuple> given, bool trains) const {
    std::vector<PulledFeature> kept(given.size());
    std::vector<Lookup> lookups;
    lookups.reserve(given.size());
    for (std::size_t i = 0; i < given.size(); ++i) {
      kept[i].feature = feature_of(given[i]);
      kept[i].arrays = std::move(given[i]);
      lookups.push_back({kept[i].feature, std::nullopt, trains ? &kept[i].numbering : nullptr});
    }
    const Pulled pulled = without_gil([&] { return store_->pull(lookups); });
    nb::list matrices;
    std::vector<std::size_t> shape;
    for (std::size_t i = 0; i < kept.size(); ++i) {
      const Ids& ids = std::get<1>(kept[i].arrays);
      shape.assign(ids.shape_ptr(), ids.shape_ptr() + ids.ndim());
      if (kept[i].feature.offsets) shape.assign(1, kept[i].feature.rows());
      shape.push_back(kept[i].dim = pulled.matrices[i].dim);
      matrices.append(to_numpy(pulled.matrices[i].values, shape));
    }
    return nb::make_tuple(matrices, std::move(kept), pulled.version);
  }

  nb::object push(const std::vector<GradientPair>& gradients, const std::vector<TensorTuple>& dense,
                  const PerTableTuple<double>& lr, const PerTableTuple<Version>& base_version,
                  bool wait, const std::vector<DeviceTuple<const float>>& on_devices,
                  std::optional<std::uint64_t> revision,
                  std::optional<std::tuple<std::uint64_t, std::uint32_t, std::uint32_t>> round,
                  const std::map<std::string, HyperparametersTuple>& hyperparameters) const {
    Push push{{}, tensors_of(dense), per_table(lr), per_table(base_version), revision};
    if (round) push.round = std::make_from_tuple<Round>(*round);
    for (const auto& [name, values] : hyperparameters)
      push.hyperparameters[name] = std::make_from_tuple<Hyperparameters>(values);
    push.gradients.reserve(gradients.size() + on_devices.size());
    for (const GradientPair& gradient : gradients) push.gradients.push_back(gradient_of(gradient));
    for (const auto& gradient : on_devices) {
      push.gradients.push_back({feature_on_gpu(gradient), span_of(std::get<1>(gradient))});
    }
    if (wait) return nb::cast(without_gil([&] { return store_->push(push); }));
    return nb::cast(without_gil([&] { return store_->push_async(push); }));
  }

  Version assign(Name name, const Ids& ids, const Floats& rows, const SlotArrays& slots,
                 std::optional<std::uint64_t> steps) const {
    return table(name).assign(span_of(ids), span_of(rows), slots_of(slots), steps);
  }

  nb::tuple retrieve(Name name, const Ids& ids) const {
    return rows_tuple(without_gil([&] { return table(name).retrieve(span_of(ids)); }));
  }

  nb::object contains(Name name, const Ids& ids) const {
    return to_numpy(without_gil([&] { return table(name).contains(span_of(ids)); }), {ids.size()});
  }

  Version remove(Name name, const Ids& ids) const { return table(name).remove(span_of(ids)); }
  std::string spec(Name name) const { return to_text(table(name).spec()); }

  std::vector<std::string> create_table(Name name, const std::string& spec) const {
    std::vector<std::string> warnings;
    store_->create_table_from_json(name, spec, &warnings);
    return warnings;
  }

  std::vector<OwnLrTuple> own_lrs() const {
    std::vector<OwnLrTuple> rates;
    for (const OwnLr& own : store_->own_lrs())
      rates.emplace_back(own.table, own.lr, own.origin, own.seed, own.optimizer, own.ended_by);
    return rates;
  }

  void adopt_lrs(const std::vector<OwnLrTuple>& given) const {
    std::vector<OwnLr> rates;
    rates.reserve(given.size());
    for (const auto& [name, lr, origin, seed, optimizer, ended_by] : given)
      rates.push_back({name, lr, origin, seed, optimizer, ended_by});
    store_->adopt_lrs(rates);
  }

  std::optional<std::tuple<std::string, double, bool>> known_table(Name name) const {
    const std::optional<Table::Known> known = table(name).last_known();
    if (!known) return std::nullopt;
    return std::tuple(to_text(known->spec), known->lr, known->was_changed);
  }

  OwnDraft create_draft(Name name, const std::string& spec) const {
    return OwnDraft(store_->create_draft_from_json(name, spec));
  }

  Version publish(
      const std::vector<std::tuple<const OwnDraft*, std::string, Mark, std::string>>& given) const {
    std::vector<DraftToPublish> drafts;
    drafts.reserve(given.size());
    for (const auto& [draft, rule, mark, provenance] : given) {
      const auto if_taken = static_cast<IfTaken>(as_choice(rule, {"keep", "replace", "merge"}));
      drafts.push_back(
          {.draft = &draft->get(), .if_taken = if_taken, .mark = mark, .provenance = provenance});
    }
    return store_->publish(drafts);
  }

  bool init_dense(const std::vector<TensorTuple>& tensors, const std::string& optimizer,
                  Version version) const {
    return store_->init_dense(tensors_of(tensors), parse_optimizer(optimizer), version);
  }

  Version assign_dense(const std::vector<TensorTuple>& tensors) const {
    return store_->assign_dense(tensors_of(tensors));
  }

  nb::object pull_dense(std::optional<Version> since, Version min_version) const {
    const auto snapshot = without_gil([&] { return store_->pull_dense(since, min_version); });
    if (!snapshot) return nb::none();
    nb::dict tensors;
    for (const Tensor& tensor : snapshot->tensors) {
      tensors[nb::cast(tensor.name)] =
          to_numpy(tensor.values, {tensor.shape.begin(), tensor.shape.end()});
    }
    return nb::make_tuple(tensors, snapshot->version);
  }

  PendingCheckpoint begin_checkpoint(
      const nb::dict& given, bool full, const std::optional<std::string>& tag,
      CheckpointPurpose purpose,
      const std::vector<std::pair<std::string, bool>>& saved_tables) const {
    const Extra extra = extra_of(given);
    CheckpointOptions options{full, tag, purpose};
    for (const auto& [name, trained] : saved_tables)
      options.saved_tables.push_back({0, name, trained});
    return without_gil([&] { return store_->begin_checkpoint(extra, options); });
  }

  CheckpointInfo find_checkpoint(const std::optional<std::string>& id,
                                 std::optional<Version> version) const {
    return store_->find_checkpoint(version, id.value_or(""));
  }

  CheckpointInfo restore(const std::optional<std::string>& id, std::optional<Version> version,
                         const RestoreOptions& options) const {
    return store_->restore(version, id.value_or(""), options);
  }

  auto load(const Checkpoint& checkpoint, const decltype(LoadOptions::tables)& tables, bool slots,
            bool replace) const {
    std::vector<std::string> warnings;
    const Version version = store_->load(checkpoint, {tables, slots, replace}, &warnings);
    return std::pair(version, warnings);
  }

  Checkpoint at(const std::optional<std::string>& id, std::optional<Version> version) const {
    return store_->at(version, id.value_or(""));
  }

 private:
  std::unique_ptr<const Store, DeleteInOwnProcess> store_;
};

// These make a method of Client from one of Store, or of the Table that the first argument names.
template <class Result, class... Args>
auto on_store(Result (Store::*method)(Args...) const) {
  return [method](const Client& self, Args... args) { return (self.store().*method)(args...); };
}

template <class Result, class... Args>
auto on_table(Result (Table::*method)(Args...) const) {
  return [method](const Client& self, Name name, Args... args) {
    return (self.table(name).*method)(args...);
  };
}

using OptionalPath = const std::optional<std::filesystem::path>&;

std::pair<Client, std::vector<std::string>> open_store(
    OptionalPath file, std::optional<std::uint32_t> shards, double timeout, OptionalPath path,
    OptionalPath restore, const std::optional<std::string>& durability, bool accept_loss) {
  // Warnings during the start are returned, for Python to raise. Later ones go to standard error.
  struct Warnings {
    std::mutex mutex;
    std::optional<std::vector<std::string>> gathered;
  };
  const NodeConfig config = load_config(file, {.shards = shards,
                                               .data_dir = path,
                                               .restore = restore,
                                               .durability = durability,
                                               .accept_loss = accept_loss,
                                               .listens = false});
  const auto warnings = std::make_shared<Warnings>();
  warnings->gathered = config.warnings;
  const auto warn = [warnings](const std::string& text) {
    const std::lock_guard lock(warnings->mutex);
    warnings->gathered ? warnings->gathered->push_back(text)
                       : void(std::fputs(("embank: " + text + "\n").c_str(), stderr));
  };
  // Taking the GIL can take milliseconds, so signals are looked at only now and then.
  Clock::time_point next_check;
  const auto on_progress = [&next_check, caller = std::this_thread::get_id()](const Progress&) {
    if (std::this_thread::get_id() != caller || Clock::now() < next_check) return;
    next_check = Clock::now() + std::chrono::milliseconds(100);
    WithoutGil::check_signals();
  };
  std::shared_ptr<Engine> engine = start_engine(config, {nullptr, warn, on_progress});
  for (const std::string& warning : engine->devices().warnings()) warn(warning);
  Client client(local_client(std::move(engine), client_options(timeout, {})));
  const std::lock_guard lock(warnings->mutex);
  return {std::move(client), std::exchange(warnings->gathered, std::nullopt).value()};
}

Client connect_store(const std::vector<std::string>& addresses, std::optional<std::uint32_t> rank,
                     double timeout, const std::string& wire_dtype,
                     const std::optional<std::string>& token, OptionalPath ca_file,
                     bool is_tcp_only) {
  ClientOptions options = client_options(timeout, rank);
  options.wire_dtype = parse_dtype("wire_dtype", wire_dtype);
  options.token = token;
  options.ca_file = ca_file;
  options.transport = is_tcp_only ? TransportChoice::tcp : TransportChoice::automatic;
  return Client(Store::connect(addresses, std::move(options)));
}

std::optional<std::string> gpu_problem(int device) {
  const std::optional<Error> failure = failure_of([&] { gpu::start(device); });
  return failure ? std::optional(failure->what()) : std::nullopt;
}

void bind_calls(nb::module_& module) {
  const nb::call_guard<WithoutGil> released;
  nb::class_<Client>(module, "Client")
      .def("pull", &Client::pull)
      .def("pull_for_layers", &Client::pull_for_layers)
      .def("push", &Client::push)
      .def("pull_dense", &Client::pull_dense)
      .def("create_table", &Client::create_table, released)
      .def("init_dense", &Client::init_dense, released)
      .def("assign_dense", &Client::assign_dense, released)
      .def("drop_table", on_store(&Store::drop_table), released)
      .def("rename_table", on_store(&Store::rename_table), released)
      .def("alter", on_table(&Table::alter_from_json), released)
      .def("create_draft", &Client::create_draft, released)
      .def("publish", &Client::publish, released)
      .def("tables_revision", on_store(&Store::tables_revision))
      .def("changes",
           [](const Client& self) {
             return std::pair(self.store().latest_change(), self.store().tables_revision());
           })
      .def("known_table", &Client::known_table)
      .def("tables", on_store(&Store::tables), released)
      .def("identities", on_store(&Store::identities), nb::arg().none(), released)
      .def("version", on_store(&Store::version), released)
      .def("transport", on_store(&Store::transport))
      .def("status", on_store(&Store::status), released)
      .def("flush", on_store(&Store::flush), released)
      .def("close", on_store(&Store::close), released)
      .def("begin_checkpoint", &Client::begin_checkpoint)
      .def("untag", on_store(&Store::untag), released)
      .def("find_checkpoint", &Client::find_checkpoint, released)
      .def("checkpoints", on_store(&Store::checkpoints), released)
      .def("restore", &Client::restore, released)
      .def("at", &Client::at, released)
      .def("join_job", on_store(&Store::join_job))
      .def("usage", on_store(&Store::usage))
      .def("activity", on_store(&Store::activity), released)
      .def("load", &Client::load, released)
      .def("assign", &Client::assign, released)
      .def("retrieve", &Client::retrieve)
      .def("contains", &Client::contains)
      .def("remove", &Client::remove, released)
      .def("scan", on_table(&Table::scan), released)
      .def("spec", &Client::spec, released)
      .def("dim", on_table(&Table::dim), released)
      .def("size", on_table(&Table::size), released)
      .def("num_shards", on_table(&Table::num_shards), released)
      .def("steps", on_table(&Table::steps), released)
      .def("lr", on_table(&Table::lr), released)
      .def("own_lrs", &Client::own_lrs)
      .def("adopt_lrs", &Client::adopt_lrs);
}

}  // namespace

void bind_client(nb::module_& module) {
  const nb::call_guard<WithoutGil> released;
  nb::class_<PendingPush>(module, "PendingPush")
      .def("done", &PendingPush::done)
      .def("get", &PendingPush::get, released)
      .def("peek", &PendingPush::peek, released);

  nb::class_<Scanner>(module, "Scanner").def("next", [](const Scanner& self) -> nb::object {
    const std::optional<Rows> page = without_gil([&] { return self.next(); });
    if (!page) return nb::none();
    return rows_tuple(*page);
  });

  const nb::exception<TablesChanged> tables_changed(module, "TablesChanged");

  nb::class_<OwnDraft>(module, "Draft")
      .def_prop_ro("id", &OwnDraft::id)
      .def("assign", &OwnDraft::assign, released)
      .def("drop", &OwnDraft::drop, released);

  bind_calls(module);
  bind_checkpoints(module).def(
      "client", [](const Checkpoint& self) { return Client(self.store()); }, released);
  module.def(
      "open_checkpoint",
      [](const std::filesystem::path& path, const std::optional<std::string>& id,
         std::optional<Version> version) {
        return Checkpoint::open(path, version, id.value_or(""),
                                client_options(ClientOptions().timeout.count(), {}));
      },
      released);

  module.def("open", open_store, released);
  module.def("connect", connect_store, released);
  module.def("gpu_problem", gpu_problem, released);
}

}  // namespace embank::python
