#include "core/cpu.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <thread>

namespace embank {

unsigned usable_cores() {
  std::int64_t cores = std::thread::hardware_concurrency();
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);

  // With no quota the file starts with "max", and the read fails.
  std::ifstream limits("/sys/fs/cgroup/cpu.max");
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (limits >> quota >> period && period > 0) {
    cores = std::min(cores, (quota + period - 1) / period);
  }
  return static_cast<unsigned>(std::max<std::int64_t>(cores, 1));
}

}  // namespace embank
