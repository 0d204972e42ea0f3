#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "core/errors.h"
#include "embank/client.h"
#include "node/config.h"
#include "node/schema_text.h"
#include "node/serve.h"
#include "node/status_report.h"

namespace embank {
namespace {

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;

struct Arguments {
  std::optional<std::string> config;
  std::optional<std::string> listen;
  std::optional<std::string> http;
  std::optional<std::string> on_disk;
  ConfigOverrides overrides;
  std::string address;
  bool json = false;
  double timeout = 5;
};

NodeConfig load(Arguments arguments) {
  if (arguments.listen) arguments.overrides.listen = Address::parse(*arguments.listen);
  NodeConfig config = load_config(arguments.config, arguments.overrides);
  for (const std::string& warning : config.warnings) spdlog::warn("{}", warning);
  return config;
}

void add_serve(CLI::App& app, Arguments& arguments) {
  CLI::App* command = app.add_subcommand("serve", "Run a node until SIGTERM or SIGINT");
  command->add_option("CONFIG", arguments.config, "A TOML file; flags override it");
  command->add_option("--node", arguments.overrides.node, "The node's name")->type_name("NAME");
  command
      ->add_option("--listen", arguments.listen, "Default 127.0.0.1:7400; port 0 takes a free one")
      ->type_name("HOST:PORT");
  command->add_flag("--insecure", arguments.overrides.insecure,
                    "Allow listening beyond loopback, with no authentication");
  // Reserved flags get a better answer than "unexpected argument".
  command->add_option("--http", arguments.http)->group("");
  command->add_option("--data,--restore,--follow", arguments.on_disk)->group("");
  command->footer("Example:\n  embank serve --listen 127.0.0.1:7400");
  command->callback([&] {
    if (arguments.on_disk) {
      throw invalid_argument("--data, --restore and --follow are not available in this release, ",
                             "which keeps tables in memory only");
    }
    if (arguments.http) spdlog::warn("--http has no effect: this release serves no HTTP");
    serve(load(arguments));
  });
}

void add_check(CLI::App& app, Arguments& arguments) {
  CLI::App* command =
      app.add_subcommand("check", "Validate a configuration, and print the settings in force");
  command->add_option("CONFIG", arguments.config, "A TOML file")->required();
  command->callback([&] { std::cout << to_toml(load(arguments)); });
}

void add_status(CLI::App& app, Arguments& arguments) {
  CLI::App* command = app.add_subcommand("status", "Show a running node's version and tables");
  command->add_option("ADDRESS", arguments.address, "HOST:PORT")->required();
  command->add_flag("--json", arguments.json, "Print JSON");
  command->add_option("--timeout", arguments.timeout, "Seconds to wait for the node; default 5");
  command->callback([&] {
    const ClientOptions options{.timeout = std::chrono::duration<double>(arguments.timeout)};
    const std::string status = Store::connect(arguments.address, options).status();
    std::cout << (arguments.json ? status + "\n" : status_report(status));
  });
}

int run(int count, char** words) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("embank"));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %^%l%$: %v");

  CLI::App app("An embedding store for recommender training.", "embank");
  app.set_version_flag("--version", "embank " EMBANK_VERSION);
  app.require_subcommand(0, 1);
  Arguments arguments;
  add_serve(app, arguments);
  add_check(app, arguments);
  add_status(app, arguments);
  app.add_subcommand("schema", "Print the Cap'n Proto schema of the protocol")->callback([] {
    std::cout << kSchemaText;
  });
  try {
    app.parse(count, words);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadUsage;
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return kBadUsage;
  }
  if (!std::cout.flush()) throw invalid_argument("cannot write to standard output");
  return 0;
}

}  // namespace
}  // namespace embank

int main(int count, char** words) {
  try {
    return embank::run(count, words);
  } catch (const std::exception& error) {
    std::cerr << "embank: " << error.what() << "\n";
    return embank::kFailure;
  }
}
