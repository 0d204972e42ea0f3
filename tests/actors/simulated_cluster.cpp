#include "tests/actors/simulated_cluster.h"

#include <doctest/doctest.h>

#include "core/specs/spec_changes.h"

namespace embank::testing {

Seeds seeds_to_run(std::uint64_t divisor) {
  const auto setting = [](const char* name, std::uint64_t otherwise) -> std::uint64_t {
    const char* const text = std::getenv(name);
    return text != nullptr ? std::stoull(text) : otherwise;
  };
  return {setting("EMBANK_FIRST_SEED", 0),
          (setting("EMBANK_SEEDS", 10000) + divisor - 1) / divisor};
}

// A node whose messages to others go through the simulated network.
class SimulatedCluster::Process final : public QueuedNode {
 public:
  Process(SimulatedCluster& cluster, const StoreSettings& settings)
      : QueuedNode(settings, cluster.files_, std::ref(cluster.random_),
                   [&cluster] { return cluster.now(); }),
        number(++cluster.started_),
        cluster_(cluster) {
    Process::on_reloaded(first_history());
  }

  void send(NodeNumber to, std::string message) override {
    if (cluster_.on_message) cluster_.on_message(context().settings.node, message);
    const PeerEvent event{context().settings.node, std::move(message)};
    cluster_.carry(to, false, [&cluster = cluster_, to, event] {
      cluster.processes_[to]->post([event](Coordinator& receiver) { receiver.on_peer(event); });
    });
  }
  void stop(const Error& reason) override { reason_to_end = reason; }

  // As start_engine() does for a node that is alone, before it takes any calls.
  void create_configured_tables() {
    for (const TableSpec& spec : context().settings.tables) {
      const auto call = std::make_shared<Call<Change>>();
      call->request.operation = configured_table(context().settings, spec);
      call->on_done = [] {};
      const AnyCall any = call;
      coordinator().submit({&any, 1});
      while (busy_actors() > 0) serve(0);
      if (call->error()) throw Error(*call->error());
    }
  }

  const std::uint64_t number;
  std::uint64_t frozen_until = 0;
  std::optional<Error> reason_to_end;

 private:
  void on_reloaded(const History& history) override {
    if (cluster_.on_epoch && context().settings.leads()) cluster_.on_epoch(history);
  }
  void on_sent_to_log(const Decision& decision) override {
    if (cluster_.on_decision) cluster_.on_decision(context().settings.node, decision);
  }

