// One shard of a table with retention, against a map that expires and evicts at once. Checkpoints
// are drained a piece at a time, between the changes.
#include <doctest/doctest.h>

#include <numeric>
#include <random>

#include "actors/shard/shard.h"
#include "core/specs/spec_rules.h"
#include "storage/retention/retention.h"

namespace embank {
namespace {

// Rows are so wide that a checkpoint has many pieces.
constexpr std::uint32_t kWideDim = 1024;

struct IdState {
  std::uint64_t step = 0;
  std::uint32_t count = 0;  // How often a pending id was seen. 0 once it has a row.
  float value = 0;

  bool operator==(const IdState&) const = default;
};
using IdStates = std::map<Id, IdState>;

class RetentionModel {
 public:
  explicit RetentionModel(const TableSpec& spec) : spec_(spec) {}

  void push(const std::vector<Id>& ids) {
    std::map<Id, std::uint32_t> counts;
    for (const Id id : ids) ++counts[id];
    ++clock;
    for (const auto& [id, count] : counts) {
      const auto [at, is_new] = states.try_emplace(id, IdState{clock});
      IdState& own = at->second;
      if (is_new || own.count > 0) own.count += count;
      if (own.count == 0 || own.count >= spec_.admit_after) {
        own = {clock, 0, own.value - static_cast<float>(count)};
      }
    }
    settle();
  }

  void assign(const std::vector<Id>& ids, std::uint64_t skipped) {
    clock += skipped;
    for (const Id id : ids) states[id] = {clock, 0, 1};
    settle();
  }

  IdStates states;
  std::uint64_t clock = 0;

 private:
  void settle() {
    std::erase_if(states, [&](const auto& each) {
      return each.second.count == 0 && spec_.ttl_steps &&
             clock - each.second.step >= spec_.ttl_steps;
    });
    if (spec_.max_rows) trim(true, *spec_.max_rows);
    trim(false, spec_.max_pending);
  }

  void trim(bool rows, std::uint64_t limit) {
    const std::uint32_t partitions = 1U << partition_bits(spec_);
    std::map<std::uint32_t, std::vector<std::pair<std::uint64_t, Id>>> queues;
    for (const auto& [id, own] : states) {
      if ((own.count == 0) == rows) queues[shard_of(id, partitions)].emplace_back(own.step, id);
    }
    for (auto& [partition, queue] : queues) {
      std::ranges::sort(queue);
      const std::uint64_t quota = (limit + partitions - 1 - partition) / partitions;
      for (std::size_t i = 0; i + quota < queue.size(); ++i) states.erase(queue[i].second);
    }
  }

  TableSpec spec_;
};

class RetentionRun {
 public:
  RetentionRun(TableSpec spec, std::uint64_t seed) : random_(seed), model_(spec) {
    spec.name = "t";
    spec.dim = kWideDim;
    spec.optimizer = Optimizer::sgd(1);
    spec.initializer = Initializer::zeros();
    spec_ = with_defaults(spec);
    load({});
  }

  void act() {
    const std::uint64_t choice = random_() % 20;
    if (choice < 9) {
      const std::vector<Id> ids = some_ids(choice < 6 ? 300 : 1);
      model_.push(ids);
      change(ChangeKind::push, ids);
    } else if (choice < 11) {
      const std::vector<Id> ids = some_ids(random_() % 4 == 0 ? 4000 : 100);
      model_.assign(ids, random_() % 6 == 0 ? random_() % 20 : 0);
      change(ChangeKind::assign, ids);
    } else if (choice < 12) {
      const std::vector<Id> ids = some_ids(200);
      for (const Id id : ids) model_.states.erase(id);
      change(ChangeKind::remove, ids);
    } else if (choice < 14) {
      check_reads();
    } else if (snapshot_) {
      for (int piece = 0; piece < 3 && snapshot_; ++piece) drain();
    } else if (choice == 19 && has_parent_ && random_() % 3 == 0) {
      model_ = published_model_.value();
      load(published_);
    } else {
      mark();
    }
  }

  int checkpoints = 0;

 private:
  std::vector<Id> some_ids(std::size_t most) {
    std::vector<Id> ids(random_() % most);
    for (Id& id : ids) id = static_cast<Id>(random_() % (1 + random_() % 6000)) - 50;
    return ids;
  }

  void load(const IdStates& states) {
    auto rows = with_retention(spec_, make_host_row_store(spec_));
    rows->set_generation(Shard::kLoadedGeneration);
    const Rows row = allocate_rows(spec_, 1, true);
    for (const auto& [id, own] : states) {
      std::ranges::fill(row.rows, own.value);
      rows->reserve(1);
      own.count == 0 ? load_rows(*rows, {{&id, 1}}, row, &own.step)
                     : rows->retention()->load_pending({{&id, 1}}, {{id}, {own.step}, {own.count}});
    }
    rows->retention()->resume(model_.clock);
    shard_ = std::make_unique<Shard>(spec_, std::move(rows), true);
  }

  void change(ChangeKind kind, const std::vector<Id>& ids) {
    const auto ones = Array<float>::uninitialized(ids.size() * kWideDim);
    std::ranges::fill(ones, 1.0F);
    ApplyTask task{{}, {1, 1}, ++version_, model_.clock};
    if (!ids.empty()) {
      const Piece piece{{Array<const Id>::copy_of(ids)}, ones};
      REQUIRE(!shard_->handle(PrepareTask{version_, kind, {piece}}).value().refusal);
      task.tickets = {version_};
    }
    shard_->handle(task);
  }

