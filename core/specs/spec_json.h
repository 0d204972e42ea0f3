// The one text form of specs, shared by the protocol, the configuration file and Python. Its keys
// are the arguments of create_table.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <optional>
#include <string_view>

#include "core/model/errors.h"
#include "core/model/settings.h"
#include "core/specs/spec_rules.h"
#include "embank/spec.h"

namespace embank {

// The bare name of an optimizer or an initializer stands for {"kind": name}.
nlohmann::ordered_json spelled_out(const nlohmann::ordered_json& value);

// These check what they read, fill in defaults, and throw OptionError.
Initializer initializer_from_json(const nlohmann::ordered_json& value);
Optimizer optimizer_from_json(const nlohmann::ordered_json& value);
TableSpec spec_from_json(const std::string& name, const nlohmann::ordered_json& value);

nlohmann::ordered_json as_json(const Initializer& initializer);
nlohmann::ordered_json as_json(const Optimizer& optimizer);
nlohmann::ordered_json as_json(const TableSpec& spec);  // Without the name.
// In a status, a mode that no file states shows as "async", which it is for a plain push.
nlohmann::ordered_json as_json(const TrainingSettings& training);
// Here it is null instead.
nlohmann::ordered_json as_configured(const TrainingSettings& training);

// These do the same with JSON text. They throw Error, which names the table.
Initializer parse_initializer(std::string_view text);
Optimizer parse_optimizer(std::string_view text);
TableSpec parse_spec(const std::string& name, std::string_view text);
std::string to_text(const Initializer& initializer);
std::string to_text(const Optimizer& optimizer);
std::string to_text(const TableSpec& spec);
// The same without follows_trainer, which the first release's clients would refuse.
std::string options_text(const TableSpec& spec);

Combiner parse_combiner(const std::string& name);
DType parse_dtype(const char* option, const std::string& name);
const std::string& name_of(DType dtype);
const std::string& name_of(Combiner combiner);

// A spec as a node would read it: checked, with defaults, and without options that its kind of
// optimizer does not have. Throws Error.
TableSpec normalized(const TableSpec& spec);

// Runs `work`, and turns an OptionError into an Error that names the table.
template <class Work>
auto for_table(const std::string& name, Work work) {
  check_name("table", name);
  try {
    return work();
  } catch (const OptionError& error) {
    throw table_error(name, error.what());
  }
}

}  // namespace embank
