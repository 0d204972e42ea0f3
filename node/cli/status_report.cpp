#include "node/cli/status_report.h"

#include <spdlog/fmt/fmt.h>

#include <cctype>
#include <set>

#include "core/specs/options.h"

namespace embank {
namespace {

using Row = std::vector<std::string>;

std::string devices_of(const Json& table) {
  std::set<std::string> devices;
  for (const Json& shard : table["shards"]) devices.insert(as_string(shard["device"]));
  return join({devices.begin(), devices.end()}, ",");
}

std::string storage_lines(const Json& storage) {
  const Json& version = storage["checkpoint_version"];
  const Json& error = storage["checkpoint_error"];
  const Json& age = storage["checkpoint_age_seconds"];
  return concat("storage   durability ", as_string(storage["durability"]), ", ",
                format_bytes(storage["log_bytes"].get<std::uint64_t>()), " of log\nsaved     ",
                version.is_null() ? "no checkpoint yet" : concat("version ", version),
                age.is_null() ? "" : fmt::format(", {:.0f} s ago,", age.get<double>()), " in ",
                printable(as_string(storage["checkpoint_dir"])),
                as_bool(storage["checkpoint_running"]) ? ", and one is running" : "",
                error.is_null() ? "" : "\nFAILED    " + printable(as_string(error)), "\n");
}

std::string follower_lines(const Json& follower) {
  const auto lag = follower["lag_seconds"].get<double>();
  const Json& problem = follower["problem"];
  return concat(
      "follows   ", printable(as_string(follower["folder"])), ", read-only\nserves    ",
      printable(as_string(follower["checkpoint"])),
      fmt::format(", {:.1f} s old\nlag       ", follower["age_seconds"].get<double>()),
      lag > 0 ? concat(fmt::format("{:.1f} s", lag), " behind version ", follower["newest_version"])
              : "none",
      problem.is_null() ? "" : "\nBEHIND    " + printable(as_string(problem)), "\n");
}

std::string memory_line(const Json& nodes) {
  Row each;
  for (const Json& node : nodes) {
    const Json& memory = node["memory"];
    if (memory.is_null()) continue;
    each.push_back(concat(format_bytes(memory["used"].get<std::uint64_t>()), " of ",
                          format_bytes(memory["limit"].get<std::uint64_t>()),
                          nodes.size() > 1 ? " on " + printable(as_string(node["name"])) : ""));
  }
  return each.empty() ? "" : concat("memory    ", join(each), "\n");
}

std::string turnover_table(const Json& tables) {
  std::vector<Row> rows{{"PENDING", "ADMITTED", "EVICTED", "EXPIRED", "TABLE"}};
  for (const auto& entry : tables.items()) {
    const Json& table = entry.value();
    const Json& spec = table["spec"];
    if (spec["admit_after"] == 1 && spec["ttl_steps"].is_null() && spec["max_rows"].is_null())
      continue;
    rows.push_back({to_text(table["pending"]), to_text(table["admissions"]),
                    to_text(table["evictions"]), to_text(table["expirations"]),
                    printable(entry.key())});
  }
  return rows.size() > 1 ? "\n" + columns(rows) : "";
}

std::string node_lines(const Json& nodes) {
  std::string lines;
  for (const Json& node : nodes) {
    lines += "node      " + printable(as_string(node["name"]));
    if (nodes.size() > 1) {
      lines += concat(" at ", printable(as_string(node["address"])),
                      as_bool(node["lead"]) ? ", lead" : "");
    }
    if (const Json& problem = node["problem"]; !problem.is_null()) {
      std::string state = as_string(node["state"]);
      for (char& letter : state) letter = static_cast<char>(std::toupper(letter));
      lines += concat(": ", state, ", ", printable(as_string(problem)));
    } else if (nodes.size() > 1) {
      lines += concat(": up, at version ", node["version"]);
    }
    lines += "\n";
  }
  return lines;
}

std::string training_line(const Json& status) {
  const Json& training = status["training"];
  std::string line = as_string(training["mode"]);
  if (line == "sync") {
    line += concat(", ", training["grads_to_wait"], " pushes a round, ", status["waiting_pushes"],
                   " waiting");
  } else if (status["waiting_pushes"] != 0) {
    line += concat(", ", status["waiting_pushes"], " waiting for a round");
  }
  if (!training["max_staleness"].is_null()) {
    line += concat(", max_staleness ", training["max_staleness"]);
  }
  if (as_bool(training["staleness_modulation"])) line += ", staleness_modulation";
  return line;
}

}  // namespace

std::string columns(const std::vector<Row>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (std::size_t i = 0; i + 1 < row.size(); ++i)
      text += fmt::format("{:>{}}  ", row[i], widths[i]);
    text += row.back() + "\n";
  }
  return text;
}

std::string status_report(const std::string& status_json) {
  const Json status = Json::parse(status_json);
  if (status["version"].is_null()) {
    return node_lines(status["nodes"]) +
           "\nno node serves, so the version and the tables are not known\n";
  }
  std::string report = concat(node_lines(status["nodes"]), "version   ", status["version"],
                              "\ntraining  ", training_line(status), "\n");
  report += memory_line(status["nodes"]);
  if (!status["follower"].is_null()) report += follower_lines(status["follower"]);
  if (!status["storage"].is_null()) report += storage_lines(status["storage"]);
  if (const Json& dense = status["dense"]; !dense["shapes"].empty()) {
    report +=
        concat("dense     ", dense["shapes"].size(), " parameters, ", dense["steps"], " steps\n");
  }
  for (const Json& draft : status["drafts"]) {
    report += concat("draft     ", draft["rows"], " rows and ",
                     format_bytes(draft["bytes"].get<std::uint64_t>()), " so far, with id ",
                     draft["id"], ", for ", printable(as_string(draft["name"])), "\n");
  }
  if (status["tables"].empty()) return report + "\nno tables\n";

  std::vector<Row> rows{{"ROWS", "MEMORY", "DIM", "DTYPE", "OPTIMIZER", "SHARDS", "BALANCE",
                         "DEVICES", "STEPS", "TABLE"}};
  for (const auto& entry : status["tables"].items()) {
    const Json& table = entry.value();
    rows.push_back({to_text(table["rows"]), format_bytes(table["bytes"].get<std::uint64_t>()),
                    to_text(table["dim"]), as_string(table["spec"]["dtype"]),
                    as_string(table["spec"]["optimizer"]["kind"]), concat(table["shards"].size()),
                    fmt::format("{:.2f}", table["balance"].get<double>()), devices_of(table),
                    to_text(table["steps"]), printable(entry.key())});
  }
  return report + "\n" + columns(rows) + turnover_table(status["tables"]);
}

}  // namespace embank
