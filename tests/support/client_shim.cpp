// Preloaded into a client's process by tests/python/network/client_shim.py.
#include <dlfcn.h>
#include <netdb.h>
#include <pthread.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>

namespace {

// It keeps no static, because the guard of one is among the functions that are replaced.
template <class Function>
Function* next_definition(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

// With $SLOW_LOCKS, a thread other than the main one holds a lock for long enough that a fork by
// the main one is sure to meet it.
void hold(useconds_t microseconds) {
  if (gettid() != getpid() && std::getenv("SLOW_LOCKS") != nullptr) usleep(microseconds);
}

}  // namespace

// NOLINTBEGIN(clang-diagnostic-reserved-identifier)
extern "C" int __cxa_guard_acquire(std::int64_t* guard) {
  const int is_first = next_definition<int(std::int64_t*)>("__cxa_guard_acquire")(guard);
  if (is_first != 0) hold(100'000);
  return is_first;
}
// NOLINTEND(clang-diagnostic-reserved-identifier)

// All of OpenSSL's locks are of this kind. Each is held for $SLOW_LOCKS microseconds.
extern "C" int pthread_rwlock_wrlock(pthread_rwlock_t* lock) {
  const int result = next_definition<int(pthread_rwlock_t*)>("pthread_rwlock_wrlock")(lock);
  if (const char* const time = std::getenv("SLOW_LOCKS")) {
    hold(static_cast<useconds_t>(std::strtoul(time, nullptr, 10)));
  }
  return result;
}

// The name "node.test" stands for the IP addresses that the file $NODE_ADDRESSES holds just then.
extern "C" int getaddrinfo(const char* host, const char* service, const addrinfo* hints,
                           addrinfo** found) {
  auto* const look_up =
      next_definition<int(const char*, const char*, const addrinfo*, addrinfo**)>("getaddrinfo");
  const bool takes_names = hints == nullptr || (hints->ai_flags & AI_NUMERICHOST) == 0;
  if (host == nullptr || std::strcmp(host, "node.test") != 0 || !takes_names) {
    return look_up(host, service, hints, found);
  }
  std::ifstream file(std::getenv("NODE_ADDRESSES"));
  int problem = EAI_NONAME;
  for (std::string ip; file >> ip && (problem = look_up(ip.c_str(), service, hints, found)) == 0;) {
    while (*found != nullptr) found = &(*found)->ai_next;
  }
  return problem;
}
