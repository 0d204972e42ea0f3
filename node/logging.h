// A node's log, on standard error. Safe for many threads.
#pragma once

#include <string>

#include "node/config/config.h"

namespace embank {

void configure_log(LogSettings settings);
bool log_is_json();

// Each message is one line, whatever it holds. A line is dropped, and counted, rather than wait for
// a reader that has stopped.
void log_info(const std::string& text);
void log_warning(const std::string& text);
void log_error(const std::string& text);

}  // namespace embank
