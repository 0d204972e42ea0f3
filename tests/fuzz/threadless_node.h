#pragma once

#include "actors/coordinator.h"
#include "node/dispatch/backend.h"
#include "tests/fuzz/target.h"

namespace embank::fuzz {

// Its data is in /data, and its checkpoints in /data/checkpoints.
StoreSettings durable_settings();

// What it draws is the same in every run.
NodeContext context_on(std::shared_ptr<FileSystem> files, const StoreSettings& settings);

// The real coordinator, shards, log and checkpointer of a node that is alone, with one queue of
// messages in place of CAF.
class ThreadlessNode final : public Backend, Coordinator::Outbox, Coordinator::StorageOutbox {
 public:
  // Throws Error if the files hold no store that it can open.
  ThreadlessNode(std::shared_ptr<FileSystem> files, const StoreSettings& settings);

  void submit(AnyCall call) override;
  void abandon(CallState& call) override;
  const ReplySizes& reply_sizes() const override { return context_.reply_sizes; }

  // Until no message is left. False if there was none.
  bool work();

  // Throws the call's Error.
  template <class Request>
  typename Request::Reply ask(Request request) {
    const auto call = std::make_shared<Call<Request>>();
    call->request = std::move(request);
    call->on_done = [] {};
    submit(call);
    work();
    require(call->on_done == nullptr, "a call was never answered");
    if (call->error()) throw Error(*call->error());
    return call->reply;
  }

 private:
  template <class Machine, class Task>
  void post(const std::shared_ptr<Machine>& machine, Task task);

  void start_shards(const TableInfo& table) override;
  void stop_shards(TableId table) override { shards_.erase(table); }
  void hand_over(TableId from, const TableInfo& to) override;
  void send(TableId table, std::uint32_t shard, ShardTask task) override;
  void send(DenseTask task) override;
  void send(LogTask task) override;
  void send(CheckpointerTask task) override;
  std::shared_ptr<Snapshot> make_snapshot() override;
  void connect(ShardName shard, BeginTask::Source& source) override;
  void stop_all_shards() override;
  void adopt(const StoreState& state) override;
  void warn(const std::string&) override {}

  NodeContext context_;
  Coordinator coordinator_;
  std::optional<Checkpointer> checkpointer_;
  std::map<TableId, std::vector<std::shared_ptr<Shard>>> shards_;
  std::shared_ptr<DenseShard> dense_;
  std::shared_ptr<WalWriter> log_;
  std::deque<std::function<void()>> messages_;
};

}  // namespace embank::fuzz
