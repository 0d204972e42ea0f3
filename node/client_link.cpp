#include "node/client_link.h"

#include <linux/tcp.h>
#include <netinet/in.h>

#include <utility>

namespace embank {
namespace {

// So that the number of calls is bounded too.
constexpr std::uint64_t kLeastCharge = std::uint64_t{32} << 10;

// For the replies that the RPC system gives by itself, which nobody is charged for.
constexpr std::size_t kMostUnsentReplies = 4096;

}  // namespace

ClientLink::ClientLink(kj::Own<kj::AsyncIoStream> socket)
    : socket_(kj::mv(socket)),
      messages_(*socket_),
      network_(messages_, capnp::rpc::twoparty::Side::SERVER, reader_options()),
      keeping_(*this) {
  messages_.set_gate([this]() -> kj::Maybe<kj::Promise<void>> {
    if (account_->is_overdrawn()) return when_within_budget();
    if (!is_clogged()) return nullptr;
    // The queue's count lags a turn of the loop behind its writes.
    return kj::evalLast([this] { return messages_.when_written(is_clogged() ? 1 : 0); });
  });
}

bool ClientLink::is_clogged() {
  return network_.getCurrentQueueCount() > kMostUnsentReplies || unsent_bytes() > kBudget;
}

kj::Promise<void> ClientLink::when_within_budget() {
  auto pair = kj::newPromiseAndFulfiller<void>();
  account_->reader = kj::mv(pair.fulfiller);
  return kj::mv(pair.promise);
}

ClientLink::Charge ClientLink::charge(std::uint64_t bytes) {
  bytes = std::max(bytes, kLeastCharge);
  account_->charged += bytes;
  ++account_->calls;
  return {nullptr, [account = account_, bytes](const void*) {
            account->charged -= bytes;
            --account->calls;
            if (account->is_overdrawn() || account->reader.get() == nullptr) return;
            account->reader->fulfill();
            account->reader = nullptr;
          }};
}

void ClientLink::keep_until_sent(std::shared_ptr<const void> arrays) {
  // By the time the loop has nothing else to do, the reply is in the queue, or sent, or cancelled.
  keeping_.add(kj::evalLast([this] {
                 return messages_.when_written(network_.getCurrentQueueCount());
               }).attach(std::move(arrays)));
}

ClientLink::Health ClientLink::check_health() {
  if (!account_->is_overdrawn() && unsent_bytes() == 0) {
    stalled_checks_ = 0;
    return Health::fine;
  }
  constexpr std::uint8_t kEstablished = 1;
  tcp_info info{};
  kj::uint size = sizeof info;
  kj::runCatchingExceptions([&] { socket_->getsockopt(IPPROTO_TCP, TCP_INFO, &info, &size); });
  // A socket that is not being read would not tell.
  if (info.tcpi_state > kEstablished) return Health::gone;
  const bool moved =
      std::exchange(acknowledged_bytes_, info.tcpi_bytes_acked) != info.tcpi_bytes_acked;
  stalled_checks_ = moved || unsent_bytes() == 0 ? 0 : stalled_checks_ + 1;
  return stalled_checks_ >= 2 ? Health::not_reading : Health::fine;
}

}  // namespace embank
