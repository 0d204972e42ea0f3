#pragma once

#include "actors/reply_sizes.h"
#include "node/dispatch/call_costs.h"
#include "node/rpc/client_connection.h"

namespace embank {

// One call, from its arrival to its answer: what it is charged, and how it is counted.
class CallScope {
 public:
  template <class Request>
  CallScope(ServerContext& server_context, const Request& request, Clock::time_point start,
            std::uint64_t message_bytes, bool is_relayed)
      : server_context_(server_context),
        count_(count_of(request)),
        start_(start),
        message_bytes_(message_bytes),
        is_relayed_(is_relayed) {
    server_context_.traffic.calls_in_progress.add();
  }
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;
  ~CallScope() { server_context_.traffic.calls_in_progress.subtract(); }

  bool is_relayed() const { return is_relayed_; }

  // Charges the link for the request and its likely reply, in place of any earlier charge. Throws
  // `busy`.
  template <class Request>
  void admit(ClientConnection& link, const Request& request, const ReplySizes& sizes,
             const StoreSettings& settings) {
    // In a cluster, the table may be one that this node has not heard of yet.
    const std::uint64_t widest = std::max<std::uint64_t>(sizes.widest_row, is_relayed_ ? 1024 : 0);
    charge_ = nullptr;
    bytes_ = LikelyBytes{message_bytes_, widest, sizes.dense, sizes.description,
                         settings.training.grads_to_wait}(request);
    if constexpr (std::is_same_v<Request, Change>) {
      admit_change(link, request, settings.training.grads_to_wait > 1);
    } else {
      // What a checkpoint brings is here already, and refusing it would lose it.
      if (!std::is_same_v<Request, JobRequest>) link.check_room(bytes_, is_relayed_);
      charge_ = link.charge(bytes_, ClientConnection::Use::read, is_relayed_);
    }
  }

  // The caller has gone, and the store holds the call until `is_done`.
  void orphan(std::shared_ptr<const std::atomic<bool>> is_done);

  void end(ClientConnection& link, const std::optional<Error>& error);
  void end(ClientConnection& link, const std::optional<Error>& error, const ChangeReply& reply);

 private:
  void admit_change(ClientConnection& link, const Change& change, bool has_rounds);
  void count(const std::optional<Error>& error);

  ServerContext& server_context_;
  CallCount count_;
  Clock::time_point start_;
  std::uint64_t message_bytes_;
  bool is_relayed_;
  std::uint64_t bytes_ = 0;
  std::string deed_;  // For the log, if it is applied.
  ClientConnection::Charge charge_;
};

}  // namespace embank
