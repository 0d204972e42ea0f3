#include "node/dispatch/dispatcher.h"

#include <doctest/doctest.h>

namespace embank::testing {
namespace {

constexpr std::uint64_t kFlightLimit = 1 << 20;

// A dispatcher over a store that holds each call until the test finishes it.
struct DispatchedNode final : Backend {
  void submit(AnyCall call) override { calls.push_back(std::move(call)); }
  void abandon(CallState& call) override { call.abandon(); }
  const ReplySizes& reply_sizes() const override { return sizes; }

  std::shared_ptr<Caller> connect(std::string_view token) {
    auto caller = std::make_shared<Caller>(dispatcher, "client");
    if (!token.empty()) caller->log_in(token);
    return caller;
  }

  template <class Request>
  std::shared_ptr<CallScope> start(const std::shared_ptr<Caller>& caller, Request request,
                                   std::uint64_t message_bytes = 0) {
    const auto call = std::make_shared<Call<Request>>();
    call->request = std::move(request);
    if constexpr (std::is_same_v<Request, Read>) call->reply.parts.resize(1);
    auto scope = dispatcher.accept(caller, call, {.message_bytes = message_bytes});
    dispatcher.submit(*scope, [] {});
    return scope;
  }

  // Ends the call, with `outcome` if it reached the store. Gives the text of its error.
  std::string finish(std::shared_ptr<CallScope> scope, std::optional<Error> outcome = {}) {
    if (!scope->was_refused()) state_of(calls.back()).finish_part(std::move(outcome));
    const std::optional<Error> error = dispatcher.conclude(*scope);
    dispatcher.end(*scope, false);
    return error ? error->what() : "";
  }

