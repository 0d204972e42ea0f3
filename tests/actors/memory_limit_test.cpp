#include "base/limits.h"

#include <doctest/doctest.h>

#include <fstream>
#include <numeric>

#include "actors/cluster/replication_buffer.h"
#include "actors/shard/shard.h"
#include "core/specs/spec_rules.h"

namespace embank {
namespace {

TEST_CASE("the decisions that are kept for an absent member are bounded by their bytes") {
  constexpr std::size_t kTables = 16384;
  ReplicationBuffer backlog;
  Version version = 0;
  while (!backlog.is_full() && version < 1000) {
    backlog.add(std::make_shared<Decision>(Decision{++version, {}, TableSteps(kTables)}));
  }
  CHECK(version * kTables * sizeof(Step) < (128 << 20));
  CHECK(backlog.start() == 0);
  backlog.drop_through(2);
  CHECK(!backlog.is_full());
}

TEST_CASE("a push of stored ids keeps its room when they are removed before it is applied") {
  const TableSpec spec = with_defaults({.name = "t", .dim = 1024});
  const auto budget = std::make_shared<MemoryBudget>(1200 << 10);
  Shard shard(spec, make_host_row_store(spec), false, budget);
  const auto prepare = [&](Ticket ticket, ChangeKind kind, Id first, std::size_t count) {
    const auto ids = Array<Id>::uninitialized(count);
    std::iota(ids.begin(), ids.end(), first);
    const auto zeros = Array<float>::uninitialized(count * spec.dim);
    std::ranges::fill(zeros, 0.0F);
    return !shard.handle(PrepareTask{ticket, kind, {Piece{{ids}, zeros}}}).value().refusal;
  };
  const auto apply = [&](Ticket ticket) { shard.handle(ApplyTask{{ticket}, {1, 1}}); };
  REQUIRE(prepare(1, ChangeKind::push, 0, 256));  // They fill the first block.
  apply(1);
  REQUIRE(!prepare(2, ChangeKind::push, 1000, 100));
  REQUIRE(prepare(3, ChangeKind::push, 0, 256));
  REQUIRE(prepare(4, ChangeKind::remove, 0, 200));
  apply(4);
  REQUIRE(prepare(5, ChangeKind::push, 1000, 200));
  apply(5);
  apply(3);
  CHECK(budget->status().used / (spec.dim * sizeof(float)) >= 456);
}

TEST_CASE("the usable memory is the lowest limit above the process's cgroup") {
  const std::filesystem::path root =
      std::filesystem::temp_directory_path() / concat("embank-", random_bits());
  const auto write = [&](const char* file, const char* text) {
    std::filesystem::create_directories((root / file).parent_path());
    std::ofstream(root / file) << text;
  };
  const std::uint64_t machine = usable_memory(root);
  write("proc/self/cgroup", "0::/pod/a:b\n");
  write("sys/fs/cgroup/pod/a:b/memory.max", "max\n");
  CHECK(usable_memory(root) == machine);
  write("sys/fs/cgroup/pod/memory.max", "3000000\n");
  write("sys/fs/cgroup/memory.max", "4000000\n");
  CHECK(usable_memory(root) == 3'000'000);
  write("proc/self/cgroup", "5:cpu:/x\n4:memory:/docker/not-mounted\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "2000000\n");
  CHECK(usable_memory(root) == 2'000'000);
  // As in a container that sees its own group at the top, and has made another inside it.
  write("proc/self/cgroup", "4:cpu,memory:/a b/inner\n");
  write("proc/self/mountinfo",
        "40 36 0:36 /a\\040b /groups rw shared:1 - cgroup x rw,cpu,memory\n");
  write("groups/inner/memory.limit_in_bytes", "1000000\n");
  CHECK(usable_memory(root) == 1'000'000);
  std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace embank
