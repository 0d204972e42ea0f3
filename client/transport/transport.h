#pragma once

#include "core/model/address.h"
#include "net/retry.h"

namespace embank {

class Tls;

struct CallContext {
  Stamp seen;
  Deadline deadline;
  // Goes up with each rollback that the client meets. What it has cached holds for one generation.
  std::uint64_t generation = 0;
  NodeRank node_rank{0, 0};  // Which node the router believes that it is calling.

  CallContext until(const Deadline& other) const { return {seen, other, generation, node_rank}; }
  CallContext having_seen(Stamp other) const { return {other, deadline, generation, node_rank}; }
  // For an attempt that must leave time for another.
  CallContext briefly(Clock::duration most) const { return until(deadline.share(2).within(most)); }
};

// Carries requests to a node. Safe to use from many threads. Each call makes one attempt, and
// throws the node's Error or NoAnswer. However it ends, it no longer touches borrowed arrays.
class Transport {
 public:
  virtual ~Transport() = default;

  // Then a duplicate id costs no more than copying its row, and a pull need not look for any.
  virtual bool shares_memory() const = 0;

  virtual Welcome call(const Hello& request, const CallContext& context) = 0;
  virtual Description call(const Describe& request, const CallContext& context) = 0;
  virtual ReadReply call(const Read& request, const CallContext& context) = 0;
  virtual ScanReply call(const Scan& request, const CallContext& context) = 0;
  virtual DenseReply call(const ReadDense& request, const CallContext& context) = 0;
  virtual ChangeReply call(const Change& request, const CallContext& context) = 0;
  virtual ChangeReply call(const Resolve& request, const CallContext& context) = 0;
  virtual JobReply call(const JobRequest& request, const CallContext& context) = 0;
  virtual CheckpointList call(const ListCheckpoints& request, const CallContext& context) = 0;
  virtual CheckpointBytes call(const ReadCheckpoint& request, const CallContext& context) = 0;

  // Its client is closing. If that ends a store, this throws what the store could not save.
  virtual void close() {}
};

// For a transport that treats all requests alike, in a template `attempt(request, context)`.
template <class Self>
class UniformTransport : public Transport {
 public:
  Welcome call(const Hello& r, const CallContext& c) final { return self().attempt(r, c); }
  Description call(const Describe& r, const CallContext& c) final { return self().attempt(r, c); }
  ReadReply call(const Read& r, const CallContext& c) final { return self().attempt(r, c); }
  ScanReply call(const Scan& r, const CallContext& c) final { return self().attempt(r, c); }
  DenseReply call(const ReadDense& r, const CallContext& c) final { return self().attempt(r, c); }
  ChangeReply call(const Change& r, const CallContext& c) final { return self().attempt(r, c); }
  ChangeReply call(const Resolve& r, const CallContext& c) final { return self().attempt(r, c); }
  JobReply call(const JobRequest& r, const CallContext& c) final { return self().attempt(r, c); }
  CheckpointList call(const ListCheckpoints& r, const CallContext& c) final {
    return self().attempt(r, c);
  }
  CheckpointBytes call(const ReadCheckpoint& r, const CallContext& c) final {
    return self().attempt(r, c);
  }

 private:
  Self& self() { return static_cast<Self&>(*this); }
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
