#pragma once

#include <capnp/rpc-twoparty.h>

#include "core/requests.h"
#include "schemas/message_stream.h"

namespace embank {

// One client's socket, as its service sees it. It reads no further call while the calls in
// progress, or the replies that are not yet written, come to more than kBudget.
class ClientLink final : private kj::TaskSet::ErrorHandler {
 public:
  static constexpr std::uint64_t kBudget = std::uint64_t{64} << 20;

  // Counts against the budget while it lives.
  using Charge = std::shared_ptr<const void>;

  explicit ClientLink(kj::Own<kj::AsyncIoStream> socket);
  ~ClientLink() noexcept(false) = default;

  const PooledMessageStream& messages() const { return messages_; }
  capnp::TwoPartyVatNetwork& network() { return network_; }

  // For a call whose request or reply may have that size.
  Charge charge(std::uint64_t bytes);

  // A reply refers to large arrays in place, and is written some time after its handler returns.
  void keep_until_sent(std::shared_ptr<const void> arrays);

  // Of replies that wait for the client to read them.
  std::uint64_t unsent_bytes() { return network_.getCurrentQueueSize(); }
  // Call it about once a second.
  enum class Health : std::uint8_t { fine, not_reading, gone };
  Health check_health();

 private:
  struct Account {
    // One call, however large, leaves the socket being read, so that its end is seen at once.
    bool is_overdrawn() const { return charged > kBudget && calls > 1; }

    std::uint64_t charged = 0;
    std::size_t calls = 0;
    kj::Own<kj::PromiseFulfiller<void>> reader;
  };

  void taskFailed(kj::Exception&&) override {}
  kj::Promise<void> when_within_budget();
  bool is_clogged();

  kj::Own<kj::AsyncIoStream> socket_;
  std::shared_ptr<Account> account_ = std::make_shared<Account>();
  PooledMessageStream messages_;
  capnp::TwoPartyVatNetwork network_;
  kj::TaskSet keeping_;
  std::uint64_t acknowledged_bytes_ = 0;
  std::uint32_t stalled_checks_ = 0;
};

}  // namespace embank
