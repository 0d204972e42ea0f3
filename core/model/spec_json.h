// The one text form of specs, shared by the protocol, the configuration file and Python. Its keys
// are the arguments of create_table.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <optional>
#include <string_view>

#include "core/model/settings.h"
#include "embank/spec.h"

namespace embank {

// These check what they read, fill in defaults, and throw OptionError.
Initializer initializer_from_json(const nlohmann::ordered_json& value);
Optimizer optimizer_from_json(const nlohmann::ordered_json& value);
TableSpec spec_from_json(const std::string& name, const nlohmann::ordered_json& value);

nlohmann::ordered_json as_json(const Initializer& initializer);
nlohmann::ordered_json as_json(const Optimizer& optimizer);
nlohmann::ordered_json as_json(const TableSpec& spec);  // Without the name.
nlohmann::ordered_json as_json(const TrainingSettings& training);

// These do the same with JSON text. They throw Error, which names the table.
Initializer parse_initializer(std::string_view text);
Optimizer parse_optimizer(std::string_view text);
TableSpec parse_spec(const std::string& name, std::string_view text);
std::string to_text(const Initializer& initializer);
std::string to_text(const Optimizer& optimizer);
std::string to_text(const TableSpec& spec);

Combiner parse_combiner(const std::string& name);
DType parse_dtype(const char* option, const std::string& name);
const std::string& name_of(DType dtype);

// A spec as a node would read it: checked, with defaults, and without options that its kind of
// optimizer does not have. Throws Error.
TableSpec normalized(const TableSpec& spec);

// What keeps `wanted` from being the stored table, such as "dim is 8, not 4". The initializer,
// seed, lr, shards and device do not count. `stated` is as in CreateTable.
std::optional<std::string> spec_conflict(const TableSpec& stored, const TableSpec& wanted,
                                         std::string_view stated = {});

// The spec after an AlterTable with these options. Throws Error.
TableSpec altered(const TableSpec& stored, std::string_view options);

// The spec that create_table gives an imported table, or nothing if it takes the table as it is.
// Throws Error if the table's rows and slots could not train on under it.
std::optional<TableSpec> settled(const TableSpec& imported, const TableSpec& wanted,
                                 std::string_view stated);

// What keeps the rows and slots of an imported table from training on as `wanted`.
std::optional<std::string> import_conflict(const TableSpec& imported, const TableSpec& wanted);

// For a create_table that may change nothing. Throws if `wanted` cannot be the stored table.
void check_same_table(const TableSpec& stored, const TableSpec& wanted);

}  // namespace embank
