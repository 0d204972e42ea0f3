// The classes of the commit path, each with only what it depends on. Their actors never run: the
// test reads their mailboxes, and gives the answers itself.
#include "actors/commit/commit_pipeline.h"
#include "core/specs/spec_json.h"
#include "tests/support/checks.h"
#include "tests/support/memory_files.h"
#include "tests/support/queued_node.h"

namespace embank::testing {
namespace {

template <class Task>
struct Inbox final : Mailbox<Task> {
  void send(Task task) override { tasks.push_back(std::move(task)); }
  void post(Task task) override { send(std::move(task)); }

  template <class Type>
  std::size_t count() const {
    return std::ranges::count_if(
        tasks, [](const Task& task) { return std::holds_alternative<Type>(task); });
  }

  std::vector<Task> tasks;
};

struct Inboxes final : Runtime {
  MailboxPtr<ShardTask> spawn(std::shared_ptr<Shard>) override { return shard; }
  MailboxPtr<DenseTask> spawn(std::shared_ptr<DenseShard>) override { return dense; }
  MailboxPtr<LogTask> spawn(std::shared_ptr<WalWriter>) override { return log; }
  MailboxPtr<CheckpointerTask> spawn(std::shared_ptr<Checkpointer>) override { return nullptr; }

  std::shared_ptr<Inbox<ShardTask>> shard = std::make_shared<Inbox<ShardTask>>();
  std::shared_ptr<Inbox<DenseTask>> dense = std::make_shared<Inbox<DenseTask>>();
  std::shared_ptr<Inbox<LogTask>> log = std::make_shared<Inbox<LogTask>>();
};

StoreSettings logging_settings(Durability durability = Durability::log) {
  StoreSettings settings;
  settings.storage = {.data_dir = "/d", .checkpoint_dir = "/c", .durability = durability};
  return settings;
}

Change new_table() {
  return {CreateTable{parse_spec("t", R"({"dim": 1})")}};
}

Change push_of_one_row() {
  return {PushGradients{{TablePart{TableRef{"t"}, Array<const Id>::copy_of({{7}}),
                                   Array<const float>::copy_of({{1}})}}}};
}

template <class Request>
CallPtr<Request> call_of(Request request) {
  auto call = std::make_shared<Call<Request>>();
  call->request = std::move(request);
  call->on_done = [] {};
  return call;
}

bool is_answered(const std::shared_ptr<CallState>& call) {
  return call->on_done == nullptr;
}

// A store with a log, at version 1, that has the table "t" on one shard.
struct CommitPath {
  CommitPath() {
    lock_directories(context);
    Progress progress;
    wal.open(open_store(context, progress));
    shards.start(inboxes);
    const auto create = call_of(new_table());
    pipeline.submit(create, {});
    participant.on_prepared({newest_ticket(), {}, true});
    say_logged({1});
    REQUIRE(create->reply.version == 1);
  }

  Ticket newest_ticket() const { return std::get<LoggedChange>(inboxes.log->tasks.back()).ticket; }

  void say_logged(const Logged& logged) {
    wal.flush();
    wal.on_logged(logged);
    pipeline.release_held();
  }

  void say_prepared(Ticket ticket) {
    participant.on_prepared({ticket});
    participant.on_prepared({ticket, {}, true});
  }

