#include "tests/fuzz/threadless_node.h"

namespace embank::fuzz {

StoreSettings durable_settings() {
  StoreSettings settings;
  settings.storage = {.data_dir = "/data", .checkpoint_dir = "/data/checkpoints", .every = {}};
  return settings;
}

NodeContext context_on(std::shared_ptr<FileSystem> files, const StoreSettings& settings) {
  // By the files, so that a store that starts again does not draw the same ids.
  const std::uint64_t seed = LogFolder(*files, "/data/log").newest();
  return {settings, NodeDevices({"cpu"}), std::move(files), [](const std::string&) {},
          std::mt19937_64(seed)};
}

ThreadlessNode::ThreadlessNode(std::shared_ptr<FileSystem> files, const StoreSettings& settings)
    : context_(context_on(std::move(files), settings)), coordinator_(0, settings, *this) {
  lock_directories(context_);
  Progress progress;
  StoreState state = open_store(context_, progress);
  checkpointer_.emplace(context_, state);
  adopt(state);
  coordinator_.resume(state, *this);
}

void ThreadlessNode::submit(AnyCall call) {
  const auto* const change = std::get_if<CallPtr<Change>>(&call);
  if (auto* const create = change != nullptr ? (*change)->request.as<CreateTable>() : nullptr) {
    create->placement = context_.devices.placement(create->spec.device);
  }
  CallState& state = state_of(call);
  state.on_done = [&state, then = std::move(state.on_done)] {
    if (state.error()) require_not_internal(state.error()->what());
    then();
  };
  messages_.emplace_back([this, call] { coordinator_.submit(call); });
}

void ThreadlessNode::abandon(CallState& call) {
  call.abandon();
  messages_.emplace_back([this] { coordinator_.tick(Clock::now()); });
}

bool ThreadlessNode::work() {
  if (messages_.empty()) return false;
  for (; !messages_.empty(); messages_.pop_front()) {
    must_succeed("a message to an actor", messages_.front());
  }
  return true;
}

template <class Machine, class Task>
void ThreadlessNode::post(const std::shared_ptr<Machine>& machine, Task task) {
  require(machine != nullptr, "a task was sent to nobody");
  messages_.emplace_back([this, machine, task = std::move(task)] {
    if (const std::optional<Prepared> prepared = machine->handle(task))
      coordinator_.on_prepared(*prepared);
    if constexpr (std::is_same_v<Machine, WalWriter>) {
      if (machine->has_news()) coordinator_.on_logged(machine->flush());
    }
  });
}

void ThreadlessNode::start_shards(const TableInfo& table) {
  for (const Device device : table.devices) {
    shards_[table.id].push_back(
        context_.make_shard(table.spec, context_.make_rows(table.spec, device)));
  }
}

void ThreadlessNode::hand_over(TableId from, const TableInfo& to) {
  shards_[to.id] = std::move(shards_.extract(from).mapped());
  for (std::uint32_t shard = 0; shard < to.devices.size(); ++shard) {
    send(to.id, shard, context_.make_succession(to, shard));
  }
}

void ThreadlessNode::send(TableId table, std::uint32_t shard, ShardTask task) {
  post(shards_.at(table).at(shard), std::move(task));
}

void ThreadlessNode::send(DenseTask task) {
  post(dense_, std::move(task));
}

void ThreadlessNode::send(LogTask task) {
  post(log_, std::move(task));
}

void ThreadlessNode::send(CheckpointerTask task) {
  messages_.emplace_back([this, task = std::move(task)] {
    std::optional<JobNews> news = checkpointer_.value().handle(task, Clock::now());
    if (!news) return;
    news->when = Clock::now();
    coordinator_.on_news(*news);
  });
}

std::shared_ptr<Snapshot> ThreadlessNode::make_snapshot() {
  auto snapshot = std::make_shared<Snapshot>();
  snapshot->send = [this](SnapshotPiece piece) { send(CheckpointerTask(std::move(piece))); };
  return snapshot;
}

void ThreadlessNode::connect(ShardName shard, BeginTask::Source& source) {
  const auto link = [&](auto sender) {
    source.drain = sender;
    source.settle = sender;
  };
  if (shard.first == kDenseTable) {
    return link([this, to = dense_](auto task) { post(to, DenseTask(std::move(task))); });
  }
  link([this, to = shards_.at(shard.first).at(shard.second)](auto task) {
    post(to, ShardTask(std::move(task)));
  });
}

void ThreadlessNode::stop_all_shards() {
  shards_.clear();
  dense_ = nullptr;
  log_ = nullptr;
}

void ThreadlessNode::adopt(const StoreState& state) {
  shards_ = state.shards;
  dense_ = state.dense;
  log_ = state.log;
}

}  // namespace embank::fuzz
