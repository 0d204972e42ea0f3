#include <CLI/CLI.hpp>
#include <iostream>

#include "core/model/errors.h"
#include "core/specs/options.h"
#include "embank/client.h"
#include "node/cli/checkpoint_commands.h"
#include "node/cli/copy_terminal.h"
#include "node/cli/progress_line.h"
#include "node/cli/status_report.h"
#include "node/config/config.h"
#include "node/logging.h"
#include "node/schema_text.h"
#include "node/serve.h"

namespace embank {
namespace {

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;

struct Arguments {
  std::optional<std::string> config;
  std::optional<std::string> listen;
  std::optional<std::string> http;
  std::optional<std::string> follow;
  std::optional<std::string> data;
  std::optional<std::string> restore;
  std::optional<std::string> token_file;
  std::optional<std::string> ca_file;
  std::optional<std::string> log_format;
  std::optional<std::string> log_level;
  std::string path;
  std::string other_path;
  CheckpointOptions checkpoint;
  int exit_status = 0;
  ConfigOverrides overrides;
  std::string address;
  bool json = false;
  double timeout = 5;
  CopyOptions copy;
};

void configure_log(const Arguments& arguments, LogSettings settings) {
  if (arguments.log_format)
    settings.format =
        static_cast<LogSettings::Format>(as_choice(*arguments.log_format, LogSettings::kFormats));
  if (arguments.log_level)
    settings.level =
        static_cast<LogSettings::Level>(as_choice(*arguments.log_level, LogSettings::kLevels));
  configure_log(settings);
}

NodeConfig load(Arguments arguments) {
  configure_log(arguments, {});
  if (arguments.http) arguments.overrides.http = Address::parse(*arguments.http);
  arguments.overrides.token_file = arguments.token_file;
  if (arguments.listen) arguments.overrides.listen = Address::parse(*arguments.listen);
  arguments.overrides.data_dir = arguments.data;
  arguments.overrides.restore = arguments.restore;
  NodeConfig config = load_config(arguments.config, arguments.overrides);
  configure_log(arguments, config.log);
  for (const std::string& warning : config.warnings) log_warning(warning);
  return config;
}

NodeConfig load_for_follower(Arguments arguments) {
  if (arguments.data) {
    throw invalid_argument("--follow does not go with --data: a follower writes nothing");
  }
  if (arguments.restore) {
    throw invalid_argument(
        "--follow does not go with --restore: to serve one checkpoint, follow it");
  }
  if (arguments.overrides.accept_loss) {
    throw invalid_argument("--follow does not go with --accept-loss: a follower has no log");
  }
  check_not_url("--follow", arguments.follow.value());
  arguments.overrides.any_node = true;  // So that a cluster gets the error below.
  NodeConfig config = load(arguments);
  if (config.nodes.size() > 1) {
    throw invalid_argument("--follow does not go with the ", config.nodes.size(), " nodes of ",
                           printable(arguments.config.value()),
                           ": a follower is one node, also for a cluster's checkpoints");
  }
  return config;
}

void add_option(CLI::App& command, const char* flag, const char* type,
                std::optional<std::string>& value, const char* help) {
  command.add_option(flag, value, help)->type_name(type);
}

void add_serve(CLI::App& app, Arguments& arguments) {
  CLI::App* command = app.add_subcommand("serve", "Run a node until SIGTERM or SIGINT");
  command->add_option("CONFIG", arguments.config, "A TOML file; flags override it");
  add_option(*command, "--node", "NAME", arguments.overrides.node,
             "Which of the file's nodes to run");
  add_option(*command, "--listen", "HOST:PORT", arguments.listen,
             "Default 127.0.0.1:7400; port 0 takes a free one");
  add_option(*command, "--http", "HOST:PORT", arguments.http,
             "Serve the status page, /metrics, /healthz and /readyz");
  add_option(*command, "--token-file", "FILE", arguments.token_file,
             "Clients must give the token that this file holds");
  command->add_flag("--insecure", arguments.overrides.insecure,
                    "Allow listening beyond loopback, with no token");
  add_option(*command, "--data", "DIR", arguments.data, "Keep the log and the checkpoints here");
  add_option(*command, "--restore", "PATH", arguments.restore,
             "A checkpoint to start from, if the store is empty");
  command->add_flag("--accept-loss", arguments.overrides.accept_loss,
                    "If the log is lost or damaged, go back to the newest state within reach");
  add_option(*command, "--follow", "DIR", arguments.follow,
             "Serve the newest checkpoint of this folder, read-only, as they appear");
  command->add_option("--log-format", arguments.log_format, "Of standard error; default text")
      ->transform(CLI::IsMember(LogSettings::kFormats, CLI::ignore_case))
      ->type_name("");
  command->add_option("--log-level", arguments.log_level, "The least that is logged; default info")
      ->transform(CLI::IsMember(LogSettings::kLevels, CLI::ignore_case))
      ->type_name("");
  command->footer(
      "Examples:\n  embank serve --data data --http 127.0.0.1:7402\n"
      "  embank serve --listen 0.0.0.0:7400 --token-file secret\n"
      "  embank serve cluster.toml --node a --log-format json\n"
      "  embank serve --listen 127.0.0.1:7500 --follow data");
  command->callback([&] {
    arguments.follow ? follow(load_for_follower(arguments), *arguments.follow)
                     : serve(load(arguments));
  });
}

void add_check(CLI::App& app, Arguments& arguments) {
  CLI::App* command =
      app.add_subcommand("check", "Validate a configuration, and print the settings in force");
  command->add_option("CONFIG", arguments.config, "A TOML file")->required();
  add_option(*command, "--node", "NAME", arguments.overrides.node,
             "Also check this node's own certificate and memory");
  command->footer("Examples:\n  embank check node.toml\n  embank check cluster.toml --node b");
  command->callback([&] {
    arguments.overrides.any_node = true;
    std::cout << to_toml(load(arguments));
  });
}

void add_credentials(CLI::App& command, Arguments& arguments) {
  add_option(command, "--token-file", "FILE", arguments.token_file,
             "Default: $EMBANK_TOKEN, or $EMBANK_TOKEN_FILE");
  add_option(command, "--ca-file", "FILE", arguments.ca_file,
             "Speak TLS, and trust these authorities; default: $EMBANK_CA_FILE");
}

void add_connection_options(CLI::App& command, Arguments& arguments) {
  command.add_option("ADDRESS", arguments.address, "HOST:PORT of any node")->required();
  add_credentials(command, arguments);
}

Store connect(const Arguments& arguments, ClientOptions options) {
  if (arguments.token_file) options.token = read_token_file("--token-file", *arguments.token_file);
  options.ca_file = arguments.ca_file;
  return Store::connect(arguments.address, std::move(options));
}

void add_status(CLI::App& app, Arguments& arguments) {
  CLI::App* command =
      app.add_subcommand("status", "Show a running store's nodes, version and tables");
  add_connection_options(*command, arguments);
  command->footer(
      "Examples:\n  embank status 127.0.0.1:7400\n  embank status a.internal:7400 --token-file "
      "secret --ca-file ca.pem --json");
  command->add_flag("--json", arguments.json, "Print JSON");
  command->add_option("--timeout", arguments.timeout, "Seconds to wait for the node; default 5");
  command->callback([&] {
    const ClientOptions options{.timeout = std::chrono::duration<double>(arguments.timeout)};
    const std::string status = connect(arguments, options).status();
    std::cout << (arguments.json ? status + "\n" : status_report(status));
  });
}

void add_checkpoint(CLI::App& app, Arguments& arguments) {
  CLI::App* command = app.add_subcommand("checkpoint", "Have a running node write a checkpoint");
  add_connection_options(*command, arguments);
  command->footer("Example:\n  embank checkpoint 127.0.0.1:7400 --full");
  command->add_flag("--full", arguments.checkpoint.full, "One that needs no earlier checkpoint");
  add_option(*command, "--tag", "TEXT", arguments.checkpoint.tag,
             "A name for it, which keeps it from being pruned");
  const CLI::Option* timeout = command->add_option("--timeout", arguments.timeout,
                                                   "Seconds to wait without progress; default 30");
  command->callback([&, timeout] {
    ProgressLine line("written");
    ClientOptions options{.on_progress = [&](std::uint64_t bytes) { line.show(bytes, 0); }};
    if (*timeout) options.timeout = std::chrono::duration<double>(arguments.timeout);
    const CheckpointInfo info = connect(arguments, options).checkpoint({}, arguments.checkpoint);
    line.clear();
    std::cout << "version " << info.version << ", " << (info.full ? "full, " : "incremental, ")
              << format_bytes(info.bytes) << "\n"
              << printable(info.path) << "\n";
  });
}

// With a URL, python/embank/_copy/_command.py parses these flags instead.
void add_copy(CLI::App& app, Arguments& arguments) {
  CLI::App* command = app.add_subcommand("copy", "Copy checkpoints to a folder or object storage");
  command
      ->add_option("SOURCE", arguments.path, "A checkpoint, a folder of them, a URL or HOST:PORT")
      ->required();
  command->add_option("DEST", arguments.other_path, "A folder of checkpoints, or its URL")
      ->required();
  CopyOptions& options = arguments.copy;
  command->add_flag("--watch", options.watch, "Copy each new checkpoint, until SIGTERM or SIGINT");
  command
      ->add_option("--keep", options.keep, "Prune DEST as a store would; default: delete nothing")
      ->check(CLI::Range(1, INT32_MAX).description(""))
      ->type_name("N");
  command->add_flag("--full", options.full, "Have the node write a full checkpoint");
  add_credentials(*command, arguments);
  command->add_option("--timeout", options.timeout, "Seconds to wait for the node; default 30");
  command->footer(
      "Examples:\n  embank copy 127.0.0.1:7400 /backup\n"
      "  embank copy data s3://bucket/model\n"
      "  embank copy s3://bucket/model model --watch --keep 2");
  command->callback([&] {
    options.source.path = arguments.path;
    options.dest.path = arguments.other_path;
    options.token_file = arguments.token_file;
    options.ca_file = arguments.ca_file;
    copy_on_terminal(options);
  });
}

void add_offline(CLI::App& app, Arguments& arguments) {
  const char* const what = "A checkpoint, or a folder of them";
  CLI::App* inspect = app.add_subcommand("inspect", "Show what a checkpoint holds");
  inspect->add_option("PATH", arguments.path, what)->required();
  inspect->add_flag("--json", arguments.json, "Print JSON");
  inspect->footer("Example:\n  embank inspect data/checkpoints");
  inspect->callback([&] { std::cout << inspect_checkpoint(arguments.path, arguments.json); });

  CLI::App* verify =
      app.add_subcommand("verify", "Check every byte of a checkpoint; exit 1 on damage");
  verify->add_option("PATH", arguments.path, what)->required();
  verify->footer("Example:\n  embank verify data/checkpoints");
  verify->callback([&] { std::cout << verify_checkpoints(arguments.path); });

  CLI::App* diff = app.add_subcommand("diff", "Compare two checkpoints; exit 1 if they differ");
  diff->add_option("A", arguments.path, what)->required();
  diff->add_option("B", arguments.other_path, what)->required();
  diff->footer("Example:\n  embank diff data/checkpoints backup");
  diff->callback([&] {
    const std::vector<std::string> lines = diff_checkpoints(arguments.path, arguments.other_path);
    std::cout << (lines.empty() ? "no difference" : join(lines, "\n")) << "\n";
    if (!lines.empty()) arguments.exit_status = kFailure;
  });
}

// The Python package's `embank` command runs these itself. They are here for --help.
void add_python_commands(CLI::App& app) {
  for (const auto& [name, job] :
       {std::pair("import", "Make a checkpoint from another format"),
        std::pair("export", "Write a checkpoint in another format"),
        std::pair("bench", "Measure embank on this machine, or on a running store")}) {
    app.add_subcommand(name, job)->allow_extras()->callback([command = name] {
      throw invalid_argument(command, " needs the Python package: run `python -m embank`");
    });
  }
}

int run(int count, char** words) {
  CLI::App app("An embedding store for recommender training.", "embank");
  app.set_version_flag("--version", "embank " EMBANK_VERSION);
  app.require_subcommand(0, 1);
  Arguments arguments;
  add_serve(app, arguments);
  add_check(app, arguments);
  add_status(app, arguments);
  add_checkpoint(app, arguments);
  add_copy(app, arguments);
  add_offline(app, arguments);
  add_python_commands(app);
  app.add_subcommand("schema", "Print the Cap'n Proto schema of the protocol")
      ->footer("Example:\n  embank schema > embank.capnp")
      ->callback([] { std::cout << kSchemaText; });
  app.footer(
      "Examples:\n  embank serve --data data --http 127.0.0.1:7402\n  embank status "
      "127.0.0.1:7400\n  embank serve --help\n\n"
      "Exit status: 0, 1 after an error, damage or a difference, 2 for a wrong command line.");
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
  return arguments.exit_status;
}

}  // namespace
}  // namespace embank

int main(int count, char** words) {
  try {
    return embank::run(count, words);
  } catch (const std::exception& error) {
    if (embank::log_is_json()) {
      embank::log_error(error.what());
    } else {
      std::cerr << "embank: " << error.what() << "\n";
    }
    return embank::kFailure;
  }
}
