#include "base/cpu.h"

#include <sched.h>

#include <algorithm>
#include <thread>

#include "base/cgroup.h"

namespace embank {

unsigned usable_cores() {
  std::uint64_t cores = std::thread::hardware_concurrency();
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
  cores = std::min(cores, cgroup_cores().value_or(cores));
  return static_cast<unsigned>(std::max<std::uint64_t>(cores, 1));
}

}  // namespace embank
