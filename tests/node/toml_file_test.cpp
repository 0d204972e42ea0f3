#include "node/config/toml_file.h"

#include <sys/mman.h>
#include <unistd.h>

#include "tests/support/checks.h"

namespace embank::testing {
namespace {

Json read_toml(const std::string& text) {
  static const int file = memfd_create("toml", 0);
  REQUIRE(ftruncate(file, 0) == 0);
  REQUIRE(pwrite(file, text.data(), text.size(), 0) == std::ssize(text));
  return TomlFile(concat("/proc/self/fd/", file)).root();
}

std::string repeated(const std::string& piece, std::size_t count) {
  return join(std::vector(count, piece), "");
}

TEST_CASE("a configuration cannot overflow the stack with the parts of a key") {
  for (const char* part : {"a.", "'=,#' . ", R"("\"=".)"}) {
    const std::string key = repeated(part, 200'000) + "z";
    for (const std::string& line :
         {key + " = 1", "[" + key + "]", R"(x = { y = """a"""", )" + key + " = 1 }"}) {
      check_refused(ErrorKind::invalid_argument, ":2: a key has more than 16 parts",
                    [&] { read_toml("# it's a comment\n" + line); });
    }
  }
  check_refused(ErrorKind::invalid_argument, "nested too deeply",
                [] { read_toml("x = " + repeated("{a.b = ", 100) + "1" + repeated("}", 100)); });
}

TEST_CASE("dots in texts, numbers and comments are no parts of a key") {
  const std::string dots(40, '.');
  CHECK(read_toml(concat("# ", dots, "\n'", dots, "' = '''\n'", dots, "'''\nb = \"\\\"", dots,
                         "\"\nc = [", repeated("0.5, ", 40), "]"))
            .size() == 3);
}

}  // namespace
}  // namespace embank::testing
