#pragma once

#include <cstddef>
#include <functional>

namespace embank {

// Runs task(0) to task(count - 1) on the calling thread, with help from a process-wide pool if the
// `bytes` that they touch repay waking it. Once a task has thrown, no higher one is started, and
// the lowest one's exception is rethrown.
void parallel_for(std::size_t count, std::size_t bytes,
                  const std::function<void(std::size_t)>& task);

// How many threads parallel_for would use for that many bytes, given enough tasks. At least 1.
std::size_t parallel_width(std::size_t bytes);

}  // namespace embank
