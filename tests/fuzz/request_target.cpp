// A client's bytes, through the RPC server into a store. Also the messages between nodes, which are
// only decoded.
#include "node/rpc/connection_group.h"
#include "tests/fuzz/mutations.h"
#include "tests/fuzz/rpc_messages.h"
#include "tests/fuzz/workloads.h"

namespace embank::fuzz {
namespace {

// The bits of an input's first byte.
enum Circumstance : std::uint8_t {
  durable = 1,
  with_tokens = 2,
  in_rounds = 4,
  all_at_once = 8,
  never_reads = 16,
  short_of_memory = 32,
};
constexpr std::uint8_t kFromPeer = 0xff;

// KJ logs some bad messages, with a stack trace.
class QuietKj final : public kj::ExceptionCallback {
  void logMessage(kj::LogSeverity, const char*, int, int, kj::String&&) override {}
  StackTraceMode stackTraceMode() override { return StackTraceMode::NONE; }
};

// KJ insists that it lies on the real stack, which ASan would move it from.
[[gnu::no_sanitize_address]] void quietly(const std::function<void()>& work) {
  const QuietKj quiet;
  work();
}

kj::Promise<void> discard_replies(kj::AsyncIoStream& socket) {
  static std::array<char, 1 << 16> unread;
  return socket.tryRead(unread.data(), 1, unread.size()).then([&socket](std::size_t count) {
    return count == 0 ? kj::READY_NOW : discard_replies(socket);
  });
}

void converse(ThreadlessNode& node, const StoreSettings& settings, std::uint8_t circumstances,
              std::string_view stream) {
  const auto holds = [&](Circumstance each) { return (circumstances & each) != 0; };
  kj::EventLoop loop;
  kj::WaitScope scope(loop);
  kj::TimerImpl timer(kj::origin<kj::TimePoint>());
  const auto settle = [&](kj::Duration pause) {
    do {
      scope.poll();
      timer.advanceTo(timer.now() + pause);
      scope.poll();
    } while (node.work());
  };

  const Tokens tokens = holds(with_tokens) ? Tokens{kWriteToken, kReadToken} : Tokens();
  bool client_is_gone = false;
  Traffic traffic;
  const auto ignore = [](const std::string&) {};
  Dispatcher dispatcher({node, settings}, tokens, 1 << 20, traffic, ignore, ignore);
  ConnectionList connections(dispatcher, 4);
  ServerContext context{dispatcher, connections};
  ConnectionGroup group(context, timer);
  kj::TwoWayPipe pipe = kj::newTwoWayPipe();
  // By this, the node notices the end of a connection that it is not reading.
  const auto state = [&] { return LinkState{.is_closed = client_is_gone}; };
  group.serve(connections.admit("a client"),
              ClientConnection::Link{kj::mv(pipe.ends[0]), state, "a client"});
  {
    kj::Own<kj::AsyncIoStream> socket = kj::mv(pipe.ends[1]);
    const auto reading =
        holds(never_reads) ? kj::READY_NOW : discard_replies(*socket).eagerlyEvaluate(nullptr);
    for (const std::string& piece :
         holds(all_at_once) ? std::vector{std::string(stream)} : split_messages(stream)) {
      auto written = socket->write(piece.data(), piece.size()).eagerlyEvaluate(nullptr);
      settle(25 * kj::MILLISECONDS);
      if (!written.poll(scope)) break;
    }
  }
  client_is_gone = true;
  for (int round = 0; round < 5; ++round) settle(1 * kj::SECONDS);
  require(traffic.connections.get() == 0 && traffic.calls_in_progress.get() == 0 &&
              traffic.bytes_in_flight.get() == 0,
          concat("a client that is gone leaves ", traffic.connections.get(), " connections, ",
                 traffic.calls_in_progress.get(), " calls and ", traffic.bytes_in_flight.get(),
                 " bytes"));
}

void decode_from_peer(const std::string& bytes) {
  difference_in_terms(terms_of(sample_cluster_settings(0)), bytes);
  succeeds([&] {
    const std::string heartbeat = encode(decode_heartbeat(bytes));
    require(
        must_succeed("decoding", [&] { return encode(decode_heartbeat(heartbeat)); }) == heartbeat,
        "a report reads back as another");
  });
  decode_append(bytes);
}

void run_requests(std::string_view input) {
  if (input.empty()) return;
  const auto circumstances = static_cast<std::uint8_t>(input[0]);
  if (circumstances == kFromPeer) return decode_from_peer(std::string(input.substr(1)));

  StoreSettings settings = (circumstances & durable) != 0 ? durable_settings() : StoreSettings();
  settings.memory = (circumstances & short_of_memory) != 0 ? 1 << 10 : 16 << 20;
  settings.max_push_bytes = 1 << 20;
  settings.max_tables = 8;
  if ((circumstances & in_rounds) != 0) settings.training = {TrainingMode::sync, 2, 0};
  const auto files = std::make_shared<testing::MemoryFiles>();
  ThreadlessNode node(files, settings);
  quietly([&] { converse(node, settings, circumstances, input.substr(1)); });
  must_succeed("the next client's call", [&] { node.ask(Describe{.everything = true}); });
  if ((circumstances & durable) != 0) check_comes_back(node, *files, settings);
}

std::vector<std::string> request_seeds(const Path&) {
  std::vector<std::string> seeds;
  for (const std::string& stream : sample_conversations()) {
    const StoreSettings settings;
    ThreadlessNode node(std::make_shared<testing::MemoryFiles>(), settings);
    quietly([&] { converse(node, settings, 0, stream); });
    require(node.ask(Describe()).stamp.version > 1, "a seed does not reach the store");
    for (const int circumstances : {0, int{durable}, with_tokens | all_at_once, int{in_rounds},
                                    never_reads | short_of_memory}) {
      seeds.push_back(static_cast<char>(circumstances) + stream);
    }
  }
  const Change commit_request{CreateTable{{.name = "t", .dim = 1}}};
  const Decision decision{1, {ChangeId{1, 1}}, {}, {PartTicket{1, 1}}, commit_request};
  const Append append{.identity = NodeIdentity{1, History{{Epoch{1}}}},
                      .decisions = {std::make_shared<Decision>(decision)},
                      .marker = Marker()};
  const Heartbeat heartbeat{.expired = {1}, .share = NodeFiles{.tables = {{StoredShard()}}}};
  for (const std::string& message :
       {encode(append, 1), encode(heartbeat), terms_of(sample_cluster_settings(1))}) {
    seeds.push_back(static_cast<char>(kFromPeer) + message);
  }
  return seeds;
}

void mutate_requests(std::string& input, Dice& dice) {
  const auto circumstances = static_cast<std::uint8_t>(input.empty() ? 0 : input[0]);
  std::string rest = input.substr(std::min<std::size_t>(1, input.size()));
  if (circumstances != kFromPeer && dice.one_in(20)) {
    input = static_cast<char>(circumstances ^ 1 << dice.below(6)) + rest;
    return;
  }
  quietly([&] {
    circumstances == kFromPeer ? mutate_words(rest, dice) : mutate_conversation(rest, dice);
  });
  input = static_cast<char>(circumstances) + rest;
}

}  // namespace

const Target kRequestTarget{"requests", run_requests, request_seeds, mutate_requests};

}  // namespace embank::fuzz