  SimulatedCluster& cluster_;
};

SimulatedCluster::SimulatedCluster(std::uint64_t seed, StoreSettings settings, NodeNumber nodes,
                                   NodeNumber lead)
    : on_refusal([](NodeNumber, const Error& reason) { FAIL(std::string(reason.what())); }),
      random_(seed),
      settings_(std::move(settings)),
      processes_(nodes) {
  if (nodes == 1) return;
  std::vector<NodeAddress> addresses(nodes);
  for (NodeNumber node = 0; node < nodes; ++node) addresses[node] = {concat(node), "nowhere"};
  settings_.cluster = ClusterMap(addresses, lead);
}

SimulatedCluster::~SimulatedCluster() = default;

StoreSettings SimulatedCluster::settings_of(NodeNumber node) const {
  StoreSettings own = settings_;
  own.node = node;
  if (size() > 1) own.node_name = own.cluster.nodes()[node].name;
  return own;
}

std::string SimulatedCluster::usual_data_dir(NodeNumber node) const {
  return settings_.storage.data_dir.empty() ? "" : concat(settings_.storage.data_dir, node);
}

void SimulatedCluster::start(NodeNumber node, const Start& how) {
  StoreSettings settings = settings_of(node);
  settings.storage.data_dir = how.data_dir;
  settings.storage.accept_loss = how.accept_loss;
  settings.shards = 1 + static_cast<std::uint32_t>(draw(2));
  try {
    auto process = std::make_unique<Process>(*this, settings);
    if (size() == 1) process->create_configured_tables();
    processes_[node] = std::move(process);
  } catch (const Error& refusal) {
    on_refusal(node, refusal);
  }
}

MemoryStatus SimulatedCluster::memory_of(NodeNumber node) const {
  return processes_[node]->context().memory->status();
}

void SimulatedCluster::kill(NodeNumber node) {
  processes_[node] = nullptr;
  // A broken connection is noticed at once, and a broken machine only by its silence.
  for (NodeNumber other = 0; other < size(); ++other) {
    Process* const watcher = processes_[other].get();
    if (watcher == nullptr || (node != lead() && other != lead()) || chance(30)) continue;
    watcher->post([=](Coordinator& coordinator) { coordinator.on_peer({node}); });
  }
}

void SimulatedCluster::freeze(NodeNumber node, std::uint64_t beats) {
  if (is_running(node)) processes_[node]->frozen_until = beats_ + beats;
}

void SimulatedCluster::lose_power() {
  for (auto& process : processes_) process = nullptr;
  files_ = files_->after_power_loss(draw(4));
}

bool SimulatedCluster::is_awake(NodeNumber node) const {
  return is_running(node) && processes_[node]->frozen_until <= beats_;
}

int SimulatedCluster::carry(std::optional<NodeNumber> to, bool same_process,
                            const std::function<void()>& arrive) {
  if ((to && !is_running(*to)) || chance(weather.dropped)) return 0;
  const int copies = chance(weather.repeated) ? 2 : 1;
  for (int copy = 0; copy < copies; ++copy) {
    const std::uint64_t delay = chance(weather.delayed) ? 1 + draw(1 + draw(20)) : 0;
    packets_.push_back(
        {beats_ + delay, to, to && same_process ? processes_[*to]->number : 0, arrive});
  }
  return copies;
}

void SimulatedCluster::submit(NodeNumber node, const AnyCall& call) {
  processes_[node]->post([call](Coordinator& coordinator) { coordinator.submit({&call, 1}); });
}

bool SimulatedCluster::step() {
  std::vector<std::size_t> due;
  for (std::size_t i = 0; i < packets_.size(); ++i) {
    const Packet& packet = packets_[i];
    const bool is_held = packet.to && is_running(*packet.to) && !is_awake(*packet.to);
    if (packet.due <= beats_ && !is_held) due.push_back(i);
  }
  std::size_t choices = due.size();
  for (NodeNumber node = 0; node < size(); ++node) {
    if (is_awake(node)) choices += processes_[node]->busy_actors(stalled);
  }
  if (choices == 0) return false;

  std::size_t choice = draw(choices);
  for (NodeNumber node = 0; node < size(); ++node) {
    const std::size_t actors = is_awake(node) ? processes_[node]->busy_actors(stalled) : 0;
    if (choice < actors) {
      if (processes_[node]->kind_of(choice, stalled) == weather.sluggish && chance(90)) return true;
      processes_[node]->serve(choice, stalled);
      if (const std::optional<Error> reason = processes_[node]->reason_to_end) {
        kill(node);
        on_refusal(node, *reason);
      }
      return true;
    }
    choice -= actors;
  }
  std::swap(packets_[due[choice]], packets_.back());
  const Packet packet = std::move(packets_.back());
  packets_.pop_back();
  const Process* const receiver = packet.to ? processes_[*packet.to].get() : nullptr;
  if (!packet.to ||
      (receiver != nullptr && (packet.process == 0 || packet.process == receiver->number))) {
    packet.arrive();
  }
  return true;
}

void SimulatedCluster::beat() {
  ++beats_;
  for (NodeNumber node = 0; node < size(); ++node) {
    if (!is_awake(node)) continue;
    processes_[node]->post([now = now()](Coordinator& coordinator) { coordinator.tick(now); });
  }
}

}  // namespace embank::testing
