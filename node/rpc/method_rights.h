#pragma once

#include <cstdint>
#include <optional>

#include "core/model/access.h"
#include "embank/error.h"

namespace embank {

// The least that a method of the schema's Store needs. One that is not listed needs all rights.
Rights rights_needed(std::uint16_t method);

// The answer to a connection that may only read. `what` is what it tried.
Error read_only_error(std::string_view what);
Error read_only_error(std::uint16_t method);

}  // namespace embank
