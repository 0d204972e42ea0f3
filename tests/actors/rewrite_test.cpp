// Alters, renames and merges on the shards of one node, as in a replay. With emulated GPUs, the
// same cases run on those.
#include <numeric>

#include "actors/shard/shard_set.h"
#include "core/specs/spec_rules.h"
#include "tests/support/checks.h"
#if defined(EMBANK_ON_EMULATED_GPU)
#include "gpu/gpus.h"
#include "tests/gpu/emulation/emulation.h"
#endif

namespace embank::testing {
namespace {

#if defined(EMBANK_ON_EMULATED_GPU)
constexpr Device kTestedDevice = 0;
#else
constexpr Device kTestedDevice = kCpu;
#endif

struct HeldId {
  std::vector<float> numbers;  // The row, and then its slots. Empty for a pending id.
  std::uint64_t step = 0;
  std::uint32_t count = 0;

  bool operator==(const HeldId&) const = default;
};
using HeldIds = std::map<Id, HeldId>;

std::vector<Id> id_range(Id first, std::size_t count) {
  std::vector<Id> ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

TableSpec rewritten_spec(const std::function<void(TableSpec&)>& change, TableSpec spec = {"t", 4}) {
  change(spec);
  return with_defaults(spec);
}

class RewrittenNode {
 public:
  explicit RewrittenNode(std::uint64_t memory = ~std::uint64_t{0})
      : context_{{.memory = memory, .storage = {.checkpoint_dir = "/unused"}}, NodeDevices({})} {}

  std::uint64_t memory() const { return context_.memory->status().used; }

  TableInfo create(TableSpec spec, std::uint32_t shards, Device device = kTestedDevice) {
    spec.shards = shards;
    TableInfo table{.id = ++last_id_, .spec = spec, .devices = std::vector(shards, device)};
    set.apply({.kind = ChangeKind::create_table, .created = std::make_shared<TableInfo>(table)},
              {});
    return table;
  }

  // The numbers depend on the id and on `salt` alone.
  void change(TableInfo& table, ChangeKind kind, const std::vector<Id>& ids, float salt = 1) {
    const auto values = Array<float>::uninitialized(ids.size() * table.spec.dim);
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = salt / static_cast<float>(3 + ids[i / table.spec.dim] % 97 + i % table.spec.dim);
    if (kind == ChangeKind::push) ++table.clock;
    const auto routed =
        route(Array<const Id>::copy_of(ids), table.spec.shards.value(), partition_bits(table.spec));
    for (std::uint32_t shard = 0; shard < routed.size(); ++shard) {
      set.send({table.id, shard}, ShardTask(PrepareTask{1, kind, {Piece{routed[shard], values}}}));
      set.send({table.id, shard}, ShardTask(ApplyTask{{1}, {table.clock, 0.5}, 1, table.clock}));
    }
  }

  RewriteVote prepare(const Rewrite& rewrite, std::vector<MovedRows> arrivals = {}) {
    set.prepare(RewriteOrder{7, {rewrite}, std::move(arrivals)});
    return set.rewrite_vote().value();
  }

  void succeed(TableInfo& table, TableInfo heir, bool is_rewrite, std::vector<TableId> drop = {}) {
    heir.id = ++last_id_;
    set.apply({.kind = ChangeKind::alter_table,
               .successions = {{table.id, std::make_shared<TableInfo>(heir), is_rewrite}},
               .dropped = std::move(drop)},
              {});
    table = heir;
  }

  void alter(TableInfo& table, const std::function<void(TableSpec&)>& change,
             std::optional<Device> device = {}) {
    TableInfo heir = table;
    heir.spec = rewritten_spec(change, table.spec);
    if (device) std::ranges::fill(heir.devices, *device);
    if (const std::optional<Error> refusal = prepare({table, heir}).refusal) throw Error(*refusal);
    succeed(table, heir, true);
  }

  void merge(TableInfo& table, const TableInfo& draft) {
    if (const auto refusal = prepare({table, table, draft}).refusal) throw Error(*refusal);
    succeed(table, table, true, {draft.id});
  }

  void mark(const TableInfo& table, bool full) {
    snapshot_ = std::make_shared<Snapshot>(
        Snapshot{full, [this](const SnapshotPiece& piece) { pieces_.push_back(piece); }});
    for (std::uint32_t shard = 0; shard < table.devices.size(); ++shard)
      set.send({table.id, shard}, ShardTask(MarkTask{snapshot_, shard}));
  }

  // What the checkpoint that was marked holds.
  HeldIds drain(const TableInfo& table) {
    for (std::uint32_t shard = 0; shard < table.devices.size(); ++shard) {
      do {
        set.send({table.id, shard}, ShardTask(DrainTask{snapshot_}));
      } while (pieces_.back().kind != SnapshotPiece::Kind::last);
    }
    HeldIds held;
    for (const SnapshotPiece& piece : std::exchange(pieces_, {})) {
      if (piece.failure) throw Error(*piece.failure);
      add_piece(piece, held);
    }
    return held;
  }

  HeldIds checkpoint(const TableInfo& table, bool full, bool published) {
    mark(table, full);
    HeldIds held = drain(table);
    set.settle(published);
    return held;
  }

  HeldIds contents(const TableInfo& table) { return checkpoint(table, true, false); }

 private:
  static void add_piece(const SnapshotPiece& piece, HeldIds& held) {
    const Rows& rows = piece.rows;
    for (std::size_t i = 0; i < rows.ids.size(); ++i) {
      HeldId own{to_vector(rows.rows.slice(i * rows.dim, rows.dim)),
                 piece.ages ? piece.ages->last_steps[i] : 0};
      for (const Slot& slot : rows.slots)
        std::ranges::copy(slot.values.slice(i * slot.width, slot.width),
                          back_inserter(own.numbers));
      if (!held.emplace(rows.ids[i], own).second) FAIL("a row is held twice");
    }
    if (!piece.ages) return;
    const PendingIds& pending = piece.ages->pending;
    for (std::size_t i = 0; i < pending.ids.size(); ++i)
      held[pending.ids[i]] = {{}, pending.since[i], pending.counts[i]};
  }

  NodeContext context_;
  TableId last_id_ = 0;
  std::shared_ptr<Snapshot> snapshot_;
  std::vector<SnapshotPiece> pieces_;

 public:
  ShardSet set{context_};
};

TEST_CASE("an alter keeps the slots of the same kind of optimizer, and starts the others afresh") {
  RewrittenNode node;
  TableInfo table =
      node.create(rewritten_spec([](TableSpec& spec) { spec.optimizer = Optimizer::adam(1); }), 2);
  node.change(table, ChangeKind::push, id_range(0, 1500));
  node.change(table, ChangeKind::remove, id_range(100, 700));
  HeldIds expected = node.contents(table);

  node.alter(table, [](TableSpec& spec) { spec.optimizer.amsgrad = true; });
  for (auto& each : expected) each.second.numbers.resize(16);
  CHECK((node.contents(table) == expected));

  node.alter(table, [](TableSpec& spec) {
    spec.optimizer = Optimizer::rowwise_adagrad(1);
    spec.optimizer.initial_accumulator = 3;
    spec.dtype = DType::bfloat16;
  });
  for (auto& [id, own] : expected) {
    std::array<std::uint16_t, 4> narrow{};
    own.numbers.resize(4);
    narrow_numbers(DType::bfloat16, own.numbers, narrow.data());
    widen_numbers(DType::bfloat16, narrow, own.numbers.data());
    own.numbers.push_back(3);
  }
  CHECK((node.contents(table) == expected));

  // No record changes here, but new rows start from the new value.
  node.alter(table, [](TableSpec& spec) { spec.optimizer.initial_accumulator = 5; });
  CHECK((node.contents(table) == expected));
  node.change(table, ChangeKind::assign, {-1});
  CHECK(node.contents(table).at(-1).numbers.back() == 5);
}

TEST_CASE("rows, ages and counts survive new partitions and devices, on any number of shards") {
  const auto history = [](std::uint32_t shards, Device device) {
    RewrittenNode node;
    const TableSpec spec = rewritten_spec([](TableSpec& first) {
      first.optimizer = Optimizer::adagrad(1);
      first.admit_after = 2;
    });
    TableInfo table = node.create(spec, shards, device);
    for (Id step = 0; step < 5; ++step)
      node.change(table, ChangeKind::push, id_range(step * 200, 400));
    const HeldIds before = node.contents(table);
    node.alter(table, [](TableSpec& to) { to.max_rows = 1000; });
    CHECK((node.contents(table) == before));
    node.alter(
        table, [](TableSpec& to) { to.max_rows = 5000; }, kCpu);
    CHECK((node.contents(table) == before));
    node.alter(
        table, [](TableSpec& to) { to.max_rows.reset(); }, device);
    CHECK((node.contents(table) == before));
    node.alter(table, [](TableSpec& to) {
      to.max_rows = 900;
      to.max_pending = 250;
    });
    node.change(table, ChangeKind::push, id_range(1000, 200));
    return node.contents(table);
  };
  const HeldIds alone = history(1, kCpu);
  // The oldest 150 counts were dropped, and then the oldest 100 rows evicted.
  CHECK(alone.size() == 900 + 50);
  CHECK(!alone.contains(149));
  CHECK(alone.at(150).count == 1);
  CHECK(!alone.contains(299));
  CHECK(alone.at(300).step == 2);
  CHECK((history(3, kTestedDevice) == alone));
}

TEST_CASE("a merge is one assign, whatever the layouts of the table and the draft") {
  for (const bool is_capped : {false, true}) {
    const TableSpec spec = rewritten_spec([&](TableSpec& first) {
      if (is_capped) first.max_rows = 2100;
    });
    for (const std::size_t stored : {0, 1500}) {
      const auto filled = [&](RewrittenNode& node, std::uint32_t shards) {
        TableInfo table = node.create(spec, shards);
        node.change(table, ChangeKind::push, id_range(0, stored));
        node.change(table, ChangeKind::push, {});
        return table;
      };
      RewrittenNode plain;
      TableInfo assigned = filled(plain, 1);
      plain.change(assigned, ChangeKind::assign, id_range(1000, 1500), 2);
      for (const auto& [shards, draft_shards] : {std::pair(2U, 2U), {3, 1}, {2, 5}}) {
        RewrittenNode node;
        TableInfo table = filled(node, shards);
        TableInfo draft = node.create(spec, draft_shards, draft_shards == 5 ? kCpu : kTestedDevice);
        node.change(draft, ChangeKind::assign, id_range(1000, 1500), 2);
        // The draft outlives a merge that is given up, and is of a later generation.
        node.prepare({table, table, draft});
        node.set.discard_rewrites();
        for (int i = 0; i < 3; ++i) node.contents(draft);
        node.change(draft, ChangeKind::assign, id_range(1000, 10), 2);
        node.merge(table, draft);
        CHECK((node.checkpoint(table, false, true) == plain.contents(assigned)));
        CHECK(node.checkpoint(table, false, true).empty());
      }
    }
  }
}

TEST_CASE("after a succession, increments hold all rows until one is published") {
  for (const std::uint64_t ttl : {0, 9}) {
    RewrittenNode node;
    TableInfo table = node.create(rewritten_spec([&](TableSpec& spec) {
                                    if (ttl > 0) spec.ttl_steps = ttl;
                                  }),
                                  2);
    node.change(table, ChangeKind::push, id_range(0, 100));
    node.checkpoint(table, true, true);
    node.change(table, ChangeKind::push, id_range(0, 10));

    node.mark(table, false);
    TableInfo renamed = table;
    renamed.spec.name = "u";
    node.succeed(table, renamed, false);
    CHECK(node.drain(table).size() == 10);
    node.set.settle(true);
    CHECK(node.checkpoint(table, false, false).size() == 100);
    CHECK(node.checkpoint(table, false, true).size() == 100);
    CHECK(node.checkpoint(table, false, true).empty());

    node.mark(table, true);
    node.alter(table, [&](TableSpec& spec) {
      spec.ttl_steps = ttl > 0 ? std::nullopt : std::optional(9);
    });
    check_refused(ErrorKind::unavailable, "'u' was rewritten", [&] { node.drain(table); });
    node.set.settle(false);
    CHECK(node.checkpoint(table, false, true).size() == 100);
    node.change(table, ChangeKind::push, id_range(0, 3));
    CHECK(node.checkpoint(table, false, true).size() == 3);
  }
}

TEST_CASE("a rewrite holds its room in the budget, and gives back what it does not need") {
  RewrittenNode node(14 << 20);
  TableInfo table = node.create(rewritten_spec([](TableSpec& spec) { spec.dim = 256; }), 2, kCpu);
  node.change(table, ChangeKind::assign, id_range(0, 5000));
  const std::uint64_t small = node.memory();
  check_refused(ErrorKind::out_of_capacity, "table 't': the node's memory limit", [&] {
    node.alter(table, [](TableSpec& spec) { spec.optimizer = Optimizer::adam(1); });
  });
  CHECK(node.memory() == small);

  TableInfo heir = table;
  heir.spec.optimizer = Optimizer::adagrad(1);
  REQUIRE(!node.prepare({table, heir}).refusal);
  CHECK(node.memory() > small * 4 / 3);
  node.set.discard_rewrites();
  CHECK(node.memory() == small);

  // There is no room for a second copy of the draft.
  std::uint32_t draft_shards = 2;
  SUBCASE("the draft has the table's shards") {}
  SUBCASE("the draft has fewer shards") {
    draft_shards = 1;
  }
  TableInfo draft = node.create(table.spec, draft_shards, kCpu);
  node.change(draft, ChangeKind::assign, id_range(5000, 3500));
  node.merge(table, draft);
  CHECK(node.contents(table).size() == 8500);
  const std::uint64_t merged = node.memory();
  CHECK(merged < (13 << 20));
  node.alter(table, [](TableSpec& spec) { spec.dtype = DType::float16; });
  CHECK(node.memory() < merged * 3 / 4);
}

TEST_CASE("moved rows that do not fit the table are refused") {
  RewrittenNode node;
  const TableInfo table = node.create(rewritten_spec([](TableSpec&) {}), 2);
  TableInfo heir = table;
  heir.spec.max_rows = 2;
  const MovedRows two{Array<const Id>::copy_of(id_range(0, 2)),
                      Array<const float>::copy_of(random_floats(8, 0))};
  const auto refusal = [&](const TableInfo& to, const std::vector<MovedRows>& arrivals) {
    const std::optional<Error> error = node.prepare({table, to}, arrivals).refusal;
    return std::string(error ? error->what() : "");
  };
  CHECK(refusal(heir, {two}).empty());
  CHECK(refusal(heir, {two, two}).find("would evict") != std::string::npos);
  CHECK(refusal(table, {two}).find("none change partitions") != std::string::npos);
  std::vector<MovedRows> wrong(4, two);
  wrong[0].rows = two.rows.slice(0, 7);
  wrong[1].slots = {two.rows};
  wrong[2].pending = two.ids;
  wrong[3].last_steps = Array<const std::uint64_t>::copy_of(std::vector<std::uint64_t>{1});
  for (const MovedRows& each : wrong)
    CHECK(refusal(heir, {each}).find("do not fit") != std::string::npos);
}

#if defined(EMBANK_ON_EMULATED_GPU)
TEST_CASE("an alter that does not fit on the GPU is refused, and one that copies nothing is not") {
  RewrittenNode node;
  TableInfo table = node.create(rewritten_spec([](TableSpec& spec) { spec.dim = 64; }), 1);
  node.change(table, ChangeKind::push, id_range(0, 1000));
  const HeldIds before = node.contents(table);
  gpu::drain();
  const std::size_t used = emulation::used_bytes(0);
  const std::size_t earlier = emulation::limit_memory(0, used + 1000);
  check_refused(ErrorKind::out_of_capacity, "table 't': the memory of cuda:0 is full", [&] {
    node.alter(table, [](TableSpec& spec) { spec.optimizer = Optimizer::adam(1); });
  });
  node.alter(table, [](TableSpec& spec) { spec.optimizer.lr = 2; });
  emulation::limit_memory(0, earlier);
  CHECK((node.contents(table) == before));
  node.alter(table, [](TableSpec& spec) { spec.dtype = DType::float16; });
  gpu::drain();
  CHECK(emulation::used_bytes(0) < used);
}
#endif

}  // namespace
}  // namespace embank::testing
