#include "node/rpc/client_connection.h"

#include <linux/tcp.h>
#include <netinet/in.h>

#include <utility>

#include "base/text.h"
#include "core/kernels/hash.h"

namespace embank {
namespace {

// For the replies that nobody is charged for. Each has a first segment of that size.
constexpr std::size_t kMostUnsentReplies = 4096;
constexpr std::uint64_t kLeastReplyBytes = std::uint64_t{8} << 10;

// Enough to try every method, and to learn what is wrong.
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

}  // namespace

Error tls_required() {
  return {ErrorKind::unauthorized, "the node speaks TLS: give the client a ca_file"};
}

ClientConnection::ClientConnection(kj::Own<kj::AsyncIoStream> socket, ServerContext& server_context,
                                   bool speaks_tls, std::optional<Error> refusal)
    : socket_(kj::mv(socket)),
      server_context_(server_context),
      who_(remote_address(*socket_)),
      id_(random_bits()),
      speaks_tls_(speaks_tls),
      refusal_(std::move(refusal)),
      rights_(refusal_ ? Rights::none : server_context.tokens.rights_of("")),
      account_(std::make_shared<Account>(server_context)),
      messages_(*socket_, this),
      network_(messages_, capnp::rpc::twoparty::Side::SERVER, reader_options()),
      keeping_(*this) {
  server_context_.links[id_] = this;
}

ClientConnection::~ClientConnection() noexcept(false) {
  server_context_.links.erase(id_);
  account_->give_back(account_->own, incoming_ + backlog_);
}

const Challenge& ClientConnection::challenge() {
  if (!challenge_) challenge_ = draw_challenge();
  return *challenge_;
}

void ClientConnection::log_in(std::string_view token) {
  grant(server_context_.tokens.rights_of(token));
}

void ClientConnection::prove(std::span<const unsigned char> proof, bool client_speaks_tls) {
  const Tokens& tokens = server_context_.tokens;
  const auto proves = [&](const std::string& token) {
    return is_same_proof(proof, make_proof(token, client_role(client_speaks_tls), challenge()));
  };
  if (tokens.write.empty()) return grant(Rights::write);
  if (proof.empty()) return;
  // A node without a certificate may stand behind a proxy that has one, so it takes either kind.
  if (speaks_tls_ && !client_speaks_tls && !refusal_) refusal_ = tls_required();
  if (proves(tokens.write)) return grant(Rights::write);
  grant(!tokens.read.empty() && proves(tokens.read) ? Rights::read : Rights::none);
}

void ClientConnection::grant(Rights rights) {
  rights_ = refusal_ ? Rights::none : rights;
  if (refusal_) return;
  if (rights_ != Rights::none) last_call_ = server_context_.timer.now();
  if (rights_ == Rights::none)
    refusal_ = Error(ErrorKind::unauthorized, "the node does not know this token");
}

Error ClientConnection::refusal() const {
  return refusal_.value_or(
      Error(ErrorKind::unauthorized, "the node needs a token, and none was given"));
}

void ClientConnection::Account::take(FlightBudget::Account& share, std::uint64_t bytes) {
  share.take(bytes);
  traffic.bytes_in_flight.add(bytes);
}

void ClientConnection::Account::give_back(FlightBudget::Account& share, std::uint64_t bytes) {
  share.give_back(bytes);
  traffic.bytes_in_flight.subtract(bytes);
}

ClientConnection::Charge ClientConnection::charge(std::uint64_t bytes, Use use, bool is_relayed) {
  const bool is_call = use != Use::gathered;
  const bool is_change = use == Use::change || use == Use::round;
  const std::uint64_t in_call = is_call ? std::max(bytes, kLeastCharge) : 0;
  const std::uint64_t held = use == Use::round ? 0 : std::max(bytes, in_call);
  FlightBudget::Account& share = is_relayed ? account_->relayed : account_->own;
  last_call_ = server_context_.timer.now();
  account_->take(share, held);
  account_->in_calls += in_call;
  account_->calls += is_call;
  account_->in_changes += is_change ? held : 0;
  account_->changes += is_change;
  return {account_.get(), [=, account = account_, &share](const void*) {
            account->give_back(share, held);
            account->in_calls -= in_call;
            account->calls -= is_call;
            account->in_changes -= is_change ? held : 0;
            account->changes -= is_change;
            if (account->reader.get() == nullptr || account->is_overdrawn()) return;
            account->reader->fulfill();
            account->reader = nullptr;
          }};
}

void ClientConnection::check_room(std::uint64_t bytes, bool is_relayed) {
  FlightBudget::Account& share = is_relayed ? account_->relayed : account_->own;
  // The message itself has been let in already.
  if (account_->held() - incoming_ + bytes <= FlightBudget::kAllowance || share.may_grow()) return;
  refuse_as_busy(concat("calls in progress hold ", format_bytes(share.budget().used()),
                        ", and max_bytes_in_flight is ", format_bytes(share.budget().limit())));
}

void ClientConnection::check_orphans(bool is_relayed) {
  const FlightBudget& budget = is_relayed ? server_context_.relay_budget : server_context_.budget;
  if (!budget.is_full_of_orphans()) return;
  refuse_as_busy(
      concat("it still works on calls whose clients have left, and max_bytes_in_flight is ",
             format_bytes(budget.limit())));
}

void ClientConnection::refuse_as_busy(const std::string& why) {
  server_context_.note(Traffic::busy, concat("asked ", who_, " to try again: ", why));
  throw Error(ErrorKind::busy, "the node is busy: " + why);
}

// The stream counts only in large steps, and not every system has the kernel's count.
std::uint64_t ClientConnection::bytes_received() {
  return messages_.bytes_read() + tcp_info_of(*socket_).tcpi_bytes_received;
}

void ClientConnection::resize(std::uint64_t& share, std::uint64_t bytes) {
  if (bytes > share) account_->take(account_->own, bytes - share);
  if (bytes < share) account_->give_back(account_->own, share - bytes);
  share = bytes;
}

// One small reply is left out: the queue's count lags a turn of the loop behind its writes.
void ClientConnection::count_backlog() {
  const std::size_t replies = network_.getCurrentQueueCount();
  const std::uint64_t unsent =
      network_.getCurrentQueueSize() + (replies - (replies > 0)) * kLeastReplyBytes;
  const std::uint64_t uncharged = unsent - std::min(unsent, account_->in_calls);
  resize(backlog_, (uncharged > kLeastReplyBytes ? uncharged : 0) + questions_.excess_bytes());
}

kj::Maybe<kj::Promise<void>> ClientConnection::before_message() {
  awaits_budget_ = false;
  resize(incoming_, 0);
  count_backlog();
  if (account_->is_overdrawn()) return when_within_budget();
  if (is_clogged()) {
    return kj::evalLast([this] { return messages_.when_written(is_clogged() ? 1 : 0); });
  }
  if (account_->own.bytes() > FlightBudget::kAllowance && (account_->calls > 1 || backlog_ > 0) &&
      !account_->own.may_grow()) {
    // Its own calls may end, and its replies be read, while the others hold on.
    return when_budget_changes().exclusiveJoin(
        server_context_.timer.afterDelay(20 * kj::MILLISECONDS));
  }
  if (work_in_a_row_ < kMostWorkInARow) return nullptr;
  work_in_a_row_ = 0;
  return after_other_sockets(server_context_.timer);
}

// A header is only a claim. Unless memory is plentiful, the buffer grows as the bytes come.
kj::Promise<std::size_t> ClientConnection::room_for(std::size_t bytes, std::size_t received) {
  if (!message_began_) message_began_ = Clock::now();
  if (refusal_) refuse_message(refusal_->what());
  if (rights_ == Rights::none)
    refuse_message("a message may have at most 8 KiB until login has succeeded");
  constexpr std::size_t kFirstRoom = std::size_t{64} << 10;
  const FlightBudget& budget = server_context_.budget;
  const bool is_plentiful = budget.used() + bytes <= budget.limit() / 8;
  const std::size_t room =
      is_plentiful ? bytes : std::min(bytes, std::max(kFirstRoom, 4 * received));
  awaits_budget_ = false;
  if (account_->own.bytes() - incoming_ + room > FlightBudget::kAllowance &&
      !account_->own.may_grow()) {
    return when_budget_changes().then(
        [this, bytes, received] { return room_for(bytes, received); });
  }
  resize(incoming_, room);
  return room;
}

void ClientConnection::after_message(capnp::MessageReader& message, std::size_t bytes) {
  server_context_.loop.note_message();
  last_message_bytes_ = bytes;
  last_message_delay_ = message_began_ ? Clock::now() - *message_began_ : Clock::duration();
  message_began_.reset();
  work_in_a_row_ += 1 + (bytes >> 14);
  server_context_.traffic.bytes_received.add(bytes);
  if (rights_ == Rights::none && ++messages_without_rights_ > kMostMessagesWithoutRights) {
    refuse_message("too many calls were made without a login");
  }
  questions_.inspect(message);
}

void ClientConnection::after_write(std::size_t bytes) {
  server_context_.loop.note_message();
  server_context_.traffic.bytes_sent.add(bytes);
}

void ClientConnection::after_failure(const kj::Exception& failure) {
  if (failure.getType() == kj::Exception::Type::DISCONNECTED) return;
  server_context_.note(Traffic::bad_message, concat("closed the connection of ", who_, ": ",
                                                    printable(failure.getDescription().cStr())));
}

bool ClientConnection::is_clogged() {
  return network_.getCurrentQueueCount() > kMostUnsentReplies ||
         network_.getCurrentQueueSize() > kBudget;
}

kj::Promise<void> ClientConnection::when_within_budget() {
  auto pair = kj::newPromiseAndFulfiller<void>();
  account_->reader = kj::mv(pair.fulfiller);
  return kj::mv(pair.promise);
}

kj::Promise<void> ClientConnection::when_budget_changes() {
  awaits_budget_ = true;
  return server_context_.budget.when_changed();
}

void ClientConnection::keep_until_sent(std::shared_ptr<const void> arrays) {
  // By the time the loop has nothing else to do, the reply is in the queue, or sent, or cancelled.
  keeping_.add(kj::evalLast([this] {
                 return messages_.when_written(network_.getCurrentQueueCount());
               }).attach(std::move(arrays)));
}

ClientConnection::Health ClientConnection::check_health() {
  count_backlog();
  if (account_->held() == 0 && !account_->is_overdrawn()) {
    stalled_checks_ = 0;
    return {};
  }
  constexpr std::uint8_t kEstablished = 1;
  const tcp_info info = tcp_info_of(*socket_);
  // A socket that is not being read would not tell. One that is may still have calls to read.
  const bool is_read = !is_held_back() && !has_unsent_replies();
  if (info.tcpi_state > kEstablished && !is_read) return {.is_gone = true};

  const std::uint64_t to_free = account_->held() - account_->in_changes;
  const std::uint64_t moved = messages_.bytes_read() + info.tcpi_bytes_acked;
  // Its time starts anew once it has the room that it waited for.
  const bool waits =
      awaits_budget_ && !has_unsent_replies() && account_->calls == account_->changes;
  const bool got_room = std::exchange(was_waiting_, waits) && !waits;
  const bool has_moved =
      moved - moved_bytes_ >=
      std::clamp<std::uint64_t>(to_free / 64, kLeastCharge, kMaxMessageBytes / 64);
  if (has_moved && rights_ != Rights::none) last_call_ = server_context_.timer.now();
  if (to_free == 0 || got_room || has_moved) {
    moved_bytes_ = moved;
    stalled_checks_ = 0;
  } else {
    ++stalled_checks_;
  }
  return {.stalled_bytes = stalled_checks_ >= kChecksUntilStalled ? to_free : 0,
          .waits_for_room = waits};
}

std::optional<kj::TimePoint> ClientConnection::last_active() const {
  return account_->changes > 0 ? server_context_.timer.now() : last_call_;
}

}  // namespace embank
