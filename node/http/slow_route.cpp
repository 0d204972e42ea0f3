#include "node/http/slow_route.h"

#include <pthread.h>

#include "core/model/errors.h"
#include "node/logging.h"

namespace embank {
namespace {

// Each response costs the store work, so one who asks without pause gets a fifth of the time.
constexpr int kRestPerWork = 4;
constexpr std::chrono::nanoseconds kLongestRest = std::chrono::milliseconds(250);

}  // namespace

SlowRoute::SlowRoute(const char* thread_name, std::function<HttpResponse()> make)
    : make_(std::move(make)), thread_([this] { run(); }) {
  pthread_setname_np(thread_.native_handle(), thread_name);
}

SlowRoute::~SlowRoute() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void SlowRoute::ask(Respond respond) {
  {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(respond));
  }
  changed_.notify_one();
}

void SlowRoute::run() {
  using std::chrono::steady_clock;
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return is_stopping_ || !waiting_.empty(); });
    if (is_stopping_) return;
    const std::vector<Respond> askers = std::exchange(waiting_, {});
    lock.unlock();

    const steady_clock::time_point start = steady_clock::now();
    // Only a lack of memory gets past `make_`. The askers are then left to their deadlines.
    const auto failure = failure_of([&] {
      const HttpResponse response = make_();
      for (const Respond& respond : askers) respond(response);
    });
    if (failure) log_warning(concat("cannot make an HTTP response: ", failure->what()));
    const auto rest = std::min(kRestPerWork * (steady_clock::now() - start), kLongestRest);

    lock.lock();
    changed_.wait_for(lock, rest, [&] { return is_stopping_; });
  }
}

}  // namespace embank
