#pragma once

#include <new>
#include <optional>

#include "base/text.h"
#include "core/model/row_index.h"
#include "embank/data.h"

namespace embank {

template <class... Pieces>
Error invalid_argument(const Pieces&... pieces) {
  return {ErrorKind::invalid_argument, concat(pieces...)};
}

template <class... Pieces>
Error table_error(std::string_view table, const Pieces&... pieces) {
  return invalid_argument("table ", quote(table), ": ", pieces...);
}

template <class... Pieces>
Error dense_error(std::string_view name, const Pieces&... pieces) {
  return invalid_argument("dense parameter ", quote(name), ": ", pieces...);
}

inline Error gradient_not_finite(std::string_view table, Id id) {
  return table_error(table, "the gradient for id ", id, " is not finite: it has a NaN or infinity");
}

inline Error shard_is_full() {
  return {ErrorKind::out_of_capacity,
          concat("a shard holds at most ", kNoRowIndex, " rows: use more shards")};
}

// What a shard answers from the moment that it failed to apply a committed change.
inline Error lost_change(std::string_view owner, const Error& cause) {
  return {ErrorKind::unavailable,
          concat(owner, " missed a committed change and no longer serves: ", cause.what())};
}

// Runs `work`, and returns what it threw. For places that an exception must not leave.
template <class Work>
std::optional<Error> failure_of(Work&& work) {
  try {
    work();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return Error(ErrorKind::out_of_capacity, "the store is out of memory");
  } catch (const std::exception& error) {
    return Error(ErrorKind::unavailable, concat("internal error: ", error.what()));
  }
}

}  // namespace embank
