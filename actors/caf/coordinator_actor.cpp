#include <caf/send.hpp>

#include <unordered_map>

#include "actors/caf/supervised_actor.h"

namespace embank {
namespace {

class CoordinatorShell final : public SupervisedActor<CoordinatorActor>,
                               private Coordinator::Outbox,
                               private Coordinator::StorageOutbox,
                               private Coordinator::ClusterOutbox {
 public:
  CoordinatorShell(caf::actor_config& config, ActorContext* shared,
                   std::shared_ptr<StoreState> state, ClusterHooks hooks)
      : SupervisedActor(config, *shared, "the coordinator"),
        context_(shared->context),
        first_state_(std::move(state)),
        hooks_(std::move(hooks)),
        machine_(0, context_.settings, *this, this) {}

  behavior_type make_behavior() override {
    supervised([&] { start(*std::exchange(first_state_, nullptr)); });
    return {
        [this](const AnyCall& call) {
          is_in_hurry_ = is_small_read(call);
          react(&Coordinator::submit, call);
          is_in_hurry_ = false;
        },
        [this](const std::vector<AnyCall>& calls) { react(&Coordinator::submit_all, calls); },
        [this](const Prepared& prepared) { react(&Coordinator::on_prepared, prepared); },
        [this](const Logged& logged) { react(&Coordinator::on_logged, logged); },
        [this](const JobNews& news) { react(&Coordinator::on_news, news); },
        [this](const PeerEvent& event) { react(&Coordinator::on_peer, event); },
        [this](caf::tick_atom) {
          if (alarm_ <= Clock::now()) alarm_.reset();
          react(&Coordinator::tick, Clock::now());
        },
        [this](caf::close_atom) { supervised([&] { machine_.shut_down(); }); },
    };
  }

  void on_exit() override {
    stop_all_shards();
    if (checkpointer_) caf::anon_send_exit(checkpointer_, caf::exit_reason::user_shutdown);
    checkpointer_ = nullptr;
  }

 private:
  using Base = CoordinatorActor::base;

  void start(StoreState& state) {
    if (context_.settings.storage.has_checkpoints() || !context_.settings.cluster.is_single()) {
      checkpointer_ = spawn_checkpointer(system(), shared_, state, address());
    }
    adopt(state);
    machine_.resume(state, *this);
    note_sizes();
    set_alarm();
  }

  template <class Method, class Event>
  void react(Method method, const Event& event) {
    supervised([&] {
      (machine_.*method)(event);
      note_sizes();
      set_alarm();
    });
  }

  void note_sizes() {
    const Catalog& catalog = machine_.catalog();
    const std::size_t parameters = catalog.has_dense() ? catalog.dense().shapes.size() : 0;
    const std::uint64_t description =
        ReplySizes::kForName * (shards_.size() + parameters) +
        ReplySizes::kForShard * catalog.shard_count() * context_.settings.cluster.size();
    if (context_.reply_sizes.description != description)
      context_.reply_sizes.description = description;
    // Parameters are only ever added, and keep their shapes.
    if (std::exchange(noted_parameters_, parameters) == parameters) return;
    std::uint64_t dense = 0;
    if (parameters > 0) {
      for (const auto& [name, shape] : catalog.dense().shapes)
        dense += sizeof(float) * element_count(name, shape);
    }
    context_.reply_sizes.dense = dense;
  }

  void start_shards(const TableInfo& table) override {
    for (const Device device : table.devices) {
      shards_[table.id].push_back(
          spawn_shard(system(), shared_,
                      context_.make_shard(table.spec, context_.make_rows(table.spec, device))));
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
    const ShardActor& actor = shards_.at(table).at(shard);
    Base::send(actor, std::move(task));
    if (is_in_hurry_) hurry(caf::actor_cast<caf::abstract_actor*>(actor));
  }

  void send(DenseTask task) override { Base::send(dense_, std::move(task)); }
  void send(LogTask task) override {
    shared_.log_queue.add(queued_bytes(task));
    Base::send(log_, std::move(task));
  }
  void send(CheckpointerTask task) override { Base::send(checkpointer_, std::move(task)); }

  void adopt(const StoreState& state) override {
    noted_parameters_.reset();
    for (const auto& [table, shards] : state.shards) {
      for (const auto& shard : shards)
        shards_[table].push_back(spawn_shard(system(), shared_, shard));
    }
    dense_ = spawn_dense_shard(system(), shared_, state.dense);
    if (state.log) log_ = spawn_log(system(), shared_, state.log, address());
  }

  void stop_all_shards() override {
    shards_.clear();
    dense_ = nullptr;
    if (log_) caf::anon_send_exit(log_, caf::exit_reason::user_shutdown);
    log_ = nullptr;
  }

  std::shared_ptr<Snapshot> make_snapshot() override {
    auto snapshot = std::make_shared<Snapshot>();
    snapshot->send = [checkpointer = checkpointer_, &shared = shared_](SnapshotPiece piece) {
      shared.checkpoint_queue.add(piece.bytes);
      caf::anon_send(checkpointer, CheckpointerTask(std::move(piece)));
    };
    return snapshot;
  }

  void connect(ShardName shard, BeginTask::Source& source) override {
    const auto link = [&](auto sender) {
      source.drain = sender;
      source.settle = sender;
    };
    if (shard.first == kDenseTable) {
      return link([to = dense_](auto task) { caf::anon_send(to, DenseTask(std::move(task))); });
    }
    link([to = shards_.at(shard.first).at(shard.second)](auto task) {
      caf::anon_send(to, ShardTask(std::move(task)));
    });
  }

  void warn(const std::string& text) override { context_.warn(text); }

  Coordinator::FullQueue full_queue() override {
    if (shared_.log_queue.is_full()) return Coordinator::FullQueue::log;
    if (shared_.checkpoint_queue.is_full()) return Coordinator::FullQueue::checkpoint;
    return Coordinator::FullQueue::none;
  }

  std::optional<std::string> stalled_log() override {
    return shared_.disk.stall(std::chrono::milliseconds(500), context_.log().path());
  }

  std::optional<std::string> hung_disk() override {
    return shared_.disk.stall(DiskWatch::kPatience);
  }

  void send(NodeNumber to, std::string message) override { hooks_.send(to, std::move(message)); }
  Placement placement(const std::string& device) override {
    return context_.devices.placement(device);
  }
  void ready() override { hooks_.ready(); }
  void stop(const Error& reason) override { hooks_.stop(reason); }

  void set_alarm() {
    const std::optional<Clock::time_point> deadline = machine_.next_deadline();
    if (!deadline || (alarm_ && *alarm_ <= *deadline)) return;
    // Not far ahead: an alarm cannot be taken back when an earlier one is needed.
    const Clock::time_point now = Clock::now();
    alarm_ = std::clamp(*deadline, now, now + std::chrono::seconds(5));
    delayed_send(CoordinatorActor(this), *alarm_ - now, caf::tick_atom::value);
  }

  const NodeContext& context_;
  std::shared_ptr<StoreState> first_state_;
  ClusterHooks hooks_;
  Coordinator machine_;
  std::unordered_map<TableId, std::vector<ShardActor>> shards_;
  DenseActor dense_;
  LogActor log_;
  CheckpointActor checkpointer_;
  bool is_in_hurry_ = false;  // While it routes a small read.
  std::optional<Clock::time_point> alarm_;
  std::optional<std::size_t> noted_parameters_;  // None once the store has been replaced.
};

}  // namespace

CoordinatorActor spawn_coordinator(caf::actor_system& system, ActorContext& shared,
                                   std::shared_ptr<StoreState> state, ClusterHooks hooks) {
  return system.spawn<CoordinatorShell>(&shared, std::move(state), std::move(hooks));
}

}  // namespace embank
