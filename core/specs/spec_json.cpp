#include "core/specs/spec_json.h"

#include "core/kernels/row_format.h"
#include "core/model/errors.h"
#include "core/specs/options.h"

namespace embank {
namespace {

using Names = std::vector<std::string>;

constexpr std::uint64_t kLargestVocabulary = std::uint64_t{1} << 63;

// In the order of the enums.
const Names kInitializerKinds{"zeros", "ones", "constant", "uniform", "normal", "truncated_normal"};
const Names kOptimizerKinds{"sgd", "adagrad", "rowwise_adagrad", "adam", "ftrl"};
const Names kFlavors{"torch", "tensorflow"};
const Names kDTypes{"float32", "float16", "bfloat16"};
const Names kCombiners{"sum", "mean", "sqrtn"};

const std::vector<Names> kInitializerKeys{{"kind"},
                                          {"kind"},
                                          {"kind", "value"},
                                          {"kind", "low", "high"},
                                          {"kind", "mean", "std"},
                                          {"kind", "mean", "std"}};
const std::vector<Names> kOptimizerKeys{
    {"kind", "lr", "flavor", "momentum", "nesterov", "weight_decay", "slot_initial"},
    {"kind", "lr", "flavor", "initial_accumulator", "eps", "weight_decay", "slot_initial"},
    {"kind", "lr", "initial_accumulator", "eps", "slot_initial"},
    {"kind", "lr", "flavor", "betas", "eps", "weight_decay", "amsgrad", "slot_initial"},
    {"kind", "lr", "lr_power", "initial_accumulator", "l1", "l2", "l2_shrinkage", "beta",
     "slot_initial"}};

const std::map<std::string, double Initializer::*> kInitializerNumbers{
    {"value", &Initializer::value},
    {"low", &Initializer::low},
    {"high", &Initializer::high},
    {"mean", &Initializer::mean},
    {"std", &Initializer::std}};
const std::map<std::string, double Optimizer::*> kOptimizerNumbers{
    {"lr", &Optimizer::lr},
    {"weight_decay", &Optimizer::weight_decay},
    {"momentum", &Optimizer::momentum},
    {"initial_accumulator", &Optimizer::initial_accumulator},
    {"eps", &Optimizer::eps},
    {"lr_power", &Optimizer::lr_power},
    {"l1", &Optimizer::l1},
    {"l2", &Optimizer::l2},
    {"l2_shrinkage", &Optimizer::l2_shrinkage},
    {"beta", &Optimizer::beta}};

template <class Enum, class Entry>
const Entry& entry(const std::vector<Entry>& entries, Enum value) {
  return entries.at(static_cast<std::size_t>(value));
}

template <class Kind>
Kind kind_of(const Json& object, const Names& kinds) {
  require_object(object);
  if (!object.contains("kind")) throw OptionError({}, concat("needs a kind: one of ", join(kinds)));
  return within("kind", [&] { return static_cast<Kind>(as_choice(object.at("kind"), kinds)); });
}

Json only(const Json& object, const Names& keys) {
  Json result = Json::object();
  for (const std::string& key : keys) result[key] = object.at(key);
  return result;
}

// A negative seed counts by its bit pattern.
std::uint64_t as_seed(const Json& value) {
  return value.is_number_integer() ? value.get<std::uint64_t>() : as_natural(value);
}

Imported imported_from_json(const Json& value) {
  Imported imported;
  Options(value, {"least_vocabulary"})
      .read_count("least_vocabulary", imported.least_vocabulary, 0, kLargestVocabulary);
  return imported;
}

}  // namespace

Json spelled_out(const Json& value) {
  return value.is_string() ? Json{{"kind", value}} : value;
}

Initializer initializer_from_json(const Json& value) {
  const Json object =
      value.is_number() ? Json{{"kind", "constant"}, {"value", value}} : spelled_out(value);
  Initializer initializer{.kind = kind_of<Initializer::Kind>(object, kInitializerKinds)};
  const Options options(object, entry(kInitializerKeys, initializer.kind));
  for (const auto& [key, field] : kInitializerNumbers)
    options.read(key, initializer.*field, as_number);
  check(initializer);
  return initializer;
}

Json as_json(const Initializer& initializer) {
  Json all{{"kind", entry(kInitializerKinds, initializer.kind)}};
  for (const auto& [key, field] : kInitializerNumbers) all[key] = initializer.*field;
  return only(all, entry(kInitializerKeys, initializer.kind));
}

Optimizer optimizer_from_json(const Json& value) {
  const Json object = spelled_out(value);
  const auto kind = kind_of<Optimizer::Kind>(object, kOptimizerKinds);
  const Options options(object, entry(kOptimizerKeys, kind));
  auto flavor = Optimizer::Flavor::torch;
  options.read("flavor", kFlavors, flavor);

  Optimizer optimizer = Optimizer::of(kind, flavor);
  for (const auto& [key, field] : kOptimizerNumbers) options.read(key, optimizer.*field, as_number);
  options.read("nesterov", optimizer.nesterov);
  options.read("amsgrad", optimizer.amsgrad);
  options.with("betas", [&](const Json& betas) {
    if (!betas.is_array() || betas.size() != 2) throw OptionError({}, "must be two numbers");
    optimizer.beta1 = as_number(betas[0]);
    optimizer.beta2 = as_number(betas[1]);
  });
  options.with("slot_initial", [&](const Json& slots) {
    require_object(slots);
    for (const auto& slot : slots.items()) {
      optimizer.slot_initial[slot.key()] =
          within(slot.key(), [&] { return initializer_from_json(slot.value()); });
    }
  });
  check(optimizer);
  return optimizer;
}

Json as_json(const Optimizer& optimizer) {
  Json all{{"kind", entry(kOptimizerKinds, optimizer.kind)},
           {"flavor", entry(kFlavors, optimizer.flavor)},
           {"nesterov", optimizer.nesterov},
           {"amsgrad", optimizer.amsgrad},
           {"betas", Json::array({optimizer.beta1, optimizer.beta2})},
           {"slot_initial", Json::object()}};
  for (const auto& [key, field] : kOptimizerNumbers) all[key] = optimizer.*field;
  for (const auto& [slot, initializer] : optimizer.slot_initial) {
    all["slot_initial"][slot] = as_json(initializer);
  }
  return only(all, entry(kOptimizerKeys, optimizer.kind));
}

TableSpec spec_from_json(const std::string& name, const Json& value) {
  const Options options(value, {"dim", "optimizer", "initializer", "seed", "dtype", "combiner",
                                "vocabulary_size", "shards", "device", "admit_after", "max_pending",
                                "ttl_steps", "max_rows", "imported", "follows_trainer"});
  if (!options.has("dim")) throw OptionError({"dim"}, "is missing");
  TableSpec spec{.name = name};
  options.read_count("dim", spec.dim, 1, kMaxDim);
  options.read("optimizer", spec.optimizer, optimizer_from_json);
  options.read("initializer", spec.initializer, initializer_from_json);
  options.read("seed", spec.seed, as_seed);
  options.read("dtype", kDTypes, spec.dtype);
  options.read("combiner", kCombiners, spec.combiner);
  options.read_count("vocabulary_size", spec.vocabulary_size, 1, kLargestVocabulary);
  options.read_count("shards", spec.shards, 1, kMaxShards);
  options.with("device", [&](const Json& device) { spec.device = lowercase(as_string(device)); });
  options.read("imported", spec.imported, imported_from_json);
  // A stored spec always has an optimizer, so it follows only if it says so.
  spec.follows_trainer = !options.has("optimizer");
  options.read("follows_trainer", spec.follows_trainer);
  if (spec.imported) spec.follows_trainer = true;
  options.read_count("admit_after", spec.admit_after, 1, kMaxAdmitAfter);
  options.read_count("max_pending", spec.max_pending, 1);
  options.read_count("ttl_steps", spec.ttl_steps, 1);
  options.read_count("max_rows", spec.max_rows, 1);
  return with_defaults(std::move(spec));
}

Json as_json(const TableSpec& spec) {
  Json all{{"dim", spec.dim},
           {"optimizer", as_json(spec.optimizer)},
           {"initializer", spec.initializer ? as_json(*spec.initializer) : Json()},
           {"seed", or_null(spec.seed)},
           {"dtype", entry(kDTypes, spec.dtype)},
           {"combiner", entry(kCombiners, spec.combiner)},
           {"vocabulary_size", or_null(spec.vocabulary_size)},
           {"shards", or_null(spec.shards)},
           {"device", spec.device},
           {"admit_after", spec.admit_after},
           {"max_pending", spec.max_pending},
           {"ttl_steps", or_null(spec.ttl_steps)},
           {"max_rows", or_null(spec.max_rows)}};
  if (spec.imported) {
    all["imported"] = {{"least_vocabulary", or_null(spec.imported->least_vocabulary)}};
  }
  if (spec.follows_trainer) all["follows_trainer"] = true;
  return all;
}

Json as_json(const TrainingSettings& training) {
  return {{"mode", training.mode == TrainingMode::sync ? "sync" : "async"},
          {"grads_to_wait", training.grads_to_wait},
          {"max_staleness", or_null(training.max_staleness)},
          {"staleness_modulation", training.staleness_modulation}};
}

Json as_configured(const TrainingSettings& training) {
  Json keys = as_json(training);
  if (training.mode == TrainingMode::unstated) keys["mode"] = nullptr;
  return keys;
}

Initializer parse_initializer(std::string_view text) {
  const Json value = parse_json(text);
  return within("initializer", [&] { return initializer_from_json(value); });
}

Optimizer parse_optimizer(std::string_view text) {
  const Json value = parse_json(text);
  return within("optimizer", [&] { return optimizer_from_json(value); });
}

TableSpec parse_spec(const std::string& name, std::string_view text) {
  return for_table(name, [&] { return spec_from_json(name, parse_json(text)); });
}

std::string to_text(const Initializer& initializer) {
  return to_text(as_json(initializer));
}

std::string to_text(const Optimizer& optimizer) {
  return to_text(as_json(optimizer));
}

std::string to_text(const TableSpec& spec) {
  return to_text(as_json(spec));
}

std::string options_text(const TableSpec& spec) {
  Json all = as_json(spec);
  all.erase("follows_trainer");
  return to_text(all);
}

DType parse_dtype(const char* option, const std::string& name) {
  return within(option, [&] { return static_cast<DType>(as_choice(name, kDTypes)); });
}

const std::string& name_of(DType dtype) {
  return entry(kDTypes, dtype);
}

const std::string& name_of(Combiner combiner) {
  return entry(kCombiners, combiner);
}

Combiner parse_combiner(const std::string& name) {
  return within("combiner", [&] { return static_cast<Combiner>(as_choice(name, kCombiners)); });
}

TableSpec normalized(const TableSpec& spec) {
  return for_table(spec.name, [&] { return spec_from_json(spec.name, as_json(spec)); });
}

}  // namespace embank
