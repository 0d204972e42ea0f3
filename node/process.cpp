#include "node/process.h"

#include <kj/async-unix.h>
#include <malloc.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstring>

#include "actors/caf/supervisor.h"

namespace embank {
namespace {

const std::terminate_handler kUsualTerminate = std::get_terminate();

// Some destructors in CAF and the JSON library allocate, and nothing can catch their failure. This
// goes round the log, which allocates too.
void explain_termination() {
  try {
    if (std::current_exception()) throw;
  } catch (const std::bad_alloc&) {
    std::fprintf(stderr, "embank: %s\n", Supervisor::kOutOfMemory);
    std::_Exit(1);
  } catch (...) {
    kUsualTerminate();
  }
  kUsualTerminate();
}

}  // namespace

void prepare_process() {
  std::set_terminate(explain_termination);
  // This blocks the signals, and later threads inherit that.
  kj::UnixEventPort::captureSignal(SIGTERM);
  kj::UnixEventPort::captureSignal(SIGINT);
  // A limit on the size of files is then an error, like a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  // By default malloc gives the small arrays of each call back to the kernel, and the next call
  // then waits for new pages.
  mallopt(M_TRIM_THRESHOLD, 8 << 20);
  // That call would leave this at 128 KiB, from where malloc usually raises it by itself.
  mallopt(M_MMAP_THRESHOLD, 2 << 20);
  // The usual soft limit of 1,024 would be a limit on trainers.
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

bool stop_is_pending() {
  sigset_t pending;
  sigpending(&pending);
  return sigismember(&pending, SIGTERM) != 0 || sigismember(&pending, SIGINT) != 0;
}

std::uint64_t affordable_connections(std::uint64_t wanted) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return wanted;
  const std::uint64_t all = limit.rlim_cur;
  constexpr std::uint64_t kUsualReserve = 256;
  const std::uint64_t reserve = std::max(all / 8, std::min(all * 3 / 4, kUsualReserve));
  return std::min(wanted, all - reserve);
}

void tell_service_manager(const char* state) {
  const char* const path = std::getenv("NOTIFY_SOCKET");
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length = path != nullptr ? std::strlen(path) : 0;
  if (length == 0 || length > sizeof address.sun_path) return;
  std::memcpy(address.sun_path, path, length);
  if (path[0] == '@') address.sun_path[0] = '\0';
  const kj::AutoCloseFd manager(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sendto(manager, state, std::strlen(state), MSG_DONTWAIT | MSG_NOSIGNAL,
         reinterpret_cast<sockaddr*>(&address),
         static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + length));
}

}  // namespace embank
