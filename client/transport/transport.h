#pragma once

#include <variant>

#include "core/cluster/address.h"
#include "net/retry.h"

namespace embank {

class Tls;

struct CallContext {
  Stamp seen;
  Deadline deadline;
  // Goes up with each rollback that the client meets. What it has cached holds for one generation.
  std::uint64_t generation = 0;
  NodeRank node_rank{0, 0};  // Which node the router believes that it is calling.
  bool is_relayed = false;   // A node makes the call for a client that does no routing.
  Author author;

  CallContext until(const Deadline& other) const {
    return {seen, other, generation, node_rank, is_relayed, author};
  }
  CallContext having_seen(Stamp other) const {
    return {other, deadline, generation, node_rank, is_relayed, author};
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
  virtual bool shares_memory() const = 0;

  template <class Request>
  typename Request::Reply call(const Request& request, const CallContext& context) {
    return std::get<typename Request::Reply>(call_any(&request, context));
  }
  virtual AnyReply call_any(AnyRequest request, const CallContext& context) = 0;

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

// How a client and the nodes come to trust each other.
struct Credentials {
  std::string token;  // Empty for none.
  std::shared_ptr<const Tls> tls;
};

// Cap'n Proto RPC over TCP, which connects on demand to the first address that answers. The
// addresses are of a node that is alone, or of any nodes of a cluster.
std::shared_ptr<Transport> make_router(std::vector<Address> addresses, Credentials credentials);

}  // namespace embank
