#include "client/routing/router.h"

#include <mutex>

#include "client/routing/cluster_calls.h"

namespace embank {
namespace {

class Router final : public UniformTransport<Router> {
 public:
  Router(std::shared_ptr<Transport> seed, Connector connect)
      : seed_(std::move(seed)), connect_(std::move(connect)), contact_(seed_) {}

  bool is_in_process() const override { return false; }
  const char* name() const override { return seed_->name(); }

  Welcome attempt(const Hello& request, const CallContext& context) {
    if (!request.layout_only) return attempt<Hello>(request, context);
    Welcome welcome = learn_layout(context);
    // Any node gives the map, so a client can connect while the lead is away. Only the lead could
    // say whether the client's stamp still holds, so that is left for a later call.
    if (!welcome.settings.cluster.is_single()) welcome.stamp = context.seen;
    return welcome;
  }

  template <class Request>
  typename Request::Reply attempt(const Request& request, CallContext context) {
    const std::shared_ptr<ClusterCalls> calls = cluster(context);
    try {
      if (calls) return calls->call(request, context);
      context.node_rank = NodeRank();
      return contact()->call(request, context);
    } catch (const NoAnswer&) {
      if (calls) doubts_layout_ = true;
      throw;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::outdated) throw;
      catch_up(calls.get(), context);
      throw NoAnswer(ErrorKind::unavailable, error.what(), false);
    }
  }

 private:
  std::shared_ptr<Transport> contact() {
    const std::lock_guard lock(mutex_);
    return contact_;
  }

  // The seed's nodes may have left the cluster, so after each silence another node of the map is
  // tried.
  Welcome ask_for_layout(const CallContext& context) {
    try {
      return contact()->call(Hello{true}, context);
    } catch (const NoAnswer&) {
      const std::lock_guard lock(mutex_);
      if (!cluster_) throw;
      const std::vector<NodeAddress>& nodes = cluster_->map().nodes();
      const std::size_t turn = turns_++ % (nodes.size() + 1);
      contact_ = turn < nodes.size() ? connect_(nodes[turn]) : seed_;
      throw;
    }
  }

  Welcome learn_layout(const CallContext& context) {
    Welcome welcome = ask_for_layout(context);
    const std::vector<NodeAddress>& nodes = welcome.settings.cluster.nodes();
    const std::lock_guard lock(mutex_);
    knows_layout_ = true;
    if (nodes.empty()) {
      cluster_ = nullptr;
    } else if (!cluster_ || cluster_->map() != welcome.settings.cluster) {
      std::vector<std::shared_ptr<Transport>> transports;
      transports.reserve(nodes.size());
      for (const NodeAddress& node : nodes) transports.push_back(connect_(node));
      cluster_ = std::make_shared<ClusterCalls>(welcome.settings, std::move(transports));
    }
    return welcome;
  }

  // Fetches the map first if it is unknown or in doubt. Returns null for a node that is alone.
  std::shared_ptr<ClusterCalls> cluster(const CallContext& context) {
    constexpr auto kBrief = std::chrono::milliseconds(250);
    if (!knows_layout_) {
      try {
        learn_layout({{}, context.deadline});
      } catch (const NoAnswer& silence) {
        throw silence.undelivered();
      }
    } else if (doubts_layout_.exchange(false)) {
      failure_of([&] {
        learn_layout({{}, context.deadline.share(4).within(kBrief).checked_by({})});
      });
    }
    const std::lock_guard lock(mutex_);
    return cluster_;
  }

  // Finds out why a call was outdated, and throws if the reason is a rollback.
  void catch_up(ClusterCalls* calls, const CallContext& context) {
    try {
      if (calls == nullptr || !calls->nodes().probe_lead(context)) doubts_layout_ = true;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::outdated) throw;
      doubts_layout_ = true;
    }
    context.deadline.pause({});
  }

  const std::shared_ptr<Transport> seed_;
  const Connector connect_;
  std::atomic<bool> knows_layout_ = false;
  std::atomic<bool> doubts_layout_ = false;
  std::mutex mutex_;
  std::shared_ptr<Transport> contact_;  // The node that is asked for the map.
  std::size_t turns_ = 0;
  std::shared_ptr<ClusterCalls> cluster_;
};

}  // namespace

std::shared_ptr<Transport> make_router(std::shared_ptr<Transport> seed, Connector connect) {
  return std::make_shared<Router>(std::move(seed), std::move(connect));
}

}  // namespace embank
