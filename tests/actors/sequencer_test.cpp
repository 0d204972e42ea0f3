#include "actors/commit/sequencer.h"

#include "core/specs/spec_json.h"
#include "tests/support/checks.h"

namespace embank {
namespace {

using namespace std::chrono_literals;

// A sequencer with the tables "a" and "b", at version 2.
struct Fixture {
  explicit Fixture(TrainingSettings settings = {}) : sequencer(1, settings) {
    for (const char* name : {"a", "b"}) {
      propose({.kind = ChangeKind::create_table,
               .operation = std::make_shared<Operation>(
                   CreateTable{parse_spec(name, R"({"dim": 1, "shards": 1})")})});
    }
  }

  Ticket propose(Proposal proposal) {
    proposal.ticket = ++last_ticket;
    record(sequencer.propose(std::move(proposal)));
    return last_ticket;
  }

  Proposal push_to(const std::string& table, StepOptions step = {}) const {
    return {.touches = {Touch{sequencer.catalog().entry(table).info.ref(), step}}};
  }

  Ticket push_as(std::uint32_t rank, StepOptions step = {}, const ChangeId& id = {}) {
    Proposal proposal = push_to("a", step);
    proposal.rank = rank;
    proposal.id = id;
    proposal.deadline = Clock::time_point() + 10s + 1s * rank;
    return propose(proposal);
  }

  Ticket push_in(Round round, StepOptions step = {}) {
    Proposal proposal = push_to("a", step);
    proposal.round = round;
    proposal.deadline = Clock::time_point() + 1s * round.job;
    return propose(proposal);
  }

  Ticket resolve(const ChangeId& id) {
    record(sequencer.resolve(++last_ticket, id));
    return last_ticket;
  }

  void record(const Decisions& decisions) {
    commits.insert(commits.end(), decisions.commits.begin(), decisions.commits.end());
    for (const auto& [ticket, outcome] : decisions.outcomes) {
      REQUIRE(outcomes.emplace(ticket, outcome).second);
    }
  }

  Version version_of(Ticket ticket) const {
    const Outcome& outcome = outcomes.at(ticket);
    if (outcome.refusal) throw Error(*outcome.refusal);
    return outcome.reply.version;
  }

  void check_refused(Ticket ticket, ErrorKind kind, std::string_view words = "") const {
    testing::check_refused(kind, words, [&] { version_of(ticket); });
  }

