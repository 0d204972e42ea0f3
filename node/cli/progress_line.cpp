#include "node/cli/progress_line.h"

#include <unistd.h>

#include <iostream>
#include <utility>

#include "base/text.h"
#include "node/logging.h"

namespace embank {

constexpr const char* kEraseLine = "\r\033[K";

void ProgressLine::show(std::uint64_t done, std::uint64_t total) {
  const std::lock_guard lock(mutex_);
  const auto now = std::chrono::steady_clock::now();
  if (now < next_) return;
  drawn_ = isatty(STDERR_FILENO) != 0 && !log_is_json();
  next_ = now + std::chrono::milliseconds(drawn_ ? 200 : 10000);
  const std::string of_total = total >= done && total > 0 ? concat(" of ", format_bytes(total),
                                                                   " (", 100 * done / total, "%)")
                                                          : "";
  const std::string text = concat(verb_, " ", format_bytes(done), of_total);
  if (!drawn_) return log_info(text);
  std::cerr << kEraseLine + text;
}

void ProgressLine::clear() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(drawn_, false)) std::cerr << kEraseLine;
}

}  // namespace embank
