// How many pushes the lead of a cluster orders in a second: lead-bench EMBANK FOLDER [SECONDS]
//
// The lead is a real `embank serve` with its log in FOLDER. 64 clients, each on a connection of its
// own, commit pushes of 26 tables. Its two members are stand-ins in this process, which give out
// tickets and acknowledge decisions but hold no rows. The baseline is the emptiest call there is,
// from the same clients to the same node.
#include <capnp/rpc-twoparty.h>
#include <kj/debug.h>
#include <netinet/in.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <list>

#include "actors/caf/peer_link.h"
#include "actors/cluster/membership.h"
#include "net/message_stream.h"
#include "net/socket.h"
#include "node/config/config.h"
#include "node/peer/peer_gate.h"
#include "schemas/wire.h"
#include "storage/checkpoint/own_folder.h"

namespace embank {
namespace {

constexpr NodeNumber kNodes = 3;
constexpr std::size_t kClients = 64;
constexpr TableId kTables = 26;
constexpr int kRounds = 3;

class FakeMember {
 public:
  explicit FakeMember(NodeConfig config) : config_(std::move(config)) {
    heartbeat_.incarnation = random_bits();
    const auto deliver = [this](NodeNumber, const std::optional<std::string>& message) {
      if (message) message->empty() ? on_link_up() : on_append(decode_append(*message));
    };
    const auto connect = [this] { return gate_->connect(config_.lead_peer); };
    link_->start(config_.lead_peer,
                 {deliver, connect, [](const std::string&) {}, [](const Error&) {}});
  }
  ~FakeMember() { link_->stop(); }

  PartTicket ticket(std::uint64_t digest) {
    const std::lock_guard lock(mutex_);
    const Sealer sealer(heartbeat_.incarnation, heartbeat_.stamp.epoch);
    ++last_ticket_;
    return {config_.store.node, last_ticket_, sealer.seal(last_ticket_, digest)};
  }

  Version version() {
    const std::lock_guard lock(mutex_);
    return heartbeat_.stamp.version;
  }

  void heartbeat() {
    const std::lock_guard lock(mutex_);
    ++heartbeat_.serial;
    heartbeat_.logged = heartbeat_.stamp.version;
    link_->send(ClusterMap().lead(), encode(heartbeat_));
  }

 private:
  void on_link_up() {
    std::unique_lock lock(mutex_);
    heartbeat_.folder_id = folder_id(*local_file_system(), config_.store.storage.checkpoint_dir);
    lock.unlock();
    heartbeat();
  }

  void on_append(const Append& append) {
    std::unique_lock lock(mutex_);
    heartbeat_.nonce = append.nonce;
    if (append.identity) {
      heartbeat_.store = append.identity->store;
      heartbeat_.stamp.epoch = append.epoch;
    }
    if (!append.decisions.empty()) heartbeat_.stamp.version = append.decisions.back()->version;
    constexpr Ticket kMostOvertaken = 4096;
    heartbeat_.oldest_ticket = last_ticket_ - std::min(last_ticket_, kMostOvertaken);
    const bool is_due = append.order == Append::Order::answer || append.identity ||
                        heartbeat_.stamp.version >= heartbeat_.logged + Membership::kWindow / 4;
    lock.unlock();
    if (is_due) heartbeat();
  }

