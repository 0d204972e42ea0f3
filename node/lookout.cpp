#include "node/lookout.h"

#include "node/blocking_call.h"

namespace embank {

void Lookout::open(Submit submit, std::shared_ptr<Transport> router) {
  const std::lock_guard lock(mutex_);
  submit_ = std::move(submit);
  router_ = std::move(router);
}

void Lookout::close() {
  const std::lock_guard lock(mutex_);
  submit_ = nullptr;
  router_ = nullptr;
  why_closed_ = "the node is shutting down";
}

template <class Request>
typename Request::Reply Lookout::ask_here(const Request& request) {
  return call_and_wait(request, {{}, Deadline(std::chrono::milliseconds(800))}, [&](AnyCall call) {
    const std::lock_guard lock(mutex_);
    if (!submit_) throw Error(ErrorKind::unavailable, why_closed_);
    submit_(std::move(call));
  });
}

template <class Request>
typename Request::Reply Lookout::ask_store(const Request& request) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Transport> router = router_;
  lock.unlock();
  if (!router) return ask_here(request);
  return router->call(request, {{}, Deadline(std::chrono::seconds(2))});
}

NodeView Lookout::view() {
  const Describe all{.everything = true, .usage = true};
  return {[this, all] { return ask_here(all); }, [this, all] { return ask_store(all); },
          [this] { return ask_store(ListCheckpoints()).checkpoints; }};
}

}  // namespace embank