  Sequencer sequencer;
  Ticket last_ticket = 0;
  std::vector<Commit> commits;
  std::map<Ticket, Outcome> outcomes;
};

constexpr TrainingSettings kThreeRanks{TrainingMode::sync, 3, 0};

TEST_CASE("staleness counts the steps of the push's own tables") {
  Fixture store({.max_staleness = 2, .staleness_modulation = true});
  for (int i = 0; i < 5; ++i) store.propose(store.push_to("b"));
  for (const double lr : {6.0, 6.0, 3.0}) {
    store.propose(store.push_to("a", {.lr = 6, .base_version = 2}));
    CHECK(store.commits.back().task_for(1, {}).step.lr == lr);
  }
  store.check_refused(store.propose(store.push_to("a", {.base_version = 2})),
                      ErrorKind::stale_push);
  store.check_refused(store.propose(store.push_to("a", {.base_version = 11})),
                      ErrorKind::invalid_argument, "ahead");
  CHECK(store.sequencer.catalog().version == 10);
}

TEST_CASE("staleness beyond the remembered steps is never too low") {
  StepHistory history;
  for (Version version = 2; version <= 20; version += 2) history.record(version, 3);
  CHECK(history.steps_since(20) == 0);
  CHECK(history.steps_since(17) == 2);
  CHECK(history.steps_since(15) == 3);
  CHECK(history.steps_since(10) >= 5);
  CHECK(history.steps_since(0) == 10);
}

TEST_CASE("staleness is exact for steps at uneven versions, also after a checkpoint") {
  constexpr std::size_t kRemembered = 20;
  std::mt19937_64 random(1);
  StepHistory history;
  std::vector<Version> versions{1};
  for (int step = 0; step < 200; ++step) {
    history.record(versions.back(), kRemembered);
    if (step % 7 == 0) history = StepHistory(history.runs(), history.forgotten());
    for (Version base = 0; base <= versions.back() + 1; ++base) {
      const std::uint64_t exact = versions.end() - std::ranges::upper_bound(versions, base);
      const std::uint64_t told = history.steps_since(base);
      REQUIRE((exact < kRemembered ? told == exact : told >= exact));
    }
    versions.push_back(versions.back() + 1 + random() % 5 / 3);
  }
}

TEST_CASE("a long run of steps takes no memory") {
  constexpr std::uint64_t kSteps = std::uint64_t{1} << 40;
  CHECK(StepHistory({{2, 2, kSteps}}, 0).steps_since(5) == kSteps - 2);
}

TEST_CASE("a round is one version in rank order, and a rank's next push joins the next") {
  Fixture store(kThreeRanks);
  const Ticket last = store.push_as(2);
  const Ticket early = store.push_as(2);
  const Ticket first = store.push_as(0);
  CHECK(store.outcomes.size() == 2);
  const Ticket middle = store.push_as(1);
  CHECK(store.commits.back().tickets == std::vector{first, middle, last});
  CHECK(store.version_of(last) == 3);
  CHECK_FALSE(store.outcomes.contains(early));
  store.push_as(0);
  store.push_as(1);
  CHECK(store.version_of(early) == 4);
  CHECK(store.commits.back().task_for(1, {}).step.number == 2);
}

TEST_CASE("a push that waited for the next round is judged when it joins") {
  Fixture store(kThreeRanks);
  store.push_as(0, {.base_version = 2});
  const Ticket second = store.push_as(0, {.base_version = 2});
  store.check_refused(store.push_as(1, {.lr = 5}), ErrorKind::invalid_argument, "lr differs");
  store.check_refused(store.push_as(3), ErrorKind::invalid_argument, "rank");
  store.push_as(1);
  store.push_as(2);
  store.check_refused(second, ErrorKind::stale_push);
  CHECK(store.sequencer.waiting_pushes() == 0);
}

TEST_CASE("waiting pushes end at their deadline, or with their table") {
  Fixture store(kThreeRanks);
  const Ticket first = store.push_as(0);
  const Ticket second = store.push_as(2);
  store.record(store.sequencer.expire(store.sequencer.next_deadline()));
  store.check_refused(first, ErrorKind::timeout, "2 of 3 pushes arrived, and none from rank 1");
  CHECK_FALSE(store.outcomes.contains(second));
  store.propose(
      {.kind = ChangeKind::drop_table, .operation = std::make_shared<Operation>(DropTable{"a"})});
  store.check_refused(second, ErrorKind::not_found);
  CHECK(store.sequencer.next_deadline() == Clock::time_point::max());
}

TEST_CASE("a push that times out later blames no rank that gave up before it") {
  Fixture store(kThreeRanks);
  for (const Ticket ticket : {store.push_as(0), store.push_as(2)}) {
    store.record(store.sequencer.expire(store.sequencer.next_deadline()));
    store.check_refused(ticket, ErrorKind::timeout, "2 of 3 pushes arrived, and none from rank 1.");
  }
}

TEST_CASE("each job has rounds of its own, and plain pushes pass them") {
  Fixture store;
  const Ticket second = store.push_in({7, 1, 2}, {.base_version = 2});
  const Ticket of_other_job = store.push_in({8, 0, 3}, {.lr = 5});
  CHECK(store.version_of(store.push_as(0)) == 3);
  CHECK(store.version_of(store.push_in({9, 0, 1})) == 4);
  const Ticket first = store.push_in({7, 0, 2}, {.base_version = 2});
  CHECK(store.commits.back().tickets == std::vector{first, second});
  CHECK(store.commits.back().task_for(1, {}).step.ranks == 2);
  CHECK(store.version_of(second) == 5);
  CHECK(store.sequencer.waiting_pushes() == 1);

  const Ticket patient = store.push_in({20, 1, 2});
  store.record(store.sequencer.expire(store.sequencer.next_deadline()));
  store.check_refused(of_other_job, ErrorKind::timeout,
                      "1 of 3 pushes arrived, and none from rank 1, 2");
  CHECK_FALSE(store.outcomes.contains(patient));
  // Nothing is left of a job whose pushes have ended, not even its size.
  store.push_in({8, 1, 2});
  CHECK(store.version_of(store.push_in({8, 0, 2})) == 6);
}

TEST_CASE("a round that cannot exist is refused") {
  Fixture store;
  store.push_in({7, 0, 2});
  store.check_refused(store.push_in({7, 1, 3}), ErrorKind::invalid_argument, "disagree");
  store.check_refused(store.push_in({7, 2, 2}), ErrorKind::invalid_argument, "no rank 2");
  store.check_refused(store.push_in({7, 0, 0}), ErrorKind::invalid_argument, "not 0");
  CHECK(store.sequencer.waiting_pushes() == 1);
}

TEST_CASE("a round that grew stale while it waited is refused whole") {
  Fixture store({.max_staleness = 0});
  const Ticket first = store.push_in({7, 0, 2}, {.base_version = 2});
  store.push_as(0);
  const Ticket fresh = store.push_in({7, 1, 2}, {.base_version = 3});
  for (const Ticket ticket : {first, fresh}) store.check_refused(ticket, ErrorKind::stale_push);
  CHECK(store.sequencer.catalog().version == 3);
}

TEST_CASE("a mode that is stated decides whether a push waits") {
  Fixture async({TrainingMode::async});
  CHECK(async.version_of(async.push_in({7, 0, 2})) == 3);

  Fixture sync(kThreeRanks);
  sync.check_refused(sync.push_in({7, 0, 2}), ErrorKind::invalid_argument, "grads_to_wait = 3");
  sync.push_in({7, 0, 3});
  sync.push_in({8, 1, 3});
  sync.push_as(2);
  CHECK(sync.sequencer.waiting_pushes() == 3);
}

TEST_CASE("a retry gets the first attempt's outcome") {
  Fixture store;
  const ClientId client = store.sequencer.add_client();
  CHECK(store.version_of(store.push_as(0, {}, {client, 1})) == 3);
  CHECK(store.version_of(store.push_as(0, {}, {client, 1})) == 3);

  SUBCASE("while it is unconfirmed") {
    store.push_as(0, {}, {client, 2, {1}});
    CHECK(store.version_of(store.resolve({client, 1})) == 3);
  }
  SUBCASE("and is refused once it is confirmed") {
    store.push_as(0, {}, {client, 2});
    store.check_refused(store.push_as(0, {}, {client, 1}), ErrorKind::unknown_client);
  }
  SUBCASE("also if a later change overtook it") {
    store.push_as(0, {}, {client, 3, {2}});
    store.resolve({client, 2});
    store.check_refused(store.push_as(0, {}, {client, 2}), ErrorKind::timeout, "aborted");
  }
  CHECK(store.sequencer.catalog().version == 4);
}

TEST_CASE("a retry of a waiting push does not count twice, and resolving withdraws it") {
  Fixture store(kThreeRanks);
  const ChangeId retried{store.sequencer.add_client(), 1};
  const ChangeId abandoned{store.sequencer.add_client(), 1};
  store.push_as(0, {}, retried);
  const Ticket retry = store.push_as(0, {}, retried);
  const Ticket withdrawn = store.push_as(1, {}, abandoned);
  store.resolve(abandoned);
  store.check_refused(withdrawn, ErrorKind::timeout, "aborted");
  store.push_as(2);
  store.push_as(1);
  CHECK(store.version_of(retry) == 3);
  CHECK(store.sequencer.waiting_pushes() == 0);
}

TEST_CASE("the client that was silent longest is forgotten, and its retry refused") {
  RetryRecords records(1, 2);
  const ClientId active = records.add_client();
  const ClientId silent = records.add_client();
  CHECK_FALSE(records.note_attempt({active, 1}));
  records.add_client();
  CHECK_FALSE(records.note_attempt({active, 2}));
  CHECK(records.note_attempt({silent, 1}).value().refusal.value().kind() ==
        ErrorKind::unknown_client);
}

TEST_CASE("after a restore, only a change that had no outcome is decided") {
  RetryRecords replaced(1);
  const ClientId client = replaced.add_client();
  const auto id = [&](std::uint64_t sequence) { return ChangeId{client, sequence, {2, 3, 4, 5}}; };
  const ChangeId confirmed = id(1);
  const ChangeId aborted = id(2);
  const ChangeId refused = id(3);
  const ChangeId kept = id(4);
  const ChangeId undone = id(5);
  const ChangeId undecided = id(6);
  for (const ChangeId& each : {confirmed, aborted, refused, kept, undone, undecided}) {
    replaced.note_attempt(each);
  }
  replaced.resolve(aborted);
  replaced.settle(refused, {Error(ErrorKind::stale_push, "stale")});
  replaced.settle(kept, {.reply = {.version = 8, .applied = true}});
  Manifest checkpoint;
  replaced.save(checkpoint);
  replaced.settle(undone, {.reply = {.version = 9, .applied = true}});

  const auto refusal_of = [](RetryRecords& records, const ChangeId& change) {
    return records.note_attempt(change).value().refusal.value();
  };
  RetryRecords restored(2);
  restored.restore(checkpoint);
  restored.inherit(replaced, 8);
  CHECK(refusal_of(restored, confirmed).kind() == ErrorKind::unknown_client);
  CHECK(restored.note_attempt(aborted).value().is_promised);
  CHECK(refusal_of(restored, refused).kind() == ErrorKind::stale_push);
  CHECK(restored.note_attempt(kept).value().reply.version == 8);
  CHECK(refusal_of(restored, undone).kind() == ErrorKind::rolled_back);
  CHECK(refusal_of(restored, undone).version() == 8);
  CHECK_FALSE(restored.note_attempt(undecided).has_value());

  RetryRecords again(3);
  again.inherit(restored, 5);
  for (const ChangeId& each : {kept, undone}) {
    CHECK(refusal_of(again, each).version() == 5);
    CHECK(refusal_of(again, each).epoch() == 3);
  }
}

}  // namespace
}  // namespace embank
