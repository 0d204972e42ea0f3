#include <mutex>

#include "client/routing/router.h"
#include "client/transport/rpc_calls.h"
#include "client/transport/watchdog.h"

namespace embank {
namespace {

// Reaches one node. Each call in flight has its own connection, so a waiting push delays no pull.
class RpcTransport final : public Transport {
 public:
  RpcTransport(std::vector<Address> addresses, DialOptions options)
      : dialer_(std::move(addresses), std::move(options)) {}

  bool is_in_process() const override { return false; }
  const char* name() const override { return dialer_.latest_transport(); }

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

  std::unique_ptr<SentAhead> send_ahead(AnyRequest request, const CallContext& context) override {
    if (!takes_one_message(request)) return nullptr;
    auto sent = std::make_unique<Sent>();
    sent->request = request;
    sent->connection = take_idle(request);
    if (!sent->connection) return nullptr;
    Connection::Exchange exchange(*sent->connection, context.deadline);
    post_any(exchange, request, context);
    exchange.start_sending();
    return sent;
  }

 private:
  struct Sent final : SentAhead {
    Awaited& answer() override { return connection->rpc(); }
    bool has_succeeded() const override { return connection->rpc().has_succeeded(); }

    AnyRequest request;
    std::unique_ptr<Connection> connection;  // Null once an attempt has taken it.
  };

  AnyReply attempt(AnyRequest request, const CallContext& context) {
    std::unique_ptr<Connection> connection = take(request, context);
    std::optional<AnyReply> reply;
    std::optional<Error> refusal;
    try {
      Watchdog watchdog(dialer_, context.deadline);
      Connection::Exchange exchange(*connection, context.deadline, std::ref(watchdog));
      try {
        reply = perform_any(exchange, request, context);
      } catch (const Error& error) {
        if (exchange.has_unanswered()) throw;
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

  std::unique_ptr<Connection> take(AnyRequest request, const CallContext& context) {
    auto* const sent = static_cast<Sent*>(context.sent_ahead);
    if (sent != nullptr && sent->request == request && sent->connection) {
      return std::move(sent->connection);
    }
    std::unique_ptr<Connection> idle = take_idle(request);
    return idle ? std::move(idle) : dialer_.dial(context.deadline);
  }

  // An idle connection is checked first. On a closed one, a change would get an unknown outcome,
  // and a node that has come back would seem away. A read skips the check: it is just sent again.
  std::unique_ptr<Connection> take_idle(AnyRequest request) {
    const bool is_read = std::holds_alternative<const Read*>(request);
    const std::lock_guard lock(mutex_);
    while (!idle_.empty()) {
      std::unique_ptr<Connection> connection = std::move(idle_.back());
      idle_.pop_back();
      if (is_read || !connection->was_closed()) return connection;
    }
    return nullptr;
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

std::shared_ptr<Transport> make_router(std::vector<Address> addresses, DialOptions options) {
  const auto seed = std::make_shared<RpcTransport>(std::move(addresses), options);
  return make_router(seed, [options = std::move(options)](const NodeAddress& node) {
    return std::make_shared<RpcTransport>(std::vector{Address::parse(node.address)}, options);
  });
}

}  // namespace embank
