#include "actors/engine.h"

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/logger.hpp>
#include <caf/send.hpp>
#include <caf/thread_hook.hpp>

#include <cfenv>
#include <iostream>

#include "actors/interfaces.h"
#include "actors/scheduling.h"
#include "core/cpu.h"
#include "core/hash.h"
#include "gpu/gpus.h"

namespace embank {
namespace {

// A thread inherits the floating-point mode of its creator, which may flush to zero.
struct ResetFloatMode final : caf::thread_hook {
  void init(caf::actor_system&) override {}
  void thread_started() override { std::fesetenv(FE_DFL_ENV); }
  void thread_terminates() override {}
};

struct SchedulerConfig : caf::actor_system_config {
  SchedulerConfig() {
    load<caf::scheduler::coordinator<SharedQueue>>();
    set("scheduler.max-threads", usable_cores());
    add_thread_hook<ResetFloatMode>();
  }
};

// CAF ties its logger to any thread that spawns an actor, and an actor system that ends on another
// thread waits for ever until that one lets go.
void release_logger() {
  caf::logger::set_current_actor_system(nullptr);
}

// How much of a call's work its own thread does.
enum class Size : std::uint8_t {
  small,   // All of it.
  medium,  // As much as one worker.
  large,   // None, so that it stays free to give up, or to serve others.
};

bool has_few_ids(const Read& read) {
  constexpr std::size_t kMostSmallIds = 1024;
  std::size_t ids = 0;
  for (const ReadPart& part : read.parts) ids += part.device ? 0 : part.ids.size();
  return ids <= kMostSmallIds;
}

struct SizeOf {
  bool has_rounds = false;  // A small push may then release the large ones of other ranks.
  const ReplySizes* reply_sizes = nullptr;

