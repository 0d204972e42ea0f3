#include "node/rpc/client_connection.h"

#include "core/kernels/hash.h"
#include "net/listening.h"

namespace embank {
namespace {

// These bound the replies that no call is charged for. Each has a first segment of 8 KiB.
constexpr std::size_t kMostUnsentReplies = 4096;
constexpr std::uint64_t kLeastReplyBytes = std::uint64_t{8} << 10;

// Enough for a client without a token to try every method, and to learn what is wrong.
constexpr std::uint64_t kMostMessagesWithoutRights = 128;

// A client that never pauses gives way to the others after this many messages of 16 KiB.
constexpr std::uint64_t kMostWorkInARow = 128;

constexpr std::uint32_t kChecksUntilStalled = 3;

}  // namespace

ClientConnection::ClientConnection(Link link, ServerContext& context, kj::Timer& timer)
    : link_(std::move(link)),
      context_(context),
      timer_(timer),
      id_(random_bits()),
      caller_(std::make_shared<Caller>(context.dispatcher, link_.address, link_.refusal)),
      messages_(*link_.stream, this),
      network_(messages_, capnp::rpc::twoparty::Side::SERVER, reader_options()),
      keeping_(*this) {}

ClientConnection::~ClientConnection() noexcept(false) {
  caller_->disconnect();
  caller_->end_message();
  caller_->set_backlog(0);
}

// One small reply is left out, because the queue's count lags one pass of the event loop.
void ClientConnection::count_backlog() {
  const std::size_t replies = network_.getCurrentQueueCount();
  const std::uint64_t unsent =
      network_.getCurrentQueueSize() + (replies - (replies > 0)) * kLeastReplyBytes;
  const std::uint64_t uncharged = unsent - std::min(unsent, caller_->bytes_in_calls());
  caller_->set_backlog((uncharged > kLeastReplyBytes ? uncharged : 0) + questions_.excess_bytes());
}

kj::Maybe<kj::Promise<void>> ClientConnection::before_message() {
  awaits_budget_ = false;
  caller_->end_message();
  count_backlog();
  awaits_own_calls_ = caller_->is_over_budget();
  if (awaits_own_calls_) {
    Wakeup within = make_wakeup();
    return within.woken.attach(caller_->on_within_budget().add(std::move(within.wake)));
  }
  if (is_clogged()) {
    return kj::evalLast([this] { return messages_.when_written(is_clogged() ? 1 : 0); });
  }
  if (caller_->must_wait_for_room()) {
    // The timer is needed because this client's calls may end, and its replies be read, while the
    // node's budget stays full.
    return when_budget_changes().exclusiveJoin(timer_.afterDelay(20 * kj::MILLISECONDS));
  }
  if (work_in_a_row_ < kMostWorkInARow) return nullptr;
  work_in_a_row_ = 0;
  return after_other_sockets(timer_);
}

kj::Promise<std::size_t> ClientConnection::room_for(std::size_t bytes, std::size_t received) {
  if (!message_began_) message_began_ = Clock::now();
  if (caller_->refusal()) refuse_message(caller_->refusal()->what());
  if (caller_->rights() == Rights::none)
    refuse_message("a message may have at most 8 KiB until login has succeeded");
  awaits_budget_ = false;
  if (const std::size_t room = caller_->reserve_for_message(bytes, received)) return room;
  return when_budget_changes().then([this, bytes, received] { return room_for(bytes, received); });
}

void ClientConnection::after_message(capnp::MessageReader& message, std::size_t bytes) {
  last_message_bytes_ = bytes;
  last_message_delay_ = message_began_ ? Clock::now() - *message_began_ : Clock::duration();
  message_began_.reset();
  work_in_a_row_ += 1 + (bytes >> 14);
  context_.dispatcher.traffic().bytes_received.add(bytes);
  if (caller_->rights() == Rights::none &&
      ++messages_without_rights_ > kMostMessagesWithoutRights) {
    refuse_message("too many calls were made without a login");
  }
  questions_.inspect(message);
}

void ClientConnection::after_write(std::size_t bytes) {
  context_.dispatcher.traffic().bytes_sent.add(bytes);
}

void ClientConnection::after_failure(const kj::Exception& failure) {
  if (failure.getType() == kj::Exception::Type::DISCONNECTED) return;
  context_.dispatcher.note(Traffic::bad_message,
                           concat("closed the connection of ", caller_->address(), ": ",
                                  printable(failure.getDescription().cStr())));
}

bool ClientConnection::is_clogged() {
  return network_.getCurrentQueueCount() > kMostUnsentReplies ||
         network_.getCurrentQueueSize() > Caller::kBudget;
}

kj::Promise<void> ClientConnection::when_budget_changes() {
  awaits_budget_ = true;
  Wakeup change = make_wakeup();
  return change.woken.attach(caller_->on_room(std::move(change.wake)));
}

void ClientConnection::keep_until_sent(std::shared_ptr<const void> arrays) {
  // By the time the loop has nothing else to do, the reply is in the queue, or sent, or cancelled.
  keeping_.add(kj::evalLast([this] {
                 return messages_.when_written(network_.getCurrentQueueCount());
               }).attach(std::move(arrays)));
}

ClientConnection::Health ClientConnection::check_health() {
  const LinkState link = link_.state();
  caller_->note_silence(link.silence);
  // Keepalive probes find a host that has vanished, but none is sent while a reply is
  // unacknowledged.
  if (link.unacknowledged > std::chrono::seconds(kSecondsUntilHostIsGone)) return {.is_gone = true};
  count_backlog();
  if (caller_->held_bytes() == 0 && !caller_->is_over_budget()) {
    stalled_checks_ = 0;
    return {};
  }
  // Only its state shows the end of a socket that is not being read. One that is being read finds
  // its end by itself, after the calls that are still in it.
  const bool is_read = !is_held_back() && !has_unsent_replies();
  if (link.is_closed && !is_read) return {.is_gone = true};

  const std::uint64_t to_free = caller_->freeable_bytes();
  const std::uint64_t moved = messages_.bytes_read() + link.delivered;
  // The count of checks starts anew once the client has the room that it waited for.
  const bool waits = awaits_budget_ && !has_unsent_replies() && !caller_->has_reads();
  const bool got_room = std::exchange(was_waiting_, waits) && !waits;
  const bool has_moved =
      moved - moved_bytes_ >=
      std::clamp<std::uint64_t>(to_free / 64, Caller::kLeastCharge, kMaxMessageBytes / 64);
  if (has_moved && caller_->rights() != Rights::none) caller_->mark_active();
  if (to_free == 0 || got_room || has_moved) {
    moved_bytes_ = moved;
    stalled_checks_ = 0;
  } else {
    ++stalled_checks_;
  }
  return {.stalled_bytes = stalled_checks_ >= kChecksUntilStalled ? to_free : 0,
          .waits_for_room = waits};
}

}  // namespace embank
