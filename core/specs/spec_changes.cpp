#include "core/specs/spec_changes.h"

#include "core/kernels/row_format.h"
#include "core/specs/options.h"
#include "core/specs/spec_json.h"
#include "core/training/adoption.h"

namespace embank {
namespace {

using Names = std::vector<std::string>;

const Names kAlterable{"optimizer",   "dtype",       "combiner",  "vocabulary_size",
                       "admit_after", "max_pending", "ttl_steps", "max_rows"};

std::string differ(const std::string& field, const Json& was, const Json& now) {
  return concat(field, " is ", to_text(was), ", not ", to_text(now));
}

// The stated options. A null states nothing, except that it says of a limit that there is none.
Json given_options(const TableSpec& wanted, std::string_view stated) {
  const Json all = stated.empty() ? as_json(wanted) : parse_json(stated);
  Json given = Json::object();
  for (const auto& option : all.items()) {
    const std::string& key = option.key();
    const bool is_limit = key == "vocabulary_size" || key == "ttl_steps" || key == "max_rows";
    if (is_limit || !option.value().is_null()) given[key] = option.value();
  }
  return given;
}

// Whether `given` states that option of its optimizer or its initializer.
bool states(const Json& given, const char* choice, const std::string& option) {
  const Json options = spelled_out(given.value(choice, Json::object()));
  return !options.is_object() || !options.value(option, Json()).is_null();
}

// The first stated option of the optimizer or the initializer that differs, other than the lr.
std::optional<std::string> choice_conflict(const char* choice, const Json& stored,
                                           const Json& wanted, const Json& given) {
  // The kind comes first, so the other keys are looked up only if both sides have them.
  for (const auto& option : stored[choice].items()) {
    if (option.key() == "lr" || !states(given, choice, option.key())) continue;
    const Json& other = wanted[choice].at(option.key());
    if (option.value() != other)
      return differ(concat(choice, ".", option.key()), option.value(), other);
  }
  return std::nullopt;
}

void note_stated_optimizer(Json& spec) {
  spec.erase("imported");
  spec.erase("follows_trainer");
}

}  // namespace

std::string stated_options(const TableSpec& spec) {
  const Json defaults = as_json(TableSpec());
  const Json all = as_json(spec);
  Json stated{{"dim", spec.dim}};
  for (const auto& option : all.items()) {
    if (option.value() != defaults.value(option.key(), Json()))
      stated[option.key()] = option.value();
  }
  // Text cannot hold a NaN, and would turn it into an option that is not stated.
  normalized(spec);
  return to_text(stated);
}

std::optional<double> stated_lr(const CreateTable& create) {
  if (!states(given_options(create.spec, create.stated), "optimizer", "lr")) return std::nullopt;
  return create.spec.optimizer.lr;
}

std::optional<std::string> spec_conflict(const TableSpec& stored, const TableSpec& wanted,
                                         std::string_view stated) {
  const Json was = as_json(stored);
  const Json now = as_json(wanted);
  const Json given = given_options(wanted, stated);
  if (stored.dim != wanted.dim) return differ("dim", was["dim"], now["dim"]);
  for (const std::string& key : kAlterable) {
    if (key != "optimizer" && given.contains(key) && was[key] != now[key])
      return differ(key, was[key], now[key]);
  }
  return choice_conflict("optimizer", was, now, given);
}

TableSpec with_records_of(const TableSpec& source, TableSpec spec) {
  spec.dim = source.dim;
  spec.dtype = source.dtype;
  spec.optimizer = source.optimizer;
  return spec;
}

std::optional<std::string> import_conflict(const TableSpec& imported, const TableSpec& wanted) {
  const Json was = as_json(imported);
  const Json now = as_json(wanted);
  if (imported.dim != wanted.dim) return differ("dim", was["dim"], now["dim"]);
  if (imported.dtype != wanted.dtype && wanted.dtype != DType::float32) {
    return differ("dtype", was["dtype"], now["dtype"]);
  }
  if (wanted.vocabulary_size) {
    const std::optional<std::uint64_t> least = imported.imported.value().least_vocabulary;
    if (!least) return "ids include a negative one, which no vocabulary_size holds";
    if (*least > *wanted.vocabulary_size) {
      return concat("ids need a vocabulary_size of ", *least, ", not ", *wanted.vocabulary_size);
    }
  }
  const Names slots = slot_names(imported.optimizer);
  const Names kept = slot_names(wanted.optimizer);
  const auto lost = [&](const std::string& slot) { return std::ranges::count(kept, slot) == 0; };
  // The two flavors of momentum store different things.
  const bool same_meaning = imported.optimizer.kind == wanted.optimizer.kind &&
                            (wanted.optimizer.kind != Optimizer::Kind::sgd ||
                             imported.optimizer.flavor == wanted.optimizer.flavor);
  if (slots.empty() || (same_meaning && std::ranges::none_of(slots, lost))) return std::nullopt;
  return concat("slots (", join(slots), ") are those of the optimizer ", to_text(was["optimizer"]),
                ", and would be lost with ", to_text(now["optimizer"]));
}

void check_same_table(const TableSpec& stored, const CreateTable& create) {
  const TableSpec& wanted = create.spec;
  const char* const exists = "it exists with another spec: ";
  if (wanted.imported) {
    // An imported spec asks whether its rows would fit into the stored table.
    if (const auto conflict = import_conflict(wanted, stored))
      throw table_error(stored.name, exists, "the imported table's ", *conflict);
  } else if (stored.imported) {
    settled(stored, wanted, create.stated);
  } else if (const auto conflict = spec_conflict(stored, wanted, create.stated)) {
    const char* const remedy =
        ". Leave the option out to take the table as it is, or change it with table.alter";
    throw table_error(stored.name, exists, "its ", *conflict,
                      stored.dim == wanted.dim ? remedy : "");
  }
}

std::vector<std::string> kept_differences(const TableSpec& stored, const CreateTable& create) {
  const Json was = as_json(stored);
  const Json now = as_json(create.spec);
  const Json given = given_options(create.spec, create.stated);
  std::vector<std::string> warnings;
  const auto warn = [&](const char* field) {
    warnings.push_back(concat("table ", quote(stored.name), " keeps its stored ", field, " ",
                              to_text(was[field]), ", not ", to_text(now[field])));
  };
  if (choice_conflict("initializer", was, now, given)) warn("initializer");
  if (given.contains("seed") && was["seed"] != now["seed"]) warn("seed");
  return warnings;
}

TableSpec altered(const TableSpec& stored, std::string_view options) {
  return for_table(stored.name, [&] {
    const Json given = parse_json(options);
    require_object(given);
    for (const char* key : {"dim", "initializer", "seed", "shards", "device"}) {
      if (given.contains(key))
        throw OptionError({key}, concat("cannot be altered: only ", join(kAlterable), " can"));
    }
    if (given.contains("name")) throw OptionError({"name"}, "is changed by rename_table");
    const Options known(given, kAlterable);
    if (given.empty()) throw OptionError({}, "alter needs one or more of " + join(kAlterable));
    for (const char* key : {"optimizer", "dtype", "combiner"}) {
      if (given.contains(key) && !known.has(key))
        throw OptionError({key}, "is no limit, and cannot be lifted: give a value or leave it out");
    }
    Json all = as_json(stored);
    all.update(given);
    if (known.has("optimizer")) note_stated_optimizer(all);
    return spec_from_json(stored.name, all);
  });
}

std::optional<TableSpec> settled(const TableSpec& imported, const TableSpec& wanted,
                                 std::string_view stated) {
  const Json wanted_json = as_json(wanted);
  const Json given = given_options(wanted, stated);
  Json all = as_json(imported);
  bool changes = !wanted.follows_trainer;
  if (changes) note_stated_optimizer(all);
  for (const auto& option : wanted_json.items()) {
    if (option.key() == "shards" || !given.contains(option.key())) continue;
    changes = changes || (option.key() != "device" && all.at(option.key()) != option.value());
    all[option.key()] = option.value();
  }
  if (!changes) return std::nullopt;
  TableSpec spec = for_table(wanted.name, [&] { return spec_from_json(wanted.name, all); });
  if (const auto conflict = import_conflict(imported, spec))
    throw table_error(spec.name, "it was imported, and its ", *conflict);
  return spec;
}

CreateTable configured_table(const StoreSettings& settings, const TableSpec& spec) {
  const auto stated = settings.stated_options.find(spec.name);
  return {.spec = spec,
          .stated = stated != settings.stated_options.end() ? stated->second : to_text(spec)};
}

std::optional<std::string> overruled_configuration(const CreateTable& create,
                                                   const TableInfo* stored) {
  if (stored == nullptr) return std::nullopt;
  const TableSpec spec = with_stated_optimizer(*stored, create).value_or(stored->spec);
  std::optional<std::string> conflict;
  if (failure_of([&] { check_same_table(spec, create); })) {
    // Nothing has changed this table, so the mistake is the configuration's, and the call fails.
    if (stored->origin == stored->id) return std::nullopt;
    conflict = spec_conflict(spec, create.spec, create.stated);
  }
  const std::optional<double> lr = stated_lr(create);
  if (!conflict && !spec.imported && lr && *lr != spec.optimizer.lr)
    conflict = differ("optimizer.lr", spec.optimizer.lr, *lr);
  if (!conflict && !spec.imported && spec.follows_trainer && !create.spec.follows_trainer)
    conflict = "optimizer follows its trainer, and is not fixed";
  if (!conflict) return std::nullopt;
  return concat("table ", quote(spec.name), " stays as it is stored: its ", *conflict,
                " as the configuration says",
                spec.dim == create.spec.dim ? ". To change the table, use table.alter" : "");
}

}  // namespace embank
