#include "node/rpc/client_connection.h"

#include <linux/tcp.h>
#include <netinet/in.h>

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

// All zeros if the system does not tell.
tcp_info tcp_info_of(kj::AsyncIoStream& socket) {
  tcp_info info{};
  kj::uint size = sizeof info;
  kj::runCatchingExceptions([&] { socket.getsockopt(IPPROTO_TCP, TCP_INFO, &info, &size); });
  return info;
}

kj::Promise<void> when_woken(WaitList& list) {
  auto pair = kj::newPromiseAndFulfiller<void>();
  auto waiter = list.add([fulfiller = pair.fulfiller.get()] { fulfiller->fulfill(); });
  return pair.promise.attach(kj::mv(waiter), kj::mv(pair.fulfiller));
}

}  // namespace

ClientConnection::ClientConnection(kj::Own<kj::AsyncIoStream> socket, ServerContext& context,
                                   std::optional<Error> refusal)
    : socket_(kj::mv(socket)),
      context_(context),
      id_(random_bits()),
      caller_(std::make_shared<Caller>(context.dispatcher, remote_address(*socket_),
                                       std::move(refusal))),
      messages_(*socket_, this),
      network_(messages_, capnp::rpc::twoparty::Side::SERVER, reader_options()),
      keeping_(*this) {
  context_.connections[id_] = this;
}

ClientConnection::~ClientConnection() noexcept(false) {
  context_.connections.erase(id_);
  caller_->disconnect();
  caller_->end_message();
  caller_->set_backlog(0);
}

// The stream counts only in large steps, and not every system has the kernel's count.
std::uint64_t ClientConnection::bytes_received() {
  return messages_.bytes_read() + tcp_info_of(*socket_).tcpi_bytes_received;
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
  if (caller_->is_over_budget()) return when_woken(caller_->on_within_budget());
  if (is_clogged()) {
    return kj::evalLast([this] { return messages_.when_written(is_clogged() ? 1 : 0); });
  }
  if (caller_->must_wait_for_room()) {
    // The timer is needed because this client's calls may end, and its replies be read, while the
    // node's budget stays full.
    return when_budget_changes().exclusiveJoin(context_.timer.afterDelay(20 * kj::MILLISECONDS));
  }
  if (work_in_a_row_ < kMostWorkInARow) return nullptr;
  work_in_a_row_ = 0;
  return after_other_sockets(context_.timer);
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
  context_.loop.note_message();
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
  context_.loop.note_message();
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
  return when_woken(context_.dispatcher.budget(false).on_change());
}

void ClientConnection::keep_until_sent(std::shared_ptr<const void> arrays) {
  // By the time the loop has nothing else to do, the reply is in the queue, or sent, or cancelled.
  keeping_.add(kj::evalLast([this] {
                 return messages_.when_written(network_.getCurrentQueueCount());
               }).attach(std::move(arrays)));
}

ClientConnection::Health ClientConnection::check_health() {
  using std::chrono::milliseconds;
  const tcp_info info = tcp_info_of(*socket_);
  caller_->note_silence(milliseconds(std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv)));
  // Keepalive probes find a host that has vanished, but none is sent while a reply is
  // unacknowledged.
  if (info.tcpi_retransmits > 0 &&
      milliseconds(info.tcpi_last_ack_recv) > std::chrono::seconds(kSecondsUntilHostIsGone)) {
    return {.is_gone = true};
  }
  count_backlog();
  if (caller_->held_bytes() == 0 && !caller_->is_over_budget()) {
    stalled_checks_ = 0;
    return {};
  }
  constexpr std::uint8_t kEstablished = 1;
  // Only TCP's state shows the end of a socket that is not being read. One that is being read finds
  // its end by itself, after the calls that are still in it.
  const bool is_read = !is_held_back() && !has_unsent_replies();
  if (info.tcpi_state > kEstablished && !is_read) return {.is_gone = true};

  const std::uint64_t to_free = caller_->freeable_bytes();
  const std::uint64_t moved = messages_.bytes_read() + info.tcpi_bytes_acked;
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
