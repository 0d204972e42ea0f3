#include "client/session/push_queue.h"

#include <utility>

namespace embank {
namespace {

int severity(const Error& error) {
  if (error.kind() == ErrorKind::rolled_back) return 2;
  return error.kind() == ErrorKind::unavailable || error.kind() == ErrorKind::timeout ? 1 : 0;
}

Error still_busy(const Deadline& deadline) {
  return {ErrorKind::timeout, concat("this client's earlier pushes did not finish within ",
                                     deadline.timeout_seconds(), " s, so nothing was sent")};
}

}  // namespace

bool PendingPush::done() const {
  return push_->result.wait_for(Clock::duration()) == std::future_status::ready;
}

Version PendingPush::peek() const {
  return push_->result.get();
}

Version PendingPush::get() const {
  push_->read = true;
  return peek();
}

void PushQueue::stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
  std::thread sender = std::move(sender_);
  lock.unlock();
  if (sender.joinable()) sender.join();
}

std::shared_ptr<QueuedPush> PushQueue::add(Change change, std::vector<PartSource> sources,
                                           const CallContext& context) {
  std::uint64_t bytes = payload_bytes(change);
  for (const PartSource& source : sources) bytes += source.positions.size() * sizeof(std::uint32_t);
  const bool joins_round = round_of(change, session_.training()).has_value();
  std::unique_lock lock(mutex_);
  const auto has_room = [&] {
    return added_ == finished_ || (added_ - finished_ < kMaxPushes && bytes_ + bytes <= kMaxBytes);
  };
  if (!context.deadline.wait(changed_, lock, has_room)) throw still_busy(context.deadline);
  if (stopping_) session_.check_open();
  if (!sender_.joinable()) sender_ = std::thread([this] { send_all(); });

  Item item{std::move(change), std::move(sources), bytes,
            CallContext{context.seen, session_.deadline(true), context.generation}};
  auto push = item.push = std::make_shared<QueuedPush>();
  push->result = item.promise.get_future();
  items_.push_back(std::move(item));
  bytes_ += bytes;
  ++added_;
  if (joins_round) last_in_round_ = added_;
  changed_.notify_all();
  return push;
}

Version PushQueue::send(Item& item) {
  Change change = std::move(item.change);
  std::vector<PartSource> sources = std::move(item.sources);
  if (item.context.deadline.passed()) throw still_busy(item.context.deadline);
  while (true) {
    try {
      return session_.commit(change, item.context).version;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::not_found) throw;
      auto& push = std::get<PushGradients>(change.operation);
      if (!retarget(push, sources, session_, tables_, item.context)) throw;
    }
  }
}

void PushQueue::send_all() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopping_ || !items_.empty(); });
    if (items_.empty()) return;
    Item item = std::move(items_.front());
    items_.pop_front();
    lock.unlock();

    Version version = 0;
    std::exception_ptr failure;
    try {
      version = send(item);
    } catch (...) {
      failure = std::current_exception();
    }

    lock.lock();
    if (failure) {
      failed_.push_back(item.push);
      item.promise.set_exception(failure);
    } else {
      item.promise.set_value(version);
    }
    bytes_ -= item.bytes;
    ++finished_;
    changed_.notify_all();
  }
}

void PushQueue::wait_for_earlier(const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  const std::uint64_t earlier = added_;
  if (!deadline.wait(changed_, lock, [&] { return finished_ >= earlier; })) {
    throw still_busy(deadline);
  }
}

bool PushQueue::waits_for_a_round() {
  const std::lock_guard lock(mutex_);
  return finished_ < last_in_round_;
}

void PushQueue::forget_rollbacks() {
  const std::lock_guard lock(mutex_);
  std::erase_if(failed_, [](const std::shared_ptr<QueuedPush>& push) {
    return failure_of([&] { push->result.get(); }).value().kind() == ErrorKind::rolled_back;
  });
}

void PushQueue::throw_unread_errors(Before before) {
  const std::lock_guard lock(mutex_);
  if (failed_.empty()) return;
  std::vector<std::exception_ptr> errors;
  std::optional<Error> worst;
  bool in_doubt = false;
  for (const auto& push : std::exchange(failed_, {})) {
    if (push->read.exchange(true)) continue;
    const std::optional<Error> error = failure_of([&] {
      try {
        push->result.get();
      } catch (const std::exception& thrown) {
        errors.push_back(std::current_exception());
        in_doubt = in_doubt || dynamic_cast<const UnknownOutcome*>(&thrown) != nullptr;
        throw;
      }
    });
    if (!worst || severity(error.value()) > severity(*worst)) worst = error;
  }
  if (!worst) return;
  const bool pushing = before == Before::push;
  if (!pushing && errors.size() == 1) std::rethrow_exception(errors[0]);
  const std::string text =
      concat(errors.size() == 1 ? "an earlier push" : concat(errors.size(), " earlier pushes"),
             " failed in the background", pushing ? ", so this one was not sent" : "",
             ". An earlier error: ", worst->what());
  throw EarlierPushFailed({worst->kind(), text, worst->version()}, std::move(errors),
                          in_doubt && !pushing);
}

}  // namespace embank
