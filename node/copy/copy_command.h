// `embank copy`. The binary runs it for paths and nodes, and the Python package also for URLs.
#pragma once

#include "storage/fs/file_system.h"

namespace embank {

struct CopyEnd {
  Path path;                          // A local path, a URL, or a node's address.
  std::shared_ptr<FileSystem> files;  // Only for a URL.
};

struct CopyOptions {
  CopyEnd source;
  CopyEnd dest;
  bool watch = false;
  bool full = false;
  std::optional<std::size_t> keep;
  std::optional<double> timeout;
  std::optional<std::string> token_file;
  std::optional<std::string> ca_file;
};

// These are called from any thread.
struct CopyTerminal {
  std::function<void(const std::string&)> say;   // A line for standard output.
  std::function<void(const std::string&)> warn;  // A line for standard error.
  std::function<void(std::uint64_t done, std::uint64_t total)> show;
  std::function<bool()> is_stopped;  // Whether a signal has asked the command to end.
};

// Throws unless the copy is whole. With `watch` it returns when it is stopped, and throws only what
// another attempt cannot mend. It narrows the process's umask to the source's permissions.
void run_copy(const CopyOptions& options, const CopyTerminal& terminal);

}  // namespace embank
