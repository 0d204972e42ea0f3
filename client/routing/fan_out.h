#pragma once

#include "base/thread_pool.h"
#include "net/deadline.h"

namespace embank {

// Runs leg(i, its deadline) for each i below `count`, all at once, and returns when all have ended.
// If one throws, the others are interrupted, and the most severe error is thrown.
void fan_out(ThreadPool& threads, std::size_t count, const Deadline& deadline,
             const std::function<void(std::size_t, const Deadline&)>& leg);

}  // namespace embank
