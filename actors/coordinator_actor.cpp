#include <caf/actor_system.hpp>
#include <caf/typed_event_based_actor.hpp>

#include <unordered_map>

#include "actors/interfaces.h"

namespace embank {
namespace {

class CoordinatorShell final : public CoordinatorActor::base, private Coordinator::Outbox {
 public:
  CoordinatorShell(caf::actor_config& config, std::uint64_t epoch, StoreSettings settings)
      : CoordinatorActor::base(config), machine_(epoch, std::move(settings), *this) {}

  behavior_type make_behavior() override {
    dense_ = spawn_dense_shard(system());
    return {
        [this](const AnyCall& call) {
          machine_.submit(call);
          set_alarm();
        },
        [this](const Staged& staged) {
          machine_.on_staged(staged);
          set_alarm();
        },
        [this](caf::tick_atom) {
          alarm_.reset();
          machine_.tick(Clock::now());
          set_alarm();
        },
        [this](caf::close_atom) { machine_.shut_down(); },
    };
  }

  void on_exit() override {
    shards_.clear();
    dense_ = nullptr;
  }

 private:
  using Base = CoordinatorActor::base;

  void start_shards(const TableInfo& table) override {
    for (const Device device : table.devices) {
      shards_[table.id].push_back(spawn_shard(system(), table.spec, device));
    }
  }

  void stop_shards(TableId table) override { shards_.erase(table); }

  void send(TableId table, std::uint32_t shard, ShardTask task) override {
    Base::send(shards_.at(table).at(shard), std::move(task));
  }

  void send(DenseTask task) override { Base::send(dense_, std::move(task)); }

  void set_alarm() {
    const std::optional<Clock::time_point> deadline = machine_.next_deadline();
    if (!deadline || (alarm_ && *alarm_ <= *deadline)) return;
    alarm_ = deadline;
    delayed_send(CoordinatorActor(this), std::max(*deadline - Clock::now(), Clock::duration()),
                 caf::tick_atom::value);
  }

  Coordinator machine_;
  std::unordered_map<TableId, std::vector<ShardActor>> shards_;
  DenseActor dense_;
  std::optional<Clock::time_point> alarm_;
};

}  // namespace

CoordinatorActor spawn_coordinator(caf::actor_system& system, std::uint64_t epoch,
                                   const StoreSettings& settings) {
  return system.spawn<CoordinatorShell>(epoch, settings);
}

}  // namespace embank
