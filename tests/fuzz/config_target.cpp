// The configuration file. The files that it names are never opened.
#include <sys/mman.h>
#include <unistd.h>

#include "node/config/config.h"
#include "tests/fuzz/mutations.h"

namespace embank::fuzz {
namespace {

NodeConfig load_text(std::string_view text, const ConfigOverrides& overrides) {
  static const int file = memfd_create("config", 0);
  require(ftruncate(file, 0) == 0 && pwrite(file, text.data(), text.size(), 0) == std::ssize(text),
          "cannot write a file in memory");
  return load_config(concat("/proc/self/fd/", file), overrides);
}

// A byte for the flags, and then the file.
void run_config(std::string_view input) {
  if (input.empty()) return;
  const auto has_flag = [&](int bit) { return (input[0] >> bit & 1) != 0; };
  ConfigOverrides overrides{
      .insecure = has_flag(0), .listens = !has_flag(1), .any_node = true, .opens_files = false};
  if (has_flag(2)) overrides.node = "b";
  if (has_flag(3)) overrides.restore = "/elsewhere";
  const NodeConfig config = load_text(input.substr(1), overrides);
  if (!overrides.listens) return;  // Only a node's is printed.
  const std::string printed = to_toml(config);
  const std::string again =
      must_succeed("reading\n" + printed, [&] { return to_toml(load_text(printed, overrides)); });
  require(again == printed, concat(printed, "\nreads back as\n", again));
}

constexpr std::string_view kRarerKeys = R"([cluster]
insecure = False
token_file = "token"
read_token_file = '/read'
[tls]
cert_file = "cert.pem"
key_file = "key.pem"
ca_file = """ca.pem"""
clients = true
[log]
format = "JSON"
[limits]
max_push_bytes = "1.5 GiB"
max_tables = 0x10
max_connections = 1_000
max_bytes_in_flight = 2000000
[node]
name = "b"
listen = "[::]:7400"
http = "localhost:0"
devices = ["cpu", "cuda:1"]
memory = "2GB"
data_dir = "../data/"
[checkpoint]
every = 1.5
every_versions = 3
[tables."\u00e9 x"]
dim = 2
seed = -1
admit_after = 2
ttl_steps = 5
max_rows = 100
vocabulary_size = 1000
initializer = { kind = "uniform", low = -1e-3, high = 2 }
optimizer.kind = "adam"
optimizer.slot_initial.m = "ones"
)";

std::vector<std::string> config_seeds(const Path& repository) {
  std::vector<std::string> texts{std::string(kRarerKeys)};
  for (const auto& entry : std::filesystem::directory_iterator(repository / "configs")) {
    texts.push_back(local_file_system()->read_all(entry.path()));
  }
  std::vector<std::string> seeds;
  for (const std::string& text : texts) {
    seeds.push_back('\0' + text);
    // This has every key, and no comments.
    seeds.push_back('\1' + to_toml(load_text(text, {.any_node = true, .opens_files = false})));
  }
  return seeds;
}

std::string awkward_value(Dice& dice) {
  static const std::vector<std::string> all{"nan",
                                            "-inf",
                                            "1e308",
                                            "5e-324",
                                            "-0.0",
                                            "0.5",
                                            "TRUE",
                                            "1979-05-27",
                                            "[]",
                                            "{}",
                                            "[[1]]",
                                            "''",
                                            R"("\u0000")",
                                            R"("a\n\t\\\"\u007f\u0085\u2028'")",
                                            "'never'",
                                            "'0.1ms'",
                                            "'9e9d'",
                                            "'15EiB'",
                                            "'9000000TiB'",
                                            "'18446744073709551615'",
                                            "'*:65535'",
                                            "'[a]:0'",
                                            "'10.0.0.1:1'",
                                            "'/'",
                                            "'sync'",
                                            "'ftrl'",
                                            "'checkpoint'",
                                            "'cuda:99999999999'",
                                            "{ least_vocabulary = 1 }"};
  return dice.one_in(2) ? dice.pick(all)
                        : concat(static_cast<std::int64_t>(awkward_number(1, dice)));
}

void mutate_config(std::string& input, Dice& dice) {
  if (input.empty() || dice.one_in(4)) return mutate_bytes(input);
  if (dice.one_in(20)) return void(input[0] = static_cast<char>(dice.below(16)));
  std::vector<std::string> lines;
  std::istringstream text(input.substr(1));
  for (std::string line; std::getline(text, line);) lines.push_back(line);
  if (lines.empty()) return mutate_bytes(input);

  std::string& line = dice.pick(lines);
  const std::size_t sign = line.find("= ", dice.one_in(2) ? 0 : dice.below(line.size() + 1));
  if (sign == std::string::npos || dice.one_in(4)) {
    line = dice.one_in(2) ? "" : line + "\n" + dice.pick(lines);
  } else {
    const std::size_t end = std::min(line.find_first_of(",}", sign), line.size());
    std::string value = line.substr(sign + 2, end - sign - 2);
    dice.one_in(2) ? mutate_bytes(value) : void(value = awkward_value(dice));
    line.replace(sign + 2, end - sign - 2, value);
  }
  // to_toml names the keys that are not set in comments.
  if (std::string& unset = dice.pick(lines); unset.ends_with(" is not set") && unset[0] == '#') {
    unset = unset.substr(1, unset.find(" is") - 1) + " = " + awkward_value(dice);
  }
  input = input[0] + join(lines, "\n");
}

}  // namespace

const Target kConfigTarget{"config", run_config, config_seeds, mutate_config};

}  // namespace embank::fuzz
