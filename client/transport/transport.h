#pragma once

#include <variant>

#include "core/cluster/address.h"
#include "embank/client.h"
#include "net/retry.h"

namespace embank {

class Awaited;
class Tls;

// A request that is on its way, and whose answer a later call takes: see Transport::send_ahead.
class SentAhead {
 public:
  virtual ~SentAhead() = default;
  virtual Awaited& answer() = 0;
  // If so, the call that takes the answer returns at once.
  virtual bool has_succeeded() const = 0;
};

struct CallContext {
  Stamp seen;
  Deadline deadline;
  // Goes up with each rollback that the client meets. What it has cached holds for one generation.
  std::uint64_t generation = 0;
  NodeRank node_rank{0, 0};  // Which node the router believes that it is calling.
  bool is_relayed = false;   // A node makes the call for a client that does no routing.
  Author author;
  SentAhead* sent_ahead = nullptr;

  CallContext until(const Deadline& other) const {
    return {seen, other, generation, node_rank, is_relayed, author, sent_ahead};
  }
  CallContext having_seen(Stamp other) const {
    return {other, deadline, generation, node_rank, is_relayed, author, sent_ahead};
  }
  // For an attempt that must leave time for another.
  CallContext briefly(Clock::duration most) const { return until(deadline.share(2).within(most)); }
};

using AnyRequest = std::variant<const Hello*, const Describe*, const Read*, const Scan*,
                                const ReadDense*, const Change*, const Resolve*, const JobRequest*,
                                const ListCheckpoints*, const ReadCheckpoint*>;
using AnyReply = std::variant<Welcome, Description, ReadReply, ScanReply, DenseReply, ChangeReply,
                              JobReply, CheckpointList, CheckpointBytes>;

// Carries requests to a node. Safe to use from many threads. Each call makes one attempt, and
// throws the node's Error or NoAnswer. However it ends, it no longer touches borrowed arrays.
class Transport {
 public:
  virtual ~Transport() = default;

  // If so, a duplicate id costs no more than copying its row, and a pull need not look for any.
  virtual bool is_in_process() const = 0;

  // As Store::transport.
  virtual const char* name() const { return "embedded"; }

  template <class Request>
  typename Request::Reply call(const Request& request, const CallContext& context) {
    return std::get<typename Request::Reply>(call_any(&request, context));
  }
  virtual AnyReply call_any(AnyRequest request, const CallContext& context) = 0;

  // Sends a request without waiting, so that one thread can ask several nodes at once. The first
  // attempt of that same request, with the result in its context, takes the answer. It is null if
  // the request cannot go out like that.
  virtual std::unique_ptr<SentAhead> send_ahead(AnyRequest, const CallContext&) { return nullptr; }

  // Its client is closing. If that ends a store, this throws what the store could not save.
  virtual void close() {}
};

// For a transport that has an `attempt(request, context)` for each type of request, or a template.
template <class Self>
class UniformTransport : public Transport {
 public:
  AnyReply call_any(AnyRequest request, const CallContext& context) final {
    Self& self = static_cast<Self&>(*this);
    return std::visit([&](auto* one) -> AnyReply { return self.attempt(*one, context); }, request);
  }
};

template <class Request>
typename Request::Reply call_until_answered(Transport& transport, const Request& request,
                                            const CallContext& context, bool& maybe_delivered) {
  return until_answered(context.deadline, maybe_delivered,
                        [&] { return transport.call(request, context); });
}

// How a client reaches the nodes, and how they come to trust each other.
struct DialOptions {
  std::string token;  // Empty for none.
  std::shared_ptr<const Tls> tls;
  TransportChoice transport = TransportChoice::automatic;
};

// Cap'n Proto RPC, which connects on demand to the first address that answers. The addresses are of
// a node that is alone, or of any nodes of a cluster.
std::shared_ptr<Transport> make_router(std::vector<Address> addresses, DialOptions options);

}  // namespace embank