  void check_reads() {
    const auto describe = std::make_shared<Call<Describe>>();
    describe->on_done = [] {};
    ShardUsage usage;
    shard_->handle(UsageTask{describe, &usage});
    const auto rows = static_cast<std::size_t>(std::ranges::count_if(
        model_.states, [](const auto& each) { return each.second.count == 0; }));
    REQUIRE(usage.rows == rows);
    REQUIRE(usage.pending == model_.states.size() - rows);

    const std::vector<Id> ids = some_ids(300);
    const auto read = std::make_shared<Call<Read>>();
    read->on_done = [] {};
    read->request.parts.resize(1);
    read->reply.parts = {{allocate_rows(spec_, ids.size(), false)}};
    shard_->handle(ReadTask{read, 0, {Array<const Id>::borrow(ids)}});
    for (std::size_t i = 0; i < ids.size(); ++i) {
      const auto own = model_.states.find(ids[i]);
      REQUIRE(read->reply.parts[0].rows.rows[i * kWideDim] ==
              (own == model_.states.end() ? 0 : own->second.value));
    }
  }

  void mark() {
    snapshot_ = std::make_shared<Snapshot>();
    snapshot_->full = !has_parent_ || random_() % 5 == 0;
    snapshot_->send = [this](const SnapshotPiece& piece) { take(piece); };
    marked_model_ = model_;
    written_.clear();
    kept_ = snapshot_->full ? IdStates() : published_;
    shard_->handle(MarkTask{snapshot_});
  }

  void take(const SnapshotPiece& piece) {
    REQUIRE(!piece.failure);
    is_complete_ = piece.kind == SnapshotPiece::Kind::last;
    for (const auto& ids : piece.removed) {
      for (const Id id : ids) kept_.erase(id);
    }
    const Ages& ages = *piece.ages;
    for (const Id id : ages.expired) kept_.erase(id);
    bool each_comes_once = true;
    for (std::size_t i = 0; i < piece.rows.ids.size(); ++i) {
      const IdState row{ages.last_steps.at(i), 0, piece.rows.rows[i * kWideDim]};
      each_comes_once &= written_.emplace(piece.rows.ids[i], row).second;
    }
    for (std::size_t i = 0; i < ages.pending.ids.size(); ++i) {
      const IdState pending{ages.pending.since[i], ages.pending.counts[i]};
      each_comes_once &= written_.emplace(ages.pending.ids[i], pending).second;
    }
    CHECK(each_comes_once);
  }

  void drain() {
    shard_->handle(DrainTask{snapshot_});
    const bool fails = random_() % 40 == 0;
    if (!is_complete_ && !fails) return;
    snapshot_ = nullptr;
    shard_->handle(SettleTask{!fails});
    if (fails) return;
    written_.merge(kept_);
    const bool is_exact = written_ == marked_model_.value().states;
    REQUIRE(is_exact);
    published_ = written_;
    published_model_ = marked_model_;
    has_parent_ = true;
    ++checkpoints;
  }

  std::mt19937_64 random_;
  TableSpec spec_;
  RetentionModel model_;
  std::unique_ptr<Shard> shard_;
  Version version_ = 0;
  std::shared_ptr<Snapshot> snapshot_;
  std::optional<RetentionModel> marked_model_;
  std::optional<RetentionModel> published_model_;
  IdStates written_;
  IdStates kept_;  // What stays of the checkpoint before this one.
  IdStates published_;
  bool has_parent_ = false;
  bool is_complete_ = false;
};

TEST_CASE("retention follows its rules, and its checkpoints are exact between changes") {
  const std::vector<TableSpec> specs{
      {.ttl_steps = 4},
      {.max_rows = 2101},
      {.admit_after = 3, .max_pending = 601},
      {.admit_after = 2, .max_pending = 1, .max_rows = 1},
      {.admit_after = 2, .max_pending = 700, .ttl_steps = 15, .max_rows = 2049}};
  for (std::size_t i = 0; i < specs.size(); ++i) {
    INFO("spec ", i);
    RetentionRun run(specs[i], i);
    for (int action = 0; action < 600; ++action) run.act();
    CHECK(run.checkpoints > 5);
  }
}

TEST_CASE("a whole table that expires at once is freed over many steps") {
  const TableSpec spec = with_defaults({.name = "t", .dim = 1, .ttl_steps = 1});
  const auto rows = with_retention(spec, make_host_row_store(spec));
  Retention& retention = *rows->retention();
  std::size_t freed = 0;
  retention.set_listener([&](const Array<const Id>& ids, auto) { freed += ids.size(); });
  std::vector<Id> ids(100'000);
  std::iota(ids.begin(), ids.end(), 0);
  rows->reserve(ids.size());
  rows->assign({ids}, {});
  retention.finish();
  for (std::uint64_t clock = 1; clock <= 200; ++clock) {
    const std::size_t before = freed;
    retention.begin(clock);
    retention.finish();
    ShardUsage usage;
    rows->usage(usage);
    REQUIRE(freed - before <= 2000);
    REQUIRE(usage.rows == 0);
    REQUIRE(usage.turnover.expirations == ids.size());
  }
  CHECK(freed == ids.size());
}

}  // namespace
}  // namespace embank
