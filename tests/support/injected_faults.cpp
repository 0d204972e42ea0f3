// Preloaded into a real process, this makes its disk hang or its memory run out. A test steers it
// through the file that INJECTED_FAULTS names; see tests/python/helpers/injected_faults.py.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <new>

namespace {

enum Fault : std::int32_t {
  none,
  hung_writes,
  hung_syncs,
  hung_reads,
  slow,
  exception,
  no_memory,
  no_memory_in_destructor
};

struct Plan {
  volatile Fault fault;
  std::int32_t number;  // For `slow`, milliseconds. For `no_memory`, which allocation fails.
  char directory[1024];
  std::uint64_t allocated_bytes;  // By all threads of all processes, so far.
};

Plan* const plan = [] {
  const int file = open(std::getenv("INJECTED_FAULTS"), O_RDWR | O_CLOEXEC);
  return static_cast<Plan*>(
      mmap(nullptr, sizeof(Plan), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
}();

struct Unheard {};

bool is_affected(int descriptor) {
  char link[64];
  char path[1024] = {};
  std::snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  return readlink(link, path, sizeof path - 1) > 0 && std::strstr(path, plan->directory) == path;
}

void meet_fault(int descriptor, Fault hang) {
  if (plan == nullptr || plan->fault == none || !is_affected(descriptor)) return;
  if (plan->fault == exception) throw Unheard();
  if (plan->fault == slow) usleep(1000 * plan->number);
  while (plan->fault == hang) usleep(5000);
}

// The test's own calls go on, and so does CAF's clock, which could only end the process.
bool runs_actors() {
  char name[16] = {};
  prctl(PR_GET_NAME, name);
  return gettid() != getpid() && std::strcmp(name, "caf.clock") != 0;
}

template <class Function>
Function* real(Function*, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

extern "C" ssize_t pwritev64(int descriptor, const iovec* pieces, int count, off64_t offset) {
  meet_fault(descriptor, hung_writes);
  return real(pwritev64, "pwritev64")(descriptor, pieces, count, offset);
}

extern "C" ssize_t pread64(int descriptor, void* out, size_t size, off64_t offset) {
  meet_fault(descriptor, hung_reads);
  return real(pread64, "pread64")(descriptor, out, size, offset);
}

extern "C" int fdatasync(int descriptor) {
  meet_fault(descriptor, hung_syncs);
  return real(fdatasync, "fdatasync")(descriptor);
}

void* operator new(std::size_t size) {
  if (plan != nullptr) __atomic_add_fetch(&plan->allocated_bytes, size, __ATOMIC_RELAXED);
  if (plan != nullptr && plan->fault == no_memory_in_destructor && runs_actors()) {
    try {
      throw std::bad_alloc();
    } catch (...) {
      std::terminate();  // As the runtime does when an exception would leave a destructor.
    }
  }
  const bool fails = plan != nullptr && plan->fault == no_memory && runs_actors() &&
                     __atomic_sub_fetch(&plan->number, 1, __ATOMIC_RELAXED) == 0;
  void* const memory = fails ? nullptr : std::malloc(size);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
