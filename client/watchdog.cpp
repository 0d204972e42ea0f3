#include "client/watchdog.h"

#include "core/errors.h"

namespace embank {
namespace {

constexpr auto kQuietBeforePing = std::chrono::milliseconds(500);
constexpr auto kQuietBeforeInquiry = std::chrono::seconds(1);
constexpr auto kBetweenQuestions = std::chrono::seconds(1);
constexpr auto kTimeForQuestion = std::chrono::seconds(2);

// A ping is on its way. So on a connection that works, the node either receives more bytes or has
// chosen not to read, unless its answer is arriving, and then the watchdog interrupts this.
void ask_until_dead(Connection& other, std::uint64_t suspect, const Deadline& deadline) {
  std::optional<std::uint64_t> received;
  while (true) {
    const Connection::View view = other.ask_about(suspect, deadline.within(kTimeForQuestion));
    if (!view.is_open || (!view.is_held_back && view.bytes_received == received)) return;
    received = view.is_held_back ? std::nullopt : std::optional(view.bytes_received);
    deadline.pause(kBetweenQuestions);
  }
}

void inquire(Dialer& dialer, std::uint64_t suspect, const Deadline& deadline) {
  while (true) {
    try {
      return ask_until_dead(*dialer.dial(deadline), suspect, deadline);
    } catch (const NoAnswer&) {
      deadline.pause(kBetweenQuestions);
    }
  }
}

}  // namespace

DeadConnection::DeadConnection(const std::string& node)
    : NoAnswer(ErrorKind::unavailable,
               concat("lost the connection to node ", node, ": nothing arrives on it"), true) {}

void Watchdog::look(Connection& connection, const Deadline& deadline) {
  const Clock::time_point now = Clock::now();
  if (progress_ != connection.progress()) {
    progress_ = connection.progress();
    quiet_since_ = now;
    has_pinged_ = false;
    inquiry_.reset();
  }
  if (now - quiet_since_ >= kQuietBeforePing && !std::exchange(has_pinged_, true)) {
    connection.ping();
  } else if (inquiry_) {
    if (inquiry_->has_ended()) throw DeadConnection(connection.node());
  } else if (now - quiet_since_ >= kQuietBeforeInquiry) {
    // The call's own deadline ends the inquiry, so its own is far away. If no thread can be
    // started, the call just goes on waiting.
    const auto work = [this, suspect = connection.id()](const Deadline& own) {
      inquire(dialer_, suspect, own);
    };
    failure_of([&] { inquiry_.emplace(deadline.extended(std::chrono::hours(24)), work); });
  }
}

}  // namespace embank
