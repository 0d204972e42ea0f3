#include <atomic>
#include <mutex>

#include "client/rpc_calls.h"
#include "core/text.h"

namespace embank {
namespace {

// A connection for each call in flight, so that a push that waits for its round holds up no pull.
class RpcTransport final : public UniformTransport<RpcTransport> {
 public:
  RpcTransport(std::vector<Address> addresses, Credentials credentials)
      : addresses_(std::move(addresses)), credentials_(std::move(credentials)) {}

  bool shares_memory() const override { return false; }

  Welcome attempt(const Hello& request, const CallContext& context) {
    // A node that accepts but does not answer must leave time for the others.
    try {
      CallContext share = context;
      share.deadline = context.deadline.share(addresses_.size());
      return send(request, share);
    } catch (const NoAnswer& silence) {
      if (silence.maybe_delivered()) preferred_ = (preferred_ + 1) % addresses_.size();
      throw;
    }
  }

  template <class Request>
  typename Request::Reply attempt(const Request& request, const CallContext& context) {
    return send(request, context);
  }

 private:
  template <class Request>
  typename Request::Reply send(const Request& request, const CallContext& context) {
    // Down a dead connection, a change would have an unknown outcome for no reason, and a node that
    // has come back would seem to be away. A read is just sent again.
    std::unique_ptr<Connection> connection = take(context.deadline, !std::is_same_v<Request, Read>);
    std::optional<typename Request::Reply> reply;
    std::optional<Error> refusal;
    {
      Connection::Turn turn(*connection, context.deadline);
      try {
        reply = exchange(turn, request, context);
      } catch (const Error& error) {
        if (turn.left_unanswered()) throw;
        refusal = error;
      } catch (const kj::Exception& failure) {
        throw NoAnswer(ErrorKind::unavailable,
                       concat("lost the connection to node ", connection->node(), ": ",
                              printable(failure.getDescription().cStr())),
                       true);
      }
    }
    // The node soon closes a connection that it has turned away.
    const bool is_turned_away =
        refusal && !connection->has_served &&
        (refusal->kind() == ErrorKind::unauthorized || refusal->kind() == ErrorKind::busy);
    connection->has_served = true;
    if (!is_turned_away) give_back(std::move(connection));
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
    for (std::size_t left = addresses_.size();; --left) {
      const std::size_t index = preferred_;
      // A host that drops packets must leave time for the others.
      const Deadline share = deadline.share(left);
      try {
        return Connection::open(addresses_[index], credentials_, share);
      } catch (const NoAnswer&) {
        preferred_ = (index + 1) % addresses_.size();
        if (left == 1) throw;
      } catch (const kj::Exception& failure) {  // Such as no descriptor left for the event loop.
        throw NoAnswer(ErrorKind::unavailable,
                       concat("cannot connect: ", failure.getDescription().cStr()), false);
      }
    }
  }

  void give_back(std::unique_ptr<Connection> connection) {
    constexpr std::size_t kMaxIdle = 32;
    const std::lock_guard lock(mutex_);
    if (idle_.size() < kMaxIdle) idle_.push_back(std::move(connection));
  }

  const std::vector<Address> addresses_;
  const Credentials credentials_;
  std::atomic<std::size_t> preferred_ = 0;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Connection>> idle_;
};

}  // namespace

std::shared_ptr<Transport> make_rpc_transport(std::vector<Address> addresses,
                                              Credentials credentials) {
  return std::make_shared<RpcTransport>(std::move(addresses), std::move(credentials));
}

}  // namespace embank