  NodeContext context{logging_settings(), NodeDevices({"cpu"}), std::make_shared<MemoryFiles>(),
                      [](const std::string&) {}};
  Inboxes inboxes;
  Sequencer sequencer{1, {}};
  NodeState node{context, sequencer.catalog(), context.settings, {1, {{Epoch{1}}}}};
  ShardSet shards{context};
  WalClient wal{node, inboxes};
  Participant participant{node, shards, wal};
  Membership membership{context.settings};
  DraftOwners drafts{node};
  CommitPipeline pipeline{node, sequencer, shards, wal, participant, membership, drafts, [] {}};
};

TEST_CASE_FIXTURE(CommitPath,
                  "a participant votes once, when its shards and the log have answered") {
  std::vector<Vote> votes;
  const Ticket ticket = participant.new_ticket();
  const Change push = push_of_one_row();
  participant.prepare(ticket, push, plan_change(ticket, push, node.catalog, node.settings),
                      call_of(push), [&](const Vote& vote) { votes.push_back(vote); });
  participant.on_prepared({ticket, invalid_argument("not finite")});
  CHECK(votes.empty());
  say_prepared(ticket);
  REQUIRE(votes.size() == 1);
  CHECK(votes[0].refusal.has_value());

  participant.discard(ticket);
  CHECK(participant.bytes() == 0);
  CHECK(inboxes.shard->count<DiscardTask>() == 1);
  CHECK(inboxes.log->count<DiscardTask>() == 1);
}

TEST_CASE_FIXTURE(CommitPath,
                  "a change is applied at once, and answered when its decision is logged") {
  const auto push = call_of(push_of_one_row());
  pipeline.submit(push, {});
  CHECK(inboxes.shard->count<ApplyTask>() == 0);
  say_prepared(newest_ticket());
  CHECK(inboxes.shard->count<ApplyTask>() == 1);
  say_logged({1});
  CHECK_FALSE(is_answered(push));

  SUBCASE("the log takes it") {
    say_logged({2});
    REQUIRE(is_answered(push));
    CHECK(push->reply.version == 2);
  }
  SUBCASE("the log fails") {
    node.fail({ErrorKind::unavailable, "the log has failed"});
    pipeline.release_held();
    CHECK(push->error().value().kind() == ErrorKind::outcome_unknown);
  }
}

TEST_CASE_FIXTURE(CommitPath, "a node that is alone refuses a ticket that it does not hold") {
  const PartTicket ticket{0, 12345};
  CHECK(participant.renew(ticket, false).value().kind() == ErrorKind::outdated);

  Change commit_request = commit_request_of(push_of_one_row());
  commit_request.parts = {ticket};
  const auto call = call_of(commit_request);
  pipeline.submit(call, {});
  CHECK(call->error().value().kind() == ErrorKind::outdated);
}

TEST_CASE_FIXTURE(CommitPath, "a client's changes take versions in the order of their arrival") {
  const std::array calls{call_of(push_of_one_row()), call_of(push_of_one_row())};
  std::vector<Ticket> tickets;
  for (const auto& call : calls) {
    pipeline.submit(call, {});
    tickets.push_back(newest_ticket());
  }
  say_prepared(tickets[1]);
  CHECK(node.version() == 1);
  say_prepared(tickets[0]);
  say_logged({3});
  CHECK(calls[0]->reply.version == 2);
  CHECK(calls[1]->reply.version == 3);
}

TEST_CASE("the room that a change reserves in the log holds its decision") {
  const DensePart tensor{"a rather long name", {2, 1, 1}, 0, Array<const float>::copy_of({{1, 1}})};
  for (Change change :
       {push_of_one_row(), new_table(), Change{DropTable{"t"}},
        Change{AssignRows{{TablePart{TableRef{"t"}}}, 5}}, Change{InitDense{{tensor}}},
        Change{AlterTable{"t", R"({"max_rows": 9})"}}, Change{RenameTable{"t", "u"}},
        Change{PublishDrafts{{{{"t", 2}}, {{"u", 3}}}}}}) {
    change.id = {1, 100, std::vector<std::uint64_t>(50)};
    Decision decision{2, {change.id}, {{1, Step()}, {kDenseTable, Step()}}, {PartTicket()}};
    if (change.kind() != ChangeKind::push) {
      decision.steps.clear();
      decision.commit_request = commit_request_of(change);
    }
    CHECK(encode(decision).fields.size() <= decision_bytes_for(change));
  }
}

// A whole node, with its log and its checkpointer.
struct SingleNode {
  explicit SingleNode(Durability durability)
      : node(logging_settings(durability), files, std::mt19937_64()) {
    ask(new_table());
  }

  template <class Request>
  CallPtr<Request> ask(Request request, QueuedNode::Actor stalled = QueuedNode::Actor::none) {
    auto call = call_of(std::move(request));
    call->deadline = Clock::time_point() + std::chrono::seconds(1);
    node.coordinator().submit(std::array{AnyCall(call)});
    work(stalled);
    return call;
  }

  void work(QueuedNode::Actor stalled = QueuedNode::Actor::none) {
    while (node.busy_actors(stalled) > 0) node.serve(0, stalled);
  }

  std::shared_ptr<MemoryFiles> files = std::make_shared<MemoryFiles>();
  QueuedNode node;
};

TEST_CASE("a whole change takes one sync, which is its decision's") {
  SingleNode store(Durability::fsync);
  const std::size_t before = store.files->syncs();
  CHECK(store.ask(push_of_one_row())->reply.version == 2);
  CHECK(store.files->syncs() == before + 1);
}

TEST_CASE("an alter of a table that gets its name while it waits for the log is sent back") {
  SingleNode store(Durability::log);
  store.ask(Change{RenameTable{"t", "u"}}, QueuedNode::Actor::log);
  const Change alter{AlterTable{"u", R"({"optimizer": "adam"})"}};
  const auto early = store.ask(alter);
  CHECK(early->error().value().kind() == ErrorKind::busy);
  CHECK(store.ask(alter)->reply.version == 3);
}

TEST_CASE("no call waits for ever for a decision that neither the log nor a checkpoint can keep") {
  SingleNode store(Durability::log);
  const auto push = store.ask(push_of_one_row(), QueuedNode::Actor::shard);
  for (const Path& file : store.files->all_files()) {
    if (file.extension() == ".log") store.files->remove(file);
  }
  store.files->fill_disk("/c");
  store.work();
  const auto describe = store.ask(Describe());
  CHECK_FALSE(is_answered(push));

  store.node.coordinator().tick(push->deadline);
  CHECK(push->error().value().kind() == ErrorKind::outcome_unknown);
  check_refused(ErrorKind::unavailable, "deleted or moved",
                [&] { throw describe->error().value(); });

  store.node.coordinator().shut_down();
  const auto last = store.ask(JobRequest{JobRequest::Kind::last, 1});
  check_refused(ErrorKind::outcome_unknown, "cannot bring the store back",
                [&] { throw last->error().value(); });
}

}  // namespace
}  // namespace embank::testing
