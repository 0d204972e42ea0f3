#include <cmath>

#include "core/cluster/address.h"
#include "core/specs/spec_changes.h"
#include "core/specs/spec_json.h"
#include "tests/support/checks.h"

namespace embank {
namespace {

using testing::check_refused;

TEST_CASE("a user's text stays one line of valid UTF-8") {
  CHECK(quote("é/日本\n\x1b[0m\xff") == "'é/日本\\x0a\\x1b[0m\\xff'");
  for (const char* bad : {"\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xe2\x82", "\x80"}) {
    CHECK_FALSE(is_utf8(bad));
    CHECK(is_utf8(printable(bad)));
  }
}

TEST_CASE("sizes are read as people write them") {
  CHECK(parse_bytes("512") == 512);
  CHECK(parse_bytes(" 1.5 gib") == 3U << 29);
  CHECK(parse_bytes("2MB") == 2000000);
  for (const char* bad : {"", "GiB", "-1", "1 lot", "nan", "1e30", "99999999999 TiB"}) {
    CHECK_FALSE(parse_bytes(bad));
  }
}

TEST_CASE("addresses") {
  CHECK(Address::parse(" LocalHost:80 ").to_string() == "localhost:80");
  CHECK(Address::parse("[::1]:7400").to_string() == "[::1]:7400");
  for (const char* near : {"127.9.0.1:1", "[::1]:1", "localhost:1"}) {
    CHECK(Address::parse(near).is_loopback());
  }
  for (const char* far : {"0.0.0.0:1", "[::]:1", "127.0.0.1.example:1"}) {
    CHECK_FALSE(Address::parse(far).is_loopback());
  }
  for (const char* bad : {"", "host", ":1", "host:", "host:65536", "host:-1", "::1:5", "a://b:1"}) {
    check_refused(ErrorKind::invalid_argument, "not an address", [&] { Address::parse(bad); });
  }
}

TEST_CASE("a spec survives its text form") {
  TableSpec spec{.name = "t", .dim = 5, .optimizer = Optimizer::adam(0.003), .seed = ~0ULL};
  spec.optimizer.slot_initial["m"] = Initializer::uniform(-1, 2);
  const TableSpec read = parse_spec("t", to_text(normalized(spec)));
  CHECK(read.optimizer.lr == 0.003);
  CHECK(read.optimizer.slot_initial.at("m").high == 2);
  CHECK(read.seed == ~0ULL);
  CHECK_FALSE(spec_conflict(read, normalized(spec)));
  spec.optimizer.beta2 = 0.5;
  CHECK(spec_conflict(read, normalized(spec)) == "optimizer.betas is [0.9,0.999], not [0.9,0.5]");
}

TEST_CASE("a bad spec is refused with its table and key") {
  const auto check = [](std::string_view words, const std::string& text) {
    check_refused(ErrorKind::invalid_argument, words, [&] { parse_spec("t", text); });
  };
  check("table 't': dim is missing", "{}");
  check("not JSON", "{");
  check("nested too deeply", std::string(10000, '['));
  check("optimizer.lrr is an unknown key; did you mean 'lr'?",
        R"({"dim": 1, "optimizer": {"kind": "adam", "lrr": 1}})");
  check("optimizer.eps must be above 0", R"({"dim": 1, "optimizer": {"kind": "adam", "eps": 0}})");
  check("optimizer.slot_initial.v must not start below 0",
        R"({"dim": 1, "optimizer": {"kind": "adam", "slot_initial": {"v": "normal"}}})");
  check("too large for the dtype", R"({"dim": 1, "dtype": "float16", "initializer": 1e5})");
}

TEST_CASE("a C++ spec with a number that is not finite is refused") {
  check_refused(ErrorKind::invalid_argument, "optimizer.lr", [] {
    normalized({.name = "t", .dim = 1, .optimizer = Optimizer::sgd(std::nan(""))});
  });
}

}  // namespace
}  // namespace embank