  const NodeConfig config_;
  std::unique_ptr<PeerGate> gate_ = make_peer_gate("", {});
  std::unique_ptr<PeerLink> link_ = make_peer_link(config_.store);
  std::mutex mutex_;
  Heartbeat heartbeat_;
  Ticket last_ticket_ = 0;
};

class Client {
 public:
  Client(kj::Own<kj::AsyncIoStream> socket, std::list<FakeMember>& members, kj::WaitScope& scope)
      : socket_(kj::mv(socket)),
        messages_(*socket_),
        network_(messages_, capnp::rpc::twoparty::Side::CLIENT),
        system_(capnp::makeRpcClient(network_)),
        members_(members) {
    capnp::MallocMessageBuilder message;
    auto server = message.initRoot<capnp::rpc::twoparty::VatId>();
    server.setSide(capnp::rpc::twoparty::Side::SERVER);
    store_ = system_.bootstrap(server).castAs<schema::Store>();
    auto hello = store_.helloRequest();
    set_context(hello.getContext());
    const auto welcome = hello.send().wait(scope);
    seen_ = wire::read(welcome.getStatus());
    commit_request_.id.client = welcome.getClient();
    commit_request_.portion = Portion::commit_request;
    for (TableId id = 1; id <= kTables; ++id)
      commit_request_.as<PushGradients>()->tables.push_back({{concat("t", id), id}});
  }

  Version version() const { return seen_.version; }

  kj::Promise<void> push() {
    ++commit_request_.id.sequence;
    commit_request_.parts.clear();
    const std::uint64_t digest = Sealer::digest(commit_request_);
    for (FakeMember& member : members_) commit_request_.parts.push_back(member.ticket(digest));
    for (TablePart& part : commit_request_.as<PushGradients>()->tables)
      part.step.base_version = seen_.version;
    auto call = store_.pushRequest(capnp::MessageSize{20 * kTables, 0});
    set_context(call.getContext());
    wire::write(call.getContext().getRouting(), commit_request_);
    wire::write(call.initChange(), commit_request_.id);
    wire::write_all(call.initTables(kTables), commit_request_.tables());
    return call.send().then([this](auto&& reply) {
      seen_ = wire::read(reply.getStatus());
      KJ_ASSERT(reply.getApplied());
    });
  }

  kj::Promise<void> ask_version() {
    auto call = store_.describeRequest();
    set_context(call.getContext());
    return call.send().then([](auto&& reply) { wire::read(reply.getStatus()); });
  }

 private:
  void set_context(schema::Context::Builder context) const {
    context.setEpoch(seen_.epoch);
    context.setVersion(seen_.version);
    context.getRouting().setNodes(kNodes);
  }

