#include "actors/caf/engine.h"

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/logger.hpp>
#include <caf/scheduled_actor.hpp>
#include <caf/send.hpp>
#include <caf/thread_hook.hpp>

#include <cfenv>
#include <future>
#include <iostream>
#include <thread>

#include "actors/caf/caller_thread.h"
#include "actors/caf/interfaces.h"
#include "actors/caf/scheduling.h"
#include "base/limits.h"
#include "core/kernels/hash.h"
#include "gpu/gpus.h"

namespace embank {
namespace {

// A thread inherits the floating-point mode of its creator, which may flush to zero.
struct ResetFloatMode final : caf::thread_hook {
  void init(caf::actor_system&) override {}
  void thread_started() override { std::fesetenv(FE_DFL_ENV); }
  void thread_terminates() override {}
};

// CAF allocates a thread's entry in its logger before the thread's first actor runs. Memory may
// have run out by then, and nothing there could catch that.
struct RegisterWithLogger final : caf::thread_hook {
  void init(caf::actor_system& owner) override { system = &owner; }
  void thread_started() override {
    failure_of([this] { system->logger().thread_local_aid(0); });
  }
  void thread_terminates() override {}

  caf::actor_system* system = nullptr;
};

struct SchedulerConfig : caf::actor_system_config {
  SchedulerConfig() {
    load<caf::scheduler::coordinator<SharedQueue>>();
    set("scheduler.max-threads", usable_cores());
    add_thread_hook<ResetFloatMode>();
    add_thread_hook<RegisterWithLogger>();
  }
};

// CAF ties its logger to any thread that spawns an actor, and an actor system that ends on another
// thread waits for ever until that one lets go.
void release_logger() {
  caf::logger::set_current_actor_system(nullptr);
}

SharedQueue::coordinator_data& queue_of(caf::actor_system& system) {
  return static_cast<caf::scheduler::coordinator<SharedQueue>&>(system.scheduler()).data();
}

// How often a closing store looks whether a disk hangs.
constexpr auto kLookEvery = std::chrono::milliseconds(50);

// A call's size decides how much of its work the calling thread does itself.
enum class Size : std::uint8_t {
  small,   // All of it.
  medium,  // A share as large as each worker's.
  large,   // None, so that it stays free to give up, or to serve others.
};

bool has_few_ids(const Read& read) {
  constexpr std::size_t kMostSmallIds = 1024;
  std::size_t ids = 0;
  for (const ReadPart& part : read.parts) ids += part.device ? 0 : part.ids.size();
  return ids <= kMostSmallIds;
}

Size size_of(const Read& read, const ReplySizes& sizes) {
  if (has_few_ids(read)) return Size::small;
  constexpr std::size_t kMostMediumBytes = std::size_t{8} << 20;
  constexpr std::size_t kUsualBytesPerId = 256;
  // Over RPC, a part does not say how wide its rows are.
  const std::size_t widest =
      read.kind == ReadKind::pull ? sizes.widest_pulled_row : sizes.widest_row;
  std::size_t bytes = 0;
  for (const ReadPart& part : read.parts) {
    if (part.device) continue;
    bytes += part.ids.size() *
             std::max(part.bytes_per_id > 0 ? part.bytes_per_id : widest, kUsualBytesPerId);
  }
  return bytes <= kMostMediumBytes ? Size::medium : Size::large;
}

Size size_of(const AnyCall& call, const NodeContext& context) {
  constexpr std::size_t kMostSmallBytes = std::size_t{64} << 10;
  if (const Read* const read = request_of<Read>(call)) return size_of(*read, context.reply_sizes);
  const Change* const change = request_of<Change>(call);
  // A small push may complete a round, and so release the large ones of other ranks.
  const bool is_small_push = change != nullptr && change->kind() == ChangeKind::push &&
                             !round_of(*change, context.settings.training) &&
                             payload_bytes(*change) <= kMostSmallBytes;
  return is_small_push || request_of<Describe>(call) != nullptr ? Size::small : Size::large;
}

}  // namespace

bool is_small_read(const AnyCall& call) {
  const Read* const read = request_of<Read>(call);
  return read != nullptr && has_few_ids(*read);
}

void hurry(caf::abstract_actor* actor) {
  queue_of(actor->home_system()).hurry(static_cast<caf::scheduled_actor*>(actor));
}

struct Engine::Actors {
  // Ends the actors, and frees this object. It waits for whatever they wait for.
  static void stop(std::unique_ptr<Actors> actors) {
    const std::shared_ptr<ActorContext> shared = actors->shared;
    if (failure_of(
            [&] { caf::anon_send_exit(actors->coordinator, caf::exit_reason::user_shutdown); })) {
      // There is no memory even for that message, so the actors can never end.
      [[maybe_unused]] const Actors* const leaked = actors.release();
      return;
    }
    // A GPU's thread may still be inside the send of a shard's last message.
    actors->system.await_all_actors_done();
    if (shared->context.devices.used_gpus()) gpu::drain();
    auto locks = std::move(actors->locks);
    const Path folder = std::move(actors->folder);
    actors.reset();
    const DiskWatch::Operation unlocking(shared->disk, folder);
    locks.clear();
  }

