#include "node/http/status_source.h"

#include "node/embedded/blocking_call.h"

namespace embank {

constexpr auto kLongestWait = std::chrono::milliseconds(1800);

void StatusSource::open(Submit submit, std::shared_ptr<Transport> router) {
  const std::lock_guard lock(mutex_);
  submit_ = std::move(submit);
  router_ = std::move(router);
}

void StatusSource::close() {
  const std::lock_guard lock(mutex_);
  submit_ = nullptr;
  router_ = nullptr;
  why_closed_ = "the node is shutting down";
}

template <class Request>
typename Request::Reply StatusSource::ask_here(const Request& request, Clock::duration patience) {
  return call_and_wait(request, {{}, Deadline(patience)}, [&](AnyCall call) {
    const std::lock_guard lock(mutex_);
    if (!submit_) throw Error(ErrorKind::unavailable, why_closed_);
    submit_(std::move(call));
  });
}

template <class Request>
typename Request::Reply StatusSource::ask_store(const Request& request) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Transport> router = router_;
  lock.unlock();
  if (!router) return ask_here(request, kLongestWait);
  return router->call(request, {{}, Deadline(kLongestWait)});
}

void StatusSource::check_ready() {
  const std::string problem = ask_here(Describe(), kLongestWait / 2).problem;
  if (!problem.empty()) throw Error(ErrorKind::unavailable, problem);
}

Description StatusSource::own_shards() {
  return ask_here(Describe{.everything = true, .usage = true}, kLongestWait);
}

Description StatusSource::whole_store() {
  return ask_store(Describe{.everything = true, .usage = true});
}

std::vector<CheckpointInfo> StatusSource::checkpoints() {
  return ask_store(ListCheckpoints()).checkpoints;
}

}  // namespace embank
