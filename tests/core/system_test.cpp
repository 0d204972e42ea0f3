#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "base/limits.h"
#include "base/pages.h"
#include "base/parallel.h"
#include "base/poller.h"
#include "tests/support/checks.h"

namespace embank {
namespace {

bool holds_only(const Pages& pages, std::size_t value) {
  return std::all_of(pages.data(), pages.data() + pages.size(),
                     [value](std::byte each) { return each == static_cast<std::byte>(value); });
}

Pages filled_block(std::size_t size, Pages::Children children, std::size_t value) {
  Pages block = Pages::packed(size, children);
  std::fill_n(block.data(), block.size(), static_cast<std::byte>(value));
  return block;
}

TEST_CASE("packed blocks start as zeros, and outlive their neighbours") {
  std::vector<Pages> blocks;
  for (std::size_t i = 0; i < 40; ++i) {
    const std::size_t size = 1 + i * 60001;
    CHECK(holds_only(Pages::packed(size, Pages::Children::inherit), 0));
    CHECK(blocks.emplace_back(filled_block(size, Pages::Children::inherit, i)).size() >= size);
  }
  for (std::size_t i = 0; i < blocks.size(); i += 2) blocks[i] = Pages();
  for (std::size_t i = 1; i < blocks.size(); i += 2) CHECK(holds_only(blocks[i], i));
}

TEST_CASE("a forked child keeps the packed blocks that it inherits, and can make more") {
  constexpr std::size_t kSize = 100000;
  const Pages hidden = filled_block(kSize, Pages::Children::lack, 1);
  const Pages inherited = filled_block(kSize, Pages::Children::inherit, 2);
  const pid_t child = fork();
  if (child == 0) {
    const Pages own = filled_block(kSize, Pages::Children::lack, 3);
    _exit(holds_only(inherited, 2) && holds_only(own, 3) ? 0 : 1);
  }
  int status = -1;
  REQUIRE(waitpid(child, &status, 0) == child);
  CHECK(status == 0);
  CHECK(holds_only(hidden, 1));
}

TEST_CASE("a poller that waits in vain soon sits out most turns, and comes back") {
  Poller poller;
  int tried = 0;
  for (int turn = 0; turn < 1000; ++turn) {
    bool has_looked = false;
    CHECK_FALSE(poller.poll([&] {
      has_looked = true;
      return false;
    }));
    tried += has_looked ? 1 : 0;
  }
  CHECK(tried < 30);

  int answered = 0;
  for (int turn = 0; turn < 1000; ++turn) answered += poller.poll([] { return true; }) ? 1 : 0;
  CHECK((usable_cores() > 1 ? answered > 900 : answered == 0));
}

TEST_CASE("a parallel loop stops at a failure, and throws that of its lowest task") {
  constexpr std::size_t kFirstToFail = 40;
  for (const bool alone : {true, false}) {
    std::vector<int> runs(100);
    const auto task = [&](std::size_t i) {
      ++runs[i];
      if (i >= kFirstToFail) throw std::runtime_error(std::to_string(i));
    };
    CHECK_THROWS_WITH(parallel_for(runs.size(), alone ? 0 : std::size_t{1} << 30, task), "40");
    CHECK(std::count(runs.begin(), runs.begin() + kFirstToFail, 1) == kFirstToFail);
    CHECK(runs.back() == 0);
  }
}

}  // namespace
}  // namespace embank
