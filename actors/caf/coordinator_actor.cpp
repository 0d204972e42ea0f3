#include "actors/caf/shells.h"

namespace embank {
namespace {

// Runs a Coordinator as a CAF actor, and gives it CAF actors for mailboxes.
class CoordinatorShell final : public SupervisedActor<CoordinatorActor>, private Runtime {
 public:
  CoordinatorShell(caf::actor_config& config, ActorContext* shared,
                   std::shared_ptr<StoreState> state, ClusterHooks hooks)
      : SupervisedActor(config, *shared, "the coordinator"),
        first_state_(std::move(state)),
        hooks_(std::move(hooks)) {}

  behavior_type make_behavior() override {
    react([&] { machine_.emplace(context_, runtime(), *std::exchange(first_state_, nullptr)); });
    return {
        [this](const AnyCall& call) {
          is_in_hurry_ = is_small_read(call);
          react([&] { machine_->submit({&call, 1}); });
          is_in_hurry_ = false;
        },
        [this](const std::vector<AnyCall>& calls) { react([&] { machine_->submit(calls); }); },
        [this](const Prepared& prepared) { react([&] { machine_->on_prepared(prepared); }); },
        [this](const Logged& logged) { react([&] { machine_->on_logged(logged); }); },
        [this](const JobNews& news) { react([&] { machine_->on_news(news); }); },
        [this](const PeerEvent& event) { react([&] { machine_->on_peer(event); }); },
        [this](caf::tick_atom) {
          if (alarm_ <= Clock::now()) alarm_ = Clock::time_point::max();
          react([&] { machine_->tick(Clock::now()); });
        },
        [this](caf::close_atom) { react([&] { machine_->shut_down(); }); },
    };
  }

  void on_exit() override {
    machine_.reset();
    // The checkpointer holds snapshots that hold its handle, so it would never end by itself.
    if (checkpointer_) caf::anon_send_exit(checkpointer_, caf::exit_reason::user_shutdown);
    checkpointer_ = nullptr;
  }

 private:
  template <class Actor, class Task>
  class ActorMailbox final : public Mailbox<Task> {
   public:
    ActorMailbox(CoordinatorShell& shell, Actor actor)
        : shell_(shell), shared_(shell.shared_), actor_(std::move(actor)) {}

    ~ActorMailbox() override {
      // An actor with a thread of its own does not end by losing its last handle.
      if constexpr (std::is_same_v<Task, LogTask>) {
        failure_of([&] { caf::anon_send_exit(actor_, caf::exit_reason::user_shutdown); });
      }
    }

    void send(Task task) override {
      if constexpr (std::is_same_v<Task, LogTask>) shared_.log_queue.add(queued_bytes(task));
      shell_.CoordinatorActor::base::send(actor_, std::move(task));
      if (std::is_same_v<Task, ShardTask> && shell_.is_in_hurry_)
        hurry(caf::actor_cast<caf::abstract_actor*>(actor_));
    }

    void post(Task task) override {
      if constexpr (std::is_same_v<Task, CheckpointerTask>) {
        shared_.checkpoint_queue.add(std::get<SnapshotPiece>(task).bytes);
      }
      caf::anon_send(actor_, std::move(task));
    }

   private:
    CoordinatorShell& shell_;  // Not for post(), which may come after the coordinator has ended.
    ActorContext& shared_;
    Actor actor_;
  };

  Runtime& runtime() { return *this; }

  template <class Work>
  void react(Work work) {
    supervised([&] {
      work();
      note_sizes();
      set_alarm();
    });
  }

  void note_sizes() {
    const Catalog& catalog = machine_->catalog();
    const std::size_t parameters = catalog.has_dense() ? catalog.dense().shapes.size() : 0;
    const std::uint64_t description =
        ReplySizes::kForName * (catalog.table_count() + parameters) +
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

  template <class Shell, caf::spawn_options Options = caf::no_spawn_options, class Machine>
  auto spawn_shell(const char* name, std::shared_ptr<Machine> machine) {
    return system().spawn<Shell, Options>(&shared_, name, std::move(machine), address());
  }

  template <class Task, class Actor>
  MailboxPtr<Task> mailbox_of(Actor actor) {
    return std::make_shared<ActorMailbox<Actor, Task>>(*this, std::move(actor));
  }

  MailboxPtr<ShardTask> spawn(std::shared_ptr<Shard> shard) override {
    return mailbox_of<ShardTask>(
        spawn_shell<ShardShell<ShardActor, Shard, ShardTask>>("a shard", std::move(shard)));
  }

  MailboxPtr<DenseTask> spawn(std::shared_ptr<DenseShard> shard) override {
    noted_parameters_.reset();
    return mailbox_of<DenseTask>(spawn_shell<ShardShell<DenseActor, DenseShard, DenseTask>>(
        "the shard of dense parameters", std::move(shard)));
  }

  // The log and the checkpointer wait for the disk, so each has a thread of its own.
  MailboxPtr<LogTask> spawn(std::shared_ptr<WalWriter> log) override {
    return mailbox_of<LogTask>(spawn_shell<LogShell, caf::detached>("the log", std::move(log)));
  }

  MailboxPtr<CheckpointerTask> spawn(std::shared_ptr<Checkpointer> checkpointer) override {
    checkpointer_ =
        spawn_shell<CheckpointShell, caf::detached>("the checkpointer", std::move(checkpointer));
    return mailbox_of<CheckpointerTask>(checkpointer_);
  }

  FullQueue full_queue() override {
    if (shared_.log_queue.is_full()) return FullQueue::log;
    return shared_.checkpoint_queue.is_full() ? FullQueue::checkpoint : FullQueue::none;
  }

  std::optional<std::string> stalled_log() override {
    return shared_.disk.stall(std::chrono::milliseconds(500), context_.log().path());
  }

  std::optional<std::string> hung_disk() override {
    return shared_.disk.stall(DiskWatch::kPatience);
  }

  void send(NodeNumber to, std::string message) override { hooks_.send(to, std::move(message)); }
  void ready() override {
    if (!std::exchange(has_said_ready_, true)) hooks_.ready();
  }
  void stop(const Error& reason) override { hooks_.stop(reason); }

  void set_alarm() {
    const Clock::time_point deadline = machine_->next_deadline();
    if (alarm_ <= deadline) return;
    // The alarm is never set far ahead, since it cannot be taken back when an earlier one is
    // needed.
    const Clock::time_point now = Clock::now();
    alarm_ = std::clamp(deadline, now, now + std::chrono::seconds(5));
    delayed_send(CoordinatorActor(this), alarm_ - now, caf::tick_atom::value);
  }

  const NodeContext& context_ = shared_.context;
  std::shared_ptr<StoreState> first_state_;
  ClusterHooks hooks_;
  std::optional<Coordinator> machine_;
  CheckpointActor checkpointer_;
  bool is_in_hurry_ = false;  // While it routes a small read.
  bool has_said_ready_ = false;
  Clock::time_point alarm_ = Clock::time_point::max();
  std::optional<std::size_t> noted_parameters_;  // None once the store has been replaced.
};

}  // namespace

CoordinatorActor spawn_coordinator(caf::actor_system& system, ActorContext& shared,
                                   std::shared_ptr<StoreState> state, ClusterHooks hooks) {
  return system.spawn<CoordinatorShell>(&shared, std::move(state), std::move(hooks));
}

}  // namespace embank