  std::vector<AnyCall> calls;
  ReplySizes sizes{.widest_row = 1024};
  StoreSettings settings;
  Tokens tokens{"writer", "reader"};
  Traffic traffic;
  std::vector<std::string> log;
  Dispatcher::Log write_log = [this](const std::string& line) { log.push_back(line); };
  Dispatcher dispatcher{{*this, settings}, tokens, kFlightLimit, traffic, write_log, write_log};
};

// Its reply takes 1 KiB for each id.
Read pull_of(std::size_t ids, Version min_version = 0) {
  return {ReadKind::pull, {{{"t"}, Array<const Id>::copy_of(std::vector<Id>(ids))}}, min_version};
}

TEST_CASE("a call reaches the store only with the rights for it") {
  DispatchedNode node;
  const auto answer = [&](std::string_view token, auto request) {
    return node.finish(node.start(node.connect(token), std::move(request)));
  };
  const char* const read_only = "the token is read-only, and does not allow that";
  CHECK(answer("", pull_of(1)) == "the node needs a token, and none was given");
  CHECK(answer("guess", pull_of(1)) == "the node does not know this token");
  CHECK(answer("reader", Change{DropTable{"t"}}) == read_only);
  CHECK(answer("reader", Resolve()) == read_only);
  CHECK(answer("reader", JobRequest()) == read_only);
  CHECK(answer("reader", ReadCheckpoint()) == read_only);
  CHECK(node.calls.empty());
  CHECK(node.traffic.refusals[Traffic::unauthorized].get() == 6);

  CHECK(answer("reader", pull_of(1)) == "");
  CHECK(answer("writer", Change{DropTable{"t"}}) == "");
  CHECK(node.calls.size() == 2);

  const auto guesser = node.connect("guess");
  guesser->log_in("writer");
  CHECK(guesser->rights() == Rights::none);
}

TEST_CASE("a reader's hello and create_table only describe the store") {
  DispatchedNode node;
  const auto reader = node.connect("reader");
  CHECK(node.finish(node.start(reader, Hello())) == "");
  CHECK(node.finish(node.start(reader, Change{CreateTable{{.name = "t", .dim = 4}}}),
                    Error(ErrorKind::not_found, "no such table"))
            .starts_with("the token is read-only, and does not allow creating table"));
  REQUIRE(node.calls.size() == 2);
  for (const AnyCall& call : node.calls) CHECK(std::holds_alternative<CallPtr<Describe>>(call));
}

TEST_CASE("once the budget is used up, one caller goes on, and the others get only small calls") {
  DispatchedNode node;
  auto filling = node.start(node.connect("reader"), pull_of(1024));
  auto favoured = node.start(node.connect("reader"), pull_of(512));
  const auto third = node.connect("reader");
  CHECK(node.finish(node.start(third, pull_of(512))).starts_with("the node is busy"));
  CHECK(node.calls.size() == 2);
  CHECK(node.traffic.refusals[Traffic::busy].get() == 1);
  CHECK(third->reserve_for_message(kFlightLimit, kFlightLimit / 2) == 0);
  CHECK(node.finish(node.start(third, pull_of(8))) == "");

  bool is_woken = false;
  FlightBudget::Account waiting(node.dispatcher.budget(false));
  CHECK_FALSE(waiting.may_grow());
  const auto waiter = waiting.on_change([&] { is_woken = true; });
  CHECK_FALSE(is_woken);
  filling = nullptr;
  CHECK(is_woken);
  CHECK(node.finish(node.start(third, pull_of(512))) == "");
  favoured = nullptr;
  CHECK(node.traffic.bytes_in_flight.get() == 0);
}

TEST_CASE("a read takes room for its reply only once its version is there") {
  DispatchedNode node;
  const auto scope = node.start(node.connect("reader"), pull_of(512, 7));
  CHECK(node.traffic.bytes_in_flight.get() == Caller::kLeastCharge);
  state_of(node.calls.at(0)).finish_part();
  CHECK(node.dispatcher.submit(*scope, [] {}));
  CHECK(node.traffic.bytes_in_flight.get() >= 512 * 1024);
}

TEST_CASE("a change whose caller has left keeps others out until the store is done with it") {
  DispatchedNode node;
  const auto is_done = std::make_shared<std::atomic<bool>>(false);
  node.dispatcher.abandon(*node.start(node.connect("writer"), Change(), kFlightLimit), is_done);
  CHECK(state_of(node.calls.at(0)).abandoned());
  for (const bool done : {false, true}) {
    *is_done = done;
    node.dispatcher.budget(false).release_finished_orphans();
    CHECK(node.start(node.connect("writer"), Change())->was_refused() == !done);
  }
}

Change push_in(const Round& round) {
  return {PushGradients{.round = round}};
}

TEST_CASE("only a few jobs fill their rounds beyond the budget, wherever their pushes wait") {
  DispatchedNode node;
  std::vector<std::shared_ptr<CallScope>> waiting;
  const auto gets_in = [&](const Round& round, std::uint64_t bytes) {
    waiting.push_back(node.start(node.connect("writer"), push_in(round), bytes));
    return !waiting.back()->was_refused();
  };
  constexpr std::uint64_t kJobs = 10;
  for (std::uint64_t job = 0; job < kJobs; ++job) CHECK(gets_in({job, 0, 3}, 0));
  for (const std::uint32_t rank : {1, 2}) {
    for (std::uint64_t job = 0; job < kJobs; ++job)
      CHECK(gets_in({job, rank, 3}, kFlightLimit) == (job < kMostJobsBeyondLimit));
  }
  CHECK_FALSE(gets_in({0, 0, 3}, kFlightLimit));
  CHECK_FALSE(gets_in({kJobs, 0, 3}, kFlightLimit));
  waiting.clear();
  CHECK(gets_in({kJobs, 0, 3}, kFlightLimit));
}

TEST_CASE("a connection is read on while it brings the ranks of a round") {
  DispatchedNode node;
  const auto writer = node.connect("writer");
  std::vector<std::shared_ptr<CallScope>> waiting;
  for (std::uint32_t rank = 0; rank < 4; ++rank) {
    CHECK_FALSE(writer->is_over_budget());
    waiting.push_back(node.start(writer, push_in({1, rank, 4}), Caller::kBudget));
    CHECK_FALSE(waiting.back()->was_refused());
  }
}

TEST_CASE("calls are counted by method, and ids only if the call succeeds") {
  DispatchedNode node;
  const auto writer = node.connect("writer");
  auto pull = node.start(writer, pull_of(3));
  CHECK(node.traffic.calls_in_progress.get() == 1);
  node.finish(std::move(pull));
  node.finish(node.start(writer, pull_of(5)), Error(ErrorKind::not_found, "no such table"));
  node.finish(node.start(writer, Change()), Error(ErrorKind::stale_push, "too old"));
  auto drop = node.start(writer, Change{DropTable{"t"}});
  std::get<CallPtr<Change>>(node.calls.back())->reply = {.version = 9, .applied = true};
  node.finish(std::move(drop));

  CHECK(node.traffic.calls[Traffic::pull].ids.get() == 3);
  CHECK(node.traffic.calls[Traffic::pull].errors.get() == 1);
  CHECK(node.traffic.calls[Traffic::push].errors.get() == 1);
  CHECK(node.traffic.refusals[Traffic::stale].get() == 1);
  CHECK(node.traffic.calls_in_progress.get() == 0);
  CHECK(node.log == std::vector{"client dropped table " + quote("t") + " at version 9"});
}

}  // namespace
}  // namespace embank::testing
