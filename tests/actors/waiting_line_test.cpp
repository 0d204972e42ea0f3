#include "actors/caf/waiting_line.h"

#include <string>

#include "tests/support/checks.h"

namespace embank {
namespace {

std::string order_of_turns(const std::string& arrivals, const std::string& hurried) {
  WaitingLine<char> line;
  for (const char item : arrivals) line.push(item);
  for (const char item : hurried) line.hurry(item);
  std::string order;
  while (!line.empty()) order += line.pop();
  return order;
}

TEST_CASE("the hurried go first, but get only every other turn") {
  CHECK(order_of_turns("abcdef", "") == "abcdef");
  CHECK(order_of_turns("abcdef", "e") == "eabcdf");
  CHECK(order_of_turns("abcdef", "fde") == "fadbec");
  CHECK(order_of_turns("abc", "cba") == "cba");
}

TEST_CASE("hurrying gives no second turn, and none to one that does not wait") {
  CHECK(order_of_turns("abc", "ccx") == "cab");
}

}  // namespace
}  // namespace embank
