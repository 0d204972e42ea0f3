#include "node/http/slow_route.h"

#include <pthread.h>

#include "core/model/errors.h"
#include "node/logging.h"

namespace embank {

// Each response costs the store work, so the thread rests between them.
constexpr int kRestPerWork = 4;
constexpr std::chrono::nanoseconds kLongestRest = std::chrono::milliseconds(250);

SlowRoute::SlowRoute(const char* thread_name, std::function<HttpResponse()> make)
    : make_(std::move(make)), thread_([this](const std::stop_token& stop) { run(stop); }) {
  pthread_setname_np(thread_.native_handle(), thread_name);
}

void SlowRoute::ask(Respond respond) {
  const std::lock_guard lock(mutex_);
  waiting_.push_back(std::move(respond));
  changed_.notify_one();
}

void SlowRoute::run(const std::stop_token& stop) {
  using std::chrono::steady_clock;
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return !waiting_.empty(); }) && !stop.stop_requested()) {
    const std::vector<Respond> askers = std::exchange(waiting_, {});
    lock.unlock();

    const steady_clock::time_point start = steady_clock::now();
    // `make_` throws only for lack of memory. The requests then run into their deadlines.
    const auto failure = failure_of([&] {
      const HttpResponse response = make_();
      for (const Respond& respond : askers) respond(response);
    });
    if (failure) log_warning(concat("cannot make an HTTP response: ", failure->what()));
    const auto rest = std::min(kRestPerWork * (steady_clock::now() - start), kLongestRest);

    lock.lock();
    changed_.wait_for(lock, stop, rest, [] { return false; });
  }
}

}  // namespace embank