  kj::Own<kj::AsyncIoStream> socket_;
  PooledMessageStream messages_;
  capnp::TwoPartyVatNetwork network_;
  capnp::RpcSystem<capnp::rpc::twoparty::VatId> system_;
  schema::Store::Client store_ = nullptr;
  std::list<FakeMember>& members_;
  Stamp seen_;
  Change commit_request_;
};

using Call = kj::Promise<void> (Client::*)();

kj::Promise<void> repeat(Client& client, Call call, Clock::time_point until, std::uint64_t& count) {
  if (Clock::now() >= until) return kj::READY_NOW;
  return (client.*call)().then([&, call, until] { return repeat(client, call, until, ++count); });
}

kj::Promise<void> send_heartbeats(std::list<FakeMember>& members, kj::Timer& timer) {
  for (FakeMember& member : members) member.heartbeat();
  return timer.afterDelay(100 * kj::MILLISECONDS).then([&] {
    return send_heartbeats(members, timer);
  });
}

double cpu_seconds(pid_t process) {
  clockid_t clock = 0;
  timespec time{};
  KJ_ASSERT(clock_getcpuclockid(process, &clock) == 0 && clock_gettime(clock, &time) == 0);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

// The socket stays bound, so no other process is given the port. SO_REUSEADDR lets the lead use it.
std::uint16_t reserve_port() {
  const int on = 1;
  const int held = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  KJ_SYSCALL(setsockopt(held, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on));
  KJ_SYSCALL(bind(held, reinterpret_cast<sockaddr*>(&address), size));
  KJ_SYSCALL(getsockname(held, reinterpret_cast<sockaddr*>(&address), &size));
  return ntohs(address.sin_port);
}

void write_config(const std::filesystem::path& path) {
  std::ofstream file(path);
  for (NodeNumber node = 0; node < kNodes; ++node) {
    file << "[[node]]\nname = 'n" << node << "'\nlisten = '127.0.0.1:" << reserve_port()
         << "'\npeer = '127.0.0.1:" << reserve_port() << "'\ndevices = ['cpu']\ndata_dir = 'n"
         << node << "'\n";
  }
  file << "[training]\nmax_staleness = 4096\n[checkpoint]\nevery = 'never'\n";
  for (TableId id = 1; id <= kTables; ++id) file << "[tables.t" << id << "]\ndim = 64\n";
}

void run(const char* binary, const std::filesystem::path& folder, double seconds) {
  if (!std::filesystem::create_directory(folder)) throw invalid_argument("FOLDER must be new");
  KJ_DEFER(std::filesystem::remove_all(folder));
  const std::string config = folder / "cluster.toml";
  write_config(config);
  pid_t lead = 0;
  std::array<const char*, 6> words{binary, "serve", config.c_str(), "--node", "n0", nullptr};
  if (posix_spawn(&lead, binary, nullptr, nullptr, const_cast<char**>(words.data()), environ) !=
      0) {
    throw invalid_argument("cannot run ", quote(binary));
  }
  KJ_DEFER(kill(lead, SIGKILL); waitpid(lead, nullptr, 0));

  kj::AsyncIoContext io = kj::setupAsyncIo();
  std::list<FakeMember> members;
  for (NodeNumber node = 1; node < kNodes; ++node) {
    members.emplace_back(load_config(config, {.node = concat("n", node)}));
  }
  const auto beating = send_heartbeats(members, io.provider->getTimer()).eagerlyEvaluate(nullptr);
  const Address address = load_config(config, {.node = "n0"}).listen;
  std::list<Client> clients;
  for (const Deadline deadline(std::chrono::seconds(30)); clients.size() < kClients;) {
    bool ignored = false;
    auto socket = until_answered(deadline, ignored, [&] { return connect_to(address, deadline); });
    clients.emplace_back(io.lowLevelProvider->wrapSocketFd(kj::mv(socket)), members, io.waitScope);
  }

  const auto measure = [&](const char* what, Call call) {
    const Clock::time_point start = Clock::now();
    const auto until =
        start + std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
    const double cpu_before = cpu_seconds(lead);
    std::uint64_t count = 0;
    kj::Vector<kj::Promise<void>> all;
    for (Client& client : clients) all.add(repeat(client, call, until, count));
    kj::joinPromises(all.releaseAsArray()).wait(io.waitScope);
    const Version last = std::ranges::max_element(clients, {}, &Client::version)->version();
    for (FakeMember& member : members) {
      while (member.version() < last) io.waitScope.poll();
    }
    const auto calls = static_cast<double>(count);
    const double rate = calls / std::chrono::duration<double>(Clock::now() - start).count();
    std::cout << std::fixed << std::setprecision(0) << what << ": " << rate << " a second, "
              << std::setprecision(1) << 1e6 * (cpu_seconds(lead) - cpu_before) / calls
              << " us of the lead's CPU each\n";
    return rate;
  };
  for (int round = 0; round < kRounds; ++round) {
    const double empty = measure("empty calls", &Client::ask_version);
    const double pushes = measure("pushes", &Client::push);
    std::cout << "pushes / empty calls: " << std::setprecision(2) << pushes / empty << "\n";
  }
}

}  // namespace
}  // namespace embank

int main(int count, char** words) {
  const auto failure = kj::runCatchingExceptions([&] {
    if (count < 3) throw embank::invalid_argument("usage: lead-bench EMBANK FOLDER [SECONDS]");
    embank::run(words[1], words[2], count > 3 ? std::stod(words[3]) : 3);
  });
  KJ_IF_MAYBE (error, failure) {
    std::cerr << error->getDescription().cStr() << "\n";
    return 1;
  }
  return 0;
}
