#include "node/http/process_metrics.h"

#include <sys/resource.h>
#include <unistd.h>

#include <ctime>
#include <filesystem>
#include <fstream>

namespace embank {
namespace {

void expose_process_memory(Exposition& out) {
  std::uint64_t virtual_pages = 0;
  std::uint64_t resident_pages = 0;
  if (!(std::ifstream("/proc/self/statm") >> virtual_pages >> resident_pages)) return;
  const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  out.gauge("process_resident_memory_bytes", "Resident memory.").sample(resident_pages * page);
  out.gauge("process_virtual_memory_bytes", "Address space in use.").sample(virtual_pages * page);
}

void expose_descriptors(Exposition& out) {
  std::error_code error;
  std::uint64_t open = 0;
  std::filesystem::directory_iterator entry("/proc/self/fd", error);
  for (; !error && entry != end(entry); entry.increment(error)) ++open;
  // One of them is the listing's own.
  if (!error) out.gauge("process_open_fds", "Open file descriptors.").sample(open - 1);
  if (rlimit limit{}; getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    out.gauge("process_max_fds", "The limit on open file descriptors.")
        .sample(std::uint64_t{limit.rlim_cur});
  }
}

}  // namespace

void expose_process(Exposition& out, double start_time) {
  out.counter("process_cpu_seconds_total", "User and system CPU time.")
      .sample(static_cast<double>(std::clock()) / CLOCKS_PER_SEC);
  out.gauge("process_start_time_seconds", "When the process started, in Unix time.")
      .sample(start_time);
  expose_process_memory(out);
  expose_descriptors(out);
}

}  // namespace embank
