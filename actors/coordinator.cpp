#include "actors/coordinator.h"

#include "actors/cluster/member_role.h"
#include "base/assert.h"

namespace embank {

Coordinator::Coordinator(const NodeContext& context, Runtime& runtime, StoreState& state)
    : runtime_(runtime),
      sequencer_(0, context.settings.training),
      node_{context, sequencer_.catalog()},
      shards_(context) {
  // A cluster needs the checkpointer even without checkpoints: it empties the store in a rollback.
  const bool is_single = context.settings.cluster.is_single();
  if (context.settings.storage.has_checkpoints() || !is_single) {
    checkpointer_.open(runtime.spawn(std::make_shared<Checkpointer>(context, state)));
  }
  if (is_single) next_beat_ = Clock::time_point::max();
  open_epoch(state);
}

std::unique_ptr<Role> Coordinator::make_role() {
  if (!node_.settings.leads()) {
    return std::make_unique<MemberRole>(node_, runtime_, sequencer_, shards_, wal_, participant_,
                                        checkpointer_);
  }
  auto leader = std::make_unique<LeaderRole>(node_, runtime_, sequencer_, shards_, wal_,
                                             participant_, checkpointer_);
  leader_ = leader.get();
  return leader;
}

void Coordinator::open_epoch(StoreState& state) {
  sequencer_ = std::move(state.sequencer);
  node_.identity = {state.store, state.history};
  node_.folder_id = state.folder_id;
  node_.incarnation = state.incarnation;
  shards_ = std::move(state.shards);
  shards_.start(runtime_);
  wal_.open(state);
  participant_.open_epoch(std::move(state.undecided));
  role_->open_epoch(state);
}

void Coordinator::submit(std::span<const AnyCall> calls) {
  for (const AnyCall& call : calls) receive(call);
  finish_event();
}

void Coordinator::receive(const AnyCall& call) {
  if (leader_ != nullptr) leader_->pipeline().writers().note_call(state_of(call));
  const Hello* const hello = request_of<Hello>(call);
  const Change* const change = request_of<Change>(call);
  if (hello != nullptr && hello->layout_only && !node_.settings.cluster.is_single()) {
    // Any node gives the map at any time, so that a client can connect while the lead is away.
    std::get<CallPtr<Hello>>(call)->reply.settings = reads_.settings_for_clients();
    state_of(call).finish_part();
  } else if (std::optional<Error> refusal = admission_.misdirected(call)) {
    state_of(call).finish_part(std::move(refusal));
  } else if (change != nullptr && change->portion == Portion::part && !change->parts.empty()) {
    state_of(call).finish_part(
        participant_.renew(change->parts.front(), admission_.parts_wait_for_room()));
  } else if (!admission_.hold_back(call)) {
    begin(call);
  }
}

void Coordinator::begin(const AnyCall& call) {
  std::visit(
      [&]<class Request>(const CallPtr<Request>& typed) {
        typed->reply.stamp = node_.stamp();
        if (auto refusal = admission_.refusal(call)) return typed->finish_part(std::move(refusal));
        wal_.watch_deadline(typed->deadline);
        // A change is held once it has its outcome, at the version that the store has by then.
        constexpr bool kIsChange = std::is_same_v<typename Request::Reply, ChangeReply>;
        // The job that closes the store tells no client anything, and must end without the log.
        if (!kIsChange && leader_ != nullptr && !is_job(call, JobRequest::Kind::last)) {
          leader().pipeline().hold_until_logged(typed);
        }
        start(typed);
      },
      call);
}

LeaderRole& Coordinator::leader() {
  EMBANK_ASSERT(leader_ != nullptr);  // A member refuses the lead's calls as misdirected.
  return *leader_;
}

void Coordinator::start(const CallPtr<Hello>& call) {
  call->do_part([&] {
    call->reply = {node_.stamp(), sequencer_.add_client(), reads_.settings_for_clients()};
  });
}

void Coordinator::start(const CallPtr<Describe>& call) {
  Description& reply = call->reply;
  reply.waiting_pushes = sequencer_.waiting_pushes();
  if (call->request.everything) {
    if (node_.settings.storage.has_checkpoints()) reply.storage = wal_.storage_status();
    role_->describe(reply);
  }
  if (call->request.activity && leader_ != nullptr)
    reply.activity = leader_->pipeline().writers().activity(call->author);
  reads_.start(call);
}

void Coordinator::start(const CallPtr<Change>& call) {
  if (call->request.portion == Portion::part) {
    participant_.prepare_for_client(call, admission_.full_log());
  } else {
    leader().submit(call, admission_.full_log());
  }
}

// The reads of rows, and the requests about checkpoints.
template <class Request>
void Coordinator::start(const CallPtr<Request>& call) {
  if constexpr (requires { reads_.start(call); }) {
    reads_.start(call);
  } else if (!node_.settings.storage.has_checkpoints()) {
    call->finish_part(invalid_argument(
        "this store has no directory, so it has no checkpoints: give embank.open a path, or ",
        "embank serve a --data directory"));
  } else if constexpr (std::is_same_v<Request, JobRequest>) {
    role_->submit(call);
  } else {
    checkpointer_.send(call);
  }
}

void Coordinator::on_prepared(const Prepared& prepared) {
  if (!shards_.on_prepared(prepared)) participant_.on_prepared(prepared);
  finish_event();
}

void Coordinator::on_logged(const Logged& logged) {
  if (logged.failure) node_.fail(*logged.failure);
  role_->on_logged(wal_.on_logged(logged));
  for (const Ticket ticket : logged.parts) participant_.on_prepared({ticket, node_.failure, true});
  if (logged.closed) checkpointer_.on_log_closed();
  finish_event();
}

void Coordinator::on_news(const JobNews& news) {
  if (news.kind == JobNews::Kind::reloaded && !news.failure) {
    news.state->sequencer.inherit_retries(sequencer_);
    open_epoch(*news.state);
  } else if (news.kind == JobNews::Kind::reloaded) {
    participant_.open_epoch({});  // The shards that held its parts are gone.
    node_.fail({ErrorKind::unavailable,
                concat("the restore was recorded but could not be loaded, so the store serves no ",
                       "more until it is opened again: ", news.failure->what())});
  }
  role_->on_news(news);
  finish_event();
}

void Coordinator::on_peer(const PeerEvent& event) {
  role_->on_peer(event);
  finish_event();
}

void Coordinator::tick(Clock::time_point now) {
  wal_.tick(now);
  role_->tick(now);
  participant_.refuse_overdue();
  admission_.tick(now);
  if (now >= next_beat_) {
    next_beat_ = now + kHeartbeat;
    role_->beat();
    if (role_->pause(nullptr) != Pause::restore) wal_.retry();
  }
  finish_event();
}

Clock::time_point Coordinator::next_deadline() const {
  return std::min(
      {next_beat_, role_->next_deadline(), wal_.next_deadline(), admission_.next_deadline()});
}

void Coordinator::shut_down() {
  node_.shutting_down = true;
  finish_event();
}

void Coordinator::finish_event() {
  if (node_.is_stopping()) participant_.refuse_unanswered(node_.stop_reason().value());
  // Whether a last checkpoint that fails is a loss depends on whether the log is still there.
  if (node_.shutting_down && !role_->is_replacing_store() &&
      !std::exchange(has_probed_to_stop_, true)) {
    wal_.probe();
  }
  role_->settle();
  admission_.release([this](const AnyCall& call) { begin(call); });
  role_->start_work();
  wal_.flush();
}

}  // namespace embank