  std::shared_ptr<ActorContext> shared;
  std::vector<std::shared_ptr<void>> locks;
  Path folder;  // The error names it if unlocking hangs.
  SchedulerConfig config;
  caf::actor_system system{config};
  CoordinatorActor coordinator;
};

Engine::Engine(const StoreSettings& settings, EngineOptions options)
    : patience_(DiskWatch::kPatience) {
  if (!options.files) options.files = local_file_system();
  if (!options.warn) {
    options.warn = [](const std::string& text) { std::cerr << "embank: " + text + "\n"; };
  }
  shared_ =
      std::make_shared<ActorContext>(settings, options.files, options.warn, options.on_failure);
  const NodeContext& context = shared_->context;
  auto locks = lock_directories(context);
  Progress progress;
  if (options.on_progress) progress.on_advance = [&] { options.on_progress(progress); };
  auto state = std::make_shared<StoreState>(open_store(context, progress));

  actors_ = std::make_unique<Actors>();
  actors_->shared = shared_;
  actors_->locks = std::move(locks);
  actors_->folder = context.checkpoints();
  queue_of(actors_->system).supervisor = &shared_->supervisor;
  actors_->coordinator =
      spawn_coordinator(actors_->system, *shared_, std::move(state), std::move(options.cluster));
  release_logger();
}

Engine::~Engine() {
  failure_of([&] { close(); });
  // A thread that is inside a hung disk cannot be interrupted. So the actors are stopped by another
  // one, which can be left behind, and which keeps the directories locked until they have ended.
  std::future<void> stopped;
  Actors* const actors = actors_.release();
  const auto stop = [actors] { Actors::stop(std::unique_ptr<Actors>(actors)); };
  const std::optional<Error> no_thread = failure_of([&] {
    std::packaged_task<void()> task(stop);
    stopped = task.get_future();
    std::thread(std::move(task)).detach();
  });
  if (no_thread) {
    stop();
    return;
  }
  const Clock::time_point start = Clock::now();
  failure_of([&] {
    while (stopped.wait_for(kLookEvery) != std::future_status::ready) {
      if (const std::optional<std::string> hang = shared_->disk.stall(patience_)) {
        return shared_->supervisor.fail(("the store could not be closed: " + *hang).c_str());
      }
      // The actors of a store that has failed may never end.
      if (supervisor().has_failed() && Clock::now() - start > patience_.load()) return;
    }
  });
}

const NodeDevices& Engine::devices() const {
  return shared_->context.devices;
}

const Supervisor& Engine::supervisor() const {
  return shared_->supervisor;
}

void Engine::close(std::optional<std::chrono::duration<double>> patience) {
  // A healthy disk can take seconds over one sync, however short the timeout of calls is.
  constexpr std::chrono::duration<double> kLeast = std::chrono::seconds(5);
  constexpr std::chrono::duration<double> kMost = std::chrono::years(10);
  if (patience) {
    patience_ = std::chrono::duration_cast<Clock::duration>(std::clamp(*patience, kLeast, kMost));
  }
  if (closed_.exchange(true)) return;
  shut_down();
  if (shared_->context.settings.storage.has_checkpoints()) write_last_checkpoint();
  if (supervisor().has_failed()) throw supervisor().failure();
}

void Engine::write_last_checkpoint() {
  const bool has_log = shared_->context.settings.storage.logs_changes();
  const auto call = std::make_shared<Call<JobRequest>>();
  call->request = {JobRequest::Kind::last, random_bits()};
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> finished = done->get_future();
  call->on_done = [done] { done->set_value(); };
  caf::anon_send(actors_->coordinator, AnyCall(call));
  while (finished.wait_for(kLookEvery) != std::future_status::ready) {
    if (const std::optional<std::string> hang = shared_->disk.stall(patience_)) {
      shared_->supervisor.fail(
          concat("the store was closed without a last checkpoint, because ", *hang,
                 has_log ? ". The next start takes the acknowledged changes from the log"
                         : ". The changes since the checkpoint before are lost")
              .c_str());
    }
    if (supervisor().has_failed()) return;
  }
  const std::optional<Error>& error = call->error();
  if (!error) return;
  // The kind outcome_unknown means here that the log does not hold the changes either.
  if (error->kind() == ErrorKind::outcome_unknown)
    throw Error(ErrorKind::unavailable, error->what());
  if (!has_log) throw Error(*error);
}

void Engine::shut_down() {
  caf::anon_send(actors_->coordinator, caf::close_atom::value);
}

void Engine::deliver(NodeNumber from, std::optional<std::string> message) {
  caf::anon_send(actors_->coordinator, PeerEvent{from, std::move(message)});
}

const ReplySizes& Engine::reply_sizes() const {
  return shared_->context.reply_sizes;
}

void Engine::abandon(CallState& call) {
  call.abandon();
  caf::anon_send(actors_->coordinator, caf::tick_atom::value);
}

void Engine::submit(std::vector<AnyCall> calls) {
  if (calls.size() == 1) return submit(std::move(calls.front()));
  std::erase_if(calls, [this](const AnyCall& call) { return !prepare(call); });
  caf::anon_send(actors_->coordinator, std::move(calls));
}

bool Engine::prepare(const AnyCall& call) const {
  if (supervisor().has_failed()) {
    state_of(call).finish_part(supervisor().failure());
    return false;
  }
  // Devices are chosen on this thread, because starting a GPU must not hold up the coordinator.
  Change* const change = request_of<Change>(call);
  if (auto* const create = change != nullptr ? change->as<CreateTable>() : nullptr) {
    create->placement = devices().placement(create->spec.device);
  }
  if (const auto* const describe = std::get_if<CallPtr<Describe>>(&call)) {
    Description& reply = (*describe)->reply;
    reply.memory = shared_->context.memory->status();
    // Broken shards are looked for last, when the shards asked have tried all earlier changes.
    (*describe)->on_done = [&reply, &watcher = supervisor(),
                            then = std::move((*describe)->on_done)] {
      reply.problem = watcher.problem();
      then();
    };
  }
  if (request_of<JobRequest>(call) != nullptr) {
    constexpr auto kLongestPoll = std::chrono::milliseconds(250);
    state_of(call).deadline = std::min(state_of(call).deadline, Clock::now() + kLongestPoll);
  }
  return true;
}

void Engine::submit(AnyCall call) {
  if (!prepare(call)) return;
  const Size size = size_of(call, shared_->context);
  // A shard may block until its GPU has room, which must not happen on the caller's thread.
  const bool may_wait = devices().used_gpus() &&
                        (size != Size::small || std::holds_alternative<CallPtr<Change>>(call));
  if (size == Size::large || may_wait) return caf::anon_send(actors_->coordinator, std::move(call));
  CallerThread thread(actors_->system);
  actors_->coordinator->eq_impl(caf::make_message_id(), nullptr, &thread, std::move(call));
  if (size == Size::small) hurry(caf::actor_cast<caf::abstract_actor*>(actors_->coordinator));
  thread.run(size == Size::small ? 1 : actors_->system.scheduler().num_workers());
  release_logger();
}

}  // namespace embank
