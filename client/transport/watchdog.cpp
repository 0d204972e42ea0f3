#include "client/transport/watchdog.h"

#include "core/model/errors.h"

namespace embank {
namespace {

constexpr auto kQuietBeforePing = std::chrono::milliseconds(500);
constexpr auto kQuietBeforeInquiry = std::chrono::seconds(1);
constexpr auto kBetweenQuestions = std::chrono::seconds(1);
constexpr auto kTimeForQuestion = std::chrono::seconds(2);

// Behind a load balancer, a new connection may lead to another node than the old one does.
constexpr int kDialsToFindItsNode = 16;
constexpr auto kBetweenDials = std::chrono::milliseconds(100);

// Returns true once the suspect connection is dead, and false at once if this node does not have
// it. A ping is on its way down that connection, so if it works, the node either counts more bytes
// or has chosen not to read. If the answer arrives meanwhile, the watchdog interrupts this.
bool ask_until_dead(Connection& other, std::uint64_t suspect, const Deadline& deadline) {
  std::optional<std::uint64_t> received;
  while (true) {
    const Connection::View view = other.ask_about(suspect, deadline.within(kTimeForQuestion));
    if (!view.is_open) return false;
    if (!view.is_held_back && view.bytes_received == received) return true;
    received = view.is_held_back ? std::nullopt : std::optional(view.bytes_received);
    deadline.pause(kBetweenQuestions);
  }
}

// Returns once the suspect connection counts as dead. If no node that is reached knows it, that
// proves nothing, so it then gets `grace` more time to answer.
void inquire(Dialer& dialer, std::uint64_t suspect, Clock::duration grace,
             const Deadline& deadline) {
  for (int other_nodes = 0; other_nodes < kDialsToFindItsNode;) {
    bool is_dead = false;
    try {
      is_dead = ask_until_dead(*dialer.dial(deadline), suspect, deadline);
      ++other_nodes;
    } catch (const Error&) {
      deadline.pause(kBetweenQuestions);
    }
    if (is_dead) return;
    deadline.pause(kBetweenDials);
  }
  deadline.pause(grace);
}

}  // namespace

void Watchdog::operator()(Connection& connection, const Deadline& deadline) {
  const Clock::time_point now = Clock::now();
  if (progress_ != connection.rpc().traffic()) {
    progress_ = connection.rpc().traffic();
    quiet_since_ = now;
    has_pinged_ = false;
    inquiry_.reset();
  }
  if (now - quiet_since_ >= kQuietBeforePing && !std::exchange(has_pinged_, true)) {
    connection.ping();
  } else if (inquiry_) {
    if (!inquiry_->has_ended()) return;
    throw DeadConnection(
        ErrorKind::unavailable,
        concat("lost the connection to node ", connection.node(), ": nothing arrives on it"), true);
  } else if (now - quiet_since_ >= kQuietBeforeInquiry) {
    // The call's own deadline ends the inquiry, so it needs none of its own. If no thread can be
    // started, the call just goes on waiting.
    const auto work = [this, suspect = connection.id()](const Deadline& own) {
      inquire(dialer_, suspect, earlier_attempts_, own);
    };
    failure_of([&] { inquiry_.emplace(deadline.extended(std::chrono::hours(24)), work); });
  }
}

}  // namespace embank
