#include "client/transport/awaited.h"

#include "base/fork.h"

namespace embank {
namespace {

using Advance = Awaited::Progress;

Advance advance_all(std::span<Awaited* const> all) {
  bool has_moved = false;
  bool are_answered = true;
  for (Awaited* const each : all) {
    const Advance progress = each->advance();
    if (progress == Advance::failed) return progress;
    has_moved = has_moved || progress == Advance::some;
    are_answered = are_answered && progress == Advance::answered;
  }
  if (are_answered) return Advance::answered;
  return has_moved ? Advance::some : Advance::none;
}

Advance sleep_for_any(std::span<Awaited* const> all, Clock::time_point until) {
  std::vector<pollfd> sockets;
  sockets.reserve(all.size());
  for (Awaited* const each : all) sockets.push_back(each->request_wakeup());
  if (const Advance progress = advance_all(all); progress != Advance::none) return progress;
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(until - Clock::now());
  {
    const ForkGuard::Lift lift;
    poll(sockets.data(), sockets.size(), static_cast<int>(std::max<Clock::rep>(left.count(), 0)));
  }
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (sockets[i].revents != 0) all[i]->note_wakeup();
  }
  return advance_all(all);
}

}  // namespace

bool await_all(std::span<Awaited* const> all, Poller& poller, Clock::time_point until) {
  Advance progress = advance_all(all);
  const auto moves = [&] { return (progress = advance_all(all)) != Advance::none; };
  for (bool may_poll = true; progress < Advance::answered; may_poll = progress == Advance::some) {
    if (Clock::now() >= until) return false;
    if (!may_poll || !poller.poll(moves)) progress = sleep_for_any(all, until);
  }
  return true;
}

}  // namespace embank