  Size operator()(const CallPtr<Read>& call) const {
    if (has_few_ids(call->request)) return Size::small;
    constexpr std::size_t kMostMediumBytes = std::size_t{8} << 20;
    constexpr std::size_t kUsualBytesPerId = 256;
    // Over RPC, a part does not say how wide its rows are.
    const std::size_t widest = call->request.kind == ReadKind::pull ? reply_sizes->widest_pulled_row
                                                                    : reply_sizes->widest_row;
    std::size_t bytes = 0;
    for (const ReadPart& part : call->request.parts) {
      if (part.device) continue;
      bytes += part.ids.size() *
               std::max(part.bytes_per_id > 0 ? part.bytes_per_id : widest, kUsualBytesPerId);
    }
    return bytes <= kMostMediumBytes ? Size::medium : Size::large;
  }
  Size operator()(const CallPtr<Change>& call) const {
    constexpr std::size_t kMaxBytes = std::size_t{64} << 10;
    const bool is_small = !has_rounds && call->request.kind == ChangeKind::push &&
                          payload_bytes(call->request) <= kMaxBytes;
    return is_small ? Size::small : Size::large;
  }
  Size operator()(const CallPtr<Describe>&) const { return Size::small; }
  Size operator()(const auto&) const { return Size::large; }
};

}  // namespace

bool is_small_read(const AnyCall& call) {
  const auto* const read = std::get_if<CallPtr<Read>>(&call);
  return read != nullptr && has_few_ids((*read)->request);
}

void hurry(caf::abstract_actor* actor) {
  auto& scheduler =
      static_cast<caf::scheduler::coordinator<SharedQueue>&>(actor->home_system().scheduler());
  scheduler.data().hurry(static_cast<caf::scheduled_actor*>(actor));
}

struct Engine::Actors {
  SchedulerConfig config;
  caf::actor_system system{config};
  CoordinatorActor coordinator;
  SizeOf size_of;
};

Engine::Engine(const StoreSettings& settings, EngineOptions options) {
  if (!options.files) options.files = local_file_system();
  if (!options.warn) {
    options.warn = [](const std::string& text) { std::cerr << "embank: " + text + "\n"; };
  }
  site_.reset(new Site{settings, NodeDevices(settings.devices), options.files, options.warn});
  locks_ = lock_directories(*site_);
  Progress progress;
  if (options.on_progress) progress.on_advance = [&] { options.on_progress(progress); };
  auto state = std::make_shared<StoreState>(open_store(*site_, progress));

  actors_ = std::make_unique<Actors>();
  actors_->size_of = {settings.training.grads_to_wait > 1, &site_->reply_sizes};
  actors_->coordinator =
      spawn_coordinator(actors_->system, *site_, std::move(state), std::move(options.cluster));
  release_logger();
}

Engine::~Engine() {
  failure_of([&] { close(); });
  caf::anon_send_exit(actors_->coordinator, caf::exit_reason::user_shutdown);
  // A GPU's thread may still be inside the send of a shard's last message.
  actors_->system.await_all_actors_done();
  if (devices().used_gpus()) gpu::drain();
}

const NodeDevices& Engine::devices() const {
  return site_->devices;
}

void Engine::close() {
  shut_down();
  const StorageSettings& storage = site_->settings.storage;
  if (closed_.exchange(true) || !storage.has_checkpoints()) return;
  const auto call = std::make_shared<Call<JobRequest>>();
  call->request = {JobRequest::Kind::last, random_bits()};
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> finished = done->get_future();
  call->on_done = [done] { done->set_value(); };
  caf::anon_send(actors_->coordinator, AnyCall(call));
  finished.wait();
  if (call->error() && !storage.logs_changes()) throw Error(*call->error());
}

void Engine::shut_down() {
  caf::anon_send(actors_->coordinator, caf::close_atom::value);
}

void Engine::deliver(NodeNumber from, std::optional<std::string> message) {
  caf::anon_send(actors_->coordinator, PeerEvent{from, std::move(message)});
}

const ReplySizes& Engine::reply_sizes() const {
  return site_->reply_sizes;
}

void Engine::abandon(CallState& call) {
  call.abandon();
  caf::anon_send(actors_->coordinator, caf::tick_atom::value);
}

void Engine::submit(std::vector<AnyCall> calls) {
  if (calls.size() == 1) return submit(std::move(calls.front()));
  for (const AnyCall& call : calls) prepare(call);
  caf::anon_send(actors_->coordinator, std::move(calls));
}

void Engine::prepare(const AnyCall& call) const {
  // Here, because starting a GPU must not hold up the coordinator.
  const auto* const change = std::get_if<CallPtr<Change>>(&call);
  if (change != nullptr && (*change)->request.kind == ChangeKind::create_table) {
    (*change)->request.placement = devices().placement((*change)->request.spec.device);
  }
  if (const auto* const describe = std::get_if<CallPtr<Describe>>(&call)) {
    (*describe)->reply.memory = site_->memory->status();
  }
  if (const auto* const job = std::get_if<CallPtr<JobRequest>>(&call)) {
    constexpr auto kLongestPoll = std::chrono::milliseconds(250);
    (*job)->deadline = std::min((*job)->deadline, Clock::now() + kLongestPoll);
  }
}

void Engine::submit(AnyCall call) {
  prepare(call);
  const Size size = std::visit(actors_->size_of, call);
  // A shard on a full GPU waits for it, and the caller must not.
  const bool may_wait = devices().used_gpus() &&
                        (size != Size::small || std::holds_alternative<CallPtr<Change>>(call));
  if (size == Size::large || may_wait) return caf::anon_send(actors_->coordinator, std::move(call));
  CallerThread thread(&actors_->system);
  actors_->coordinator->eq_impl(caf::make_message_id(), nullptr, &thread, std::move(call));
  if (size == Size::small) hurry(caf::actor_cast<caf::abstract_actor*>(actors_->coordinator));
  thread.run(size == Size::small ? 1 : actors_->system.scheduler().num_workers());
  release_logger();
}

}  // namespace embank
