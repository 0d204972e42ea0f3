#include <mutex>

#include "client/routing/router.h"
#include "client/transport/rpc_calls.h"
#include "client/transport/watchdog.h"

namespace embank {
namespace {

// Reaches one node. Each call in flight has its own connection, so a waiting push delays no pull.
class RpcTransport final : public Transport {
 public:
  RpcTransport(std::vector<Address> addresses, Credentials credentials)
      : dialer_(std::move(addresses), std::move(credentials)) {}

  bool shares_memory() const override { return false; }

  AnyReply call_any(AnyRequest request, const CallContext& context) override {
    if (!std::holds_alternative<const Hello*>(request)) return attempt(request, context);
    // A node that is not ready for calls must leave time to try the other addresses.
    try {
      return attempt(request, context.until(context.deadline.share(dialer_.addresses())));
    } catch (const NoAnswer& silence) {
      if (silence.maybe_delivered()) dialer_.pass_over();
      throw;
    }
  }

 private:
  AnyReply attempt(AnyRequest request, const CallContext& context) {
    // An idle connection is checked first. On a closed one, a change would get an unknown outcome,
    // and a node that has come back would seem away. A read skips the check: it is just sent again.
    const bool is_read = std::holds_alternative<const Read*>(request);
    std::unique_ptr<Connection> connection = take(context.deadline, !is_read);
    std::optional<AnyReply> reply;
    std::optional<Error> refusal;
    try {
      Watchdog watchdog(dialer_, context.deadline);
      Connection::Exchange exchange(*connection, context.deadline, std::ref(watchdog));
      try {
        reply = perform_any(exchange, request, context);
      } catch (const Error& error) {
        if (exchange.left_unanswered()) throw;
        refusal = error;
      } catch (const kj::Exception& failure) {
        throw connection->lost(failure, true);
      }
    } catch (const DeadConnection&) {
      // Idle connections lead to the same host, and finding each of them dead would take as long.
      const std::lock_guard lock(mutex_);
      idle_.clear();
      throw;
    }
    give_back(std::move(connection));
    if (refusal) throw_refusal(*refusal);
    return std::move(reply.value());
  }

  std::unique_ptr<Connection> take(const Deadline& deadline, bool check_open) {
    {
      const std::lock_guard lock(mutex_);
      while (!idle_.empty()) {
        std::unique_ptr<Connection> connection = std::move(idle_.back());
        idle_.pop_back();
        if (!check_open || !connection->was_closed()) return connection;
      }
    }
    return dialer_.dial(deadline);
  }

  void give_back(std::unique_ptr<Connection> connection) {
    constexpr std::size_t kMaxIdle = 32;
    const std::lock_guard lock(mutex_);
    if (idle_.size() < kMaxIdle) idle_.push_back(std::move(connection));
  }

  Dialer dialer_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Connection>> idle_;
};

}  // namespace

std::shared_ptr<Transport> make_router(std::vector<Address> addresses, Credentials credentials) {
  const auto seed = std::make_shared<RpcTransport>(std::move(addresses), credentials);
  return make_router(seed, [credentials = std::move(credentials)](const NodeAddress& node) {
    return std::make_shared<RpcTransport>(std::vector{Address::parse(node.address)}, credentials);
  });
}

}  // namespace embank
