#include "tests/actors/simulated_cluster.h"

#include <doctest/doctest.h>

namespace embank::testing {

// What coordinator_actor.cpp and the other shells do with CAF.
class SimulatedCluster::Process final : Coordinator::Outbox,
                                        Coordinator::StorageOutbox,
                                        Coordinator::ClusterOutbox {
 public:
  Process(SimulatedCluster& cluster, const StoreSettings& settings)
      : number(++cluster.started_),
        coordinator(0, settings, *this, this),
        cluster_(cluster),
        context_{settings, NodeDevices({"cpu"}), cluster.files_, [](const std::string&) {},
                 [&cluster] { return cluster.random_(); }} {
    lock_directories(context_);
    Progress progress;
    StoreState state = open_store(context_, progress);
    checkpointer_.emplace(context_, state);
    adopt(state);
    coordinator.resume(state, *this);
  }

  // One mailbox for each `owner`.
  void post(const void* owner, std::function<void()> message) {
    auto box = std::ranges::find(mailboxes_, owner, &Mailbox::owner);
    if (box == mailboxes_.end()) box = mailboxes_.insert(box, {owner});
    box->messages.push_back(std::move(message));
  }

  std::size_t busy_actors() const {
    return std::ranges::count_if(mailboxes_,
                                 [this](const Mailbox& box) { return !is(cluster_.stalled, box); });
  }

  void serve(std::size_t actor) {
    const auto box = std::ranges::find_if(mailboxes_, [&](const Mailbox& each) {
      return !is(cluster_.stalled, each) && actor-- == 0;
    });
    if (is(cluster_.weather.sluggish, *box) && cluster_.chance(90)) return;
    const std::function<void()> message = std::move(box->messages.front());
    box->messages.pop_front();
    if (box->messages.empty()) mailboxes_.erase(box);
    message();
  }

  const std::uint64_t number;
  Coordinator coordinator;
  std::uint64_t frozen_until = 0;
  std::optional<Error> reason_to_end;

 private:
  struct Mailbox {
    const void* owner = nullptr;
    std::list<std::function<void()>> messages;
  };

  bool is(Actor kind, const Mailbox& box) const {
    if (box.owner == this) return false;
    if (box.owner == log_.get()) return kind == Actor::log;
    return kind == (box.owner == &checkpointer_ ? Actor::checkpointer : Actor::shard);
  }

  template <class Machine, class Task>
  void post_task(const std::shared_ptr<Machine>& machine, Task task) {
    post(machine.get(), [this, machine, task = std::move(task)] {
      if (const std::optional<Prepared> prepared = machine->handle(task)) {
        post(this, [this, prepared] { coordinator.on_prepared(*prepared); });
      }
      if constexpr (std::is_same_v<Machine, WalWriter>) queue_flush(machine);
    });
  }

  void queue_flush(const std::shared_ptr<WalWriter>& log) {
    if (!log->has_news() || std::exchange(flush_is_queued_, true)) return;
    post(log.get(), [this, log] {
      flush_is_queued_ = false;
      post(this, [this, logged = log->flush()] { coordinator.on_logged(logged); });
    });
  }

  void start_shards(const TableInfo& table) override {
    for (const Device device : table.devices) {
      shards_[table.id].push_back(
          context_.make_shard(table.spec, context_.make_rows(table.spec, device)));
    }
  }
  void stop_shards(TableId table) override { shards_.erase(table); }

  void hand_over(TableId from, const TableInfo& to) override {
    shards_[to.id] = std::move(shards_.extract(from).mapped());
    for (std::uint32_t shard = 0; shard < to.devices.size(); ++shard) {
      send(to.id, shard, context_.make_succession(to, shard));
    }
  }
  void send(TableId table, std::uint32_t shard, ShardTask task) override {
    post_task(shards_.at(table).at(shard), std::move(task));
  }
  void send(DenseTask task) override { post_task(dense_, std::move(task)); }
  void send(LogTask task) override {
    REQUIRE(log_ != nullptr);
    post_task(log_, std::move(task));
  }
  void send(CheckpointerTask task) override {
    post(&checkpointer_, [this, task = std::move(task)] {
      std::optional<JobNews> news = checkpointer_.value().handle(task, cluster_.now());
      if (!news) return;
      news->when = cluster_.now();
      post(this, [this, news] { coordinator.on_news(*news); });
    });
  }

  std::shared_ptr<Snapshot> make_snapshot() override {
    auto snapshot = std::make_shared<Snapshot>();
    snapshot->send = [this](SnapshotPiece piece) { send(CheckpointerTask(std::move(piece))); };
    return snapshot;
  }

  void connect(ShardName shard, BeginTask::Source& source) override {
    const auto link = [&](auto sender) {
      source.drain = sender;
      source.settle = sender;
    };
    if (shard.first == kDenseTable) {
      return link([this, to = dense_](auto task) { post_task(to, DenseTask(std::move(task))); });
    }
    link([this, to = shards_.at(shard.first).at(shard.second)](auto task) {
      post_task(to, ShardTask(std::move(task)));
    });
  }

  void stop_all_shards() override {
    shards_.clear();
    dense_ = nullptr;
    log_ = nullptr;
  }
  void adopt(const StoreState& state) override {
    shards_ = state.shards;
    dense_ = state.dense;
    log_ = state.log;
  }
  void warn(const std::string&) override {}

  void send(NodeNumber to, std::string message) override {
    cluster_.carry(
        to, false, [&cluster = cluster_, to, event = PeerEvent{context_.settings.node, message}] {
          Process& receiver = *cluster.processes_[to];
          receiver.post(&receiver, [&receiver, event] { receiver.coordinator.on_peer(event); });
        });
  }
  Placement placement(const std::string&) override { return {{kCpu}}; }
  void ready() override {}
  void stop(const Error& reason) override { reason_to_end = reason; }

  SimulatedCluster& cluster_;
  NodeContext context_;
  std::optional<Checkpointer> checkpointer_;
  std::map<TableId, std::vector<std::shared_ptr<Shard>>> shards_;
  std::shared_ptr<DenseShard> dense_;
  std::shared_ptr<WalWriter> log_;
  bool flush_is_queued_ = false;
  std::vector<Mailbox> mailboxes_;
};

SimulatedCluster::SimulatedCluster(std::uint64_t seed, StoreSettings settings, NodeNumber nodes)
    : on_refusal([](NodeNumber, const Error& reason) { FAIL(std::string(reason.what())); }),
      random_(seed),
      settings_(std::move(settings)),
      processes_(nodes) {
  std::vector<NodeAddress> addresses(nodes);
  for (NodeNumber node = 0; node < nodes; ++node) addresses[node] = {concat(node), "nowhere"};
  settings_.cluster = ClusterMap(addresses);
}

SimulatedCluster::~SimulatedCluster() = default;

StoreSettings SimulatedCluster::settings_of(NodeNumber node) const {
  StoreSettings own = settings_;
  own.node = node;
  own.node_name = own.cluster.nodes()[node].name;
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
    processes_[node] = std::make_unique<Process>(*this, settings);
  } catch (const Error& refusal) {
    on_refusal(node, refusal);
  }
}

void SimulatedCluster::kill(NodeNumber node) {
  processes_[node] = nullptr;
  // A broken connection is noticed at once, and a broken machine only by its silence.
  for (NodeNumber other = 0; other < size(); ++other) {
    Process* const watcher = processes_[other].get();
    if (watcher == nullptr || (node != lead() && other != lead()) || chance(30)) continue;
    watcher->post(watcher, [=] { watcher->coordinator.on_peer({node}); });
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
  Process& process = *processes_[node];
  process.post(&process, [&process, call] { process.coordinator.submit(call); });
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
    if (is_awake(node)) choices += processes_[node]->busy_actors();
  }
  if (choices == 0) return false;

  std::size_t choice = draw(choices);
  for (NodeNumber node = 0; node < size(); ++node) {
    const std::size_t actors = is_awake(node) ? processes_[node]->busy_actors() : 0;
    if (choice < actors) {
      processes_[node]->serve(choice);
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
    Process& process = *processes_[node];
    process.post(&process, [&process, now = now()] { process.coordinator.tick(now); });
  }
}

}  // namespace embank::testing
