#pragma once

#include <nlohmann/json.hpp>

#include "core/model/errors.h"
#include "storage/fs/file_system.h"

namespace embank {

template <class... Pieces>
Error damaged(const Path& file, const Pieces&... problem) {
  return {ErrorKind::corrupt_checkpoint, concat(printable(file.string()), " ", problem...)};
}

// Runs `read`. A file that is missing, or that makes no sense, is then an error that names it.
template <class Read>
auto reading(const Path& file, Read read) {
  try {
    return read();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::not_found) throw damaged(file, "is missing");
    if (error.kind() != ErrorKind::invalid_argument) throw;
    throw damaged(file, "is damaged: ", error.what());
  } catch (const nlohmann::json::exception& error) {
    throw damaged(file, "is damaged: ", printable(error.what()));
  } catch (const std::logic_error& error) {
    throw damaged(file, "is damaged: ", printable(error.what()));
  }
}

// For use inside reading(), which turns the error into one that names the file.
inline void expect(bool holds, const char* otherwise) {
  if (!holds) throw invalid_argument(otherwise);
}

}  // namespace embank
