#include <sys/resource.h>
#include <unistd.h>

#include <charconv>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "core/model/errors.h"
#include "node/http/reports.h"

namespace embank {
namespace {

// Formats a number as Prometheus's own clients do, because queries select a bucket by that text.
std::string shortest_decimal(double value) {
  std::array<char, 32> digits{};
  const auto format = value < 1e-4 || value >= 1e21 ? std::chars_format::general  //
                                                    : std::chars_format::fixed;
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value, format).ptr};
}

// Writes Prometheus's text format: each family, and then its samples.
class Exposition {
 public:
  using Text = std::string_view;
  struct Label {
    Text name;
    Text value;  // Any UTF-8.
  };
  using Labels = std::initializer_list<Label>;

  // Each of these begins a family, to which the samples that follow belong.
  Exposition& counter(Text name, Text help) { return family("counter", name, help); }
  Exposition& gauge(Text name, Text help) { return family("gauge", name, help); }
  Exposition& histogram(Text name, Text help) { return family("histogram", name, help); }

  void sample(std::uint64_t value, Labels labels = {}) { line("", labels, std::to_string(value)); }
  void sample(double value, Labels labels = {}) { line("", labels, shortest_decimal(value)); }
  void flag(bool value, Labels labels = {}) { sample(std::uint64_t{value}, labels); }

  template <const auto& Bounds>
  void buckets(const Histogram<Bounds>& histogram, Labels labels = {}) {
    std::uint64_t total = 0;
    for (std::size_t i = 0; i <= Bounds.size(); ++i) {
      const std::string bound = i < Bounds.size() ? shortest_decimal(Bounds[i]) : "+Inf";
      std::vector<Label> with_bound(labels);
      with_bound.push_back({"le", bound});
      total += histogram.counts[i].get();
      line("_bucket", with_bound, std::to_string(total));
    }
    line("_sum", labels, shortest_decimal(histogram.sum.get()));
    line("_count", labels, std::to_string(total));
  }

  std::string finish() { return std::move(text_); }

 private:
  Exposition& family(Text type, Text name, Text help) {
    family_ = name;
    text_ += concat("# HELP ", name, " ", help, "\n# TYPE ", name, " ", type, "\n");
    return *this;
  }

  void line(Text suffix, std::span<const Label> labels, Text value) {
    text_.append(family_).append(suffix);
    for (const Label& label : labels) {
      text_.append(&label == labels.data() ? "{" : ",").append(label.name).append("=\"");
      for (const char byte : label.value) {
        if (byte == '\\' || byte == '"' || byte == '\n') text_ += '\\';
        text_ += byte == '\n' ? 'n' : byte;
      }
      text_ += '"';
    }
    text_.append(labels.empty() ? " " : "} ").append(value).append("\n");
  }

  std::string text_;
  std::string family_;
};

void expose_process_memory(Exposition& out) {
  std::uint64_t virtual_pages = 0;
  std::uint64_t resident_pages = 0;
  if (!(std::ifstream("/proc/self/statm") >> virtual_pages >> resident_pages)) return;
  const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  out.gauge("process_resident_memory_bytes", "Resident memory.").sample(resident_pages * page);
  out.gauge("process_virtual_memory_bytes", "Address space in use.").sample(virtual_pages * page);
}

void expose_descriptors(Exposition& out) {
  std::error_code error;
  std::uint64_t open = 0;
  std::filesystem::directory_iterator entry("/proc/self/fd", error);
  for (; !error && entry != end(entry); entry.increment(error)) ++open;
  // One of the descriptors is the listing's own.
  if (!error) out.gauge("process_open_fds", "Open file descriptors.").sample(open - 1);
  if (rlimit limit{}; getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    out.gauge("process_max_fds", "The limit on open file descriptors.")
        .sample(std::uint64_t{limit.rlim_cur});
  }
}

// Uses the names of Prometheus's own clients. What /proc does not tell is left out.
void expose_process(Exposition& out, double start_time) {
  out.counter("process_cpu_seconds_total", "User and system CPU time.")
      .sample(static_cast<double>(std::clock()) / CLOCKS_PER_SEC);
  out.gauge("process_start_time_seconds", "When the process started, in Unix time.")
      .sample(start_time);
  expose_process_memory(out);
  expose_descriptors(out);
}

void expose_calls(Exposition& out, const Traffic& traffic) {
  const auto each_method = [&](const auto& write) {
    for (std::size_t i = 0; i < traffic.calls.size(); ++i) {
      write(traffic.calls[i], Exposition::Label{"method", Traffic::kMethodNames[i]});
    }
  };
  out.counter("embank_calls_total", "Calls that this node answered, with or without an error.");
  each_method([&](const Traffic::Calls& calls, Exposition::Label method) {
    const auto counts = calls.seconds.snapshot();
    out.sample(std::reduce(counts.begin(), counts.end()), {method});
  });
  out.counter("embank_call_errors_total", "Calls that this node answered with an error.");
  each_method([&](const Traffic::Calls& calls, Exposition::Label method) {
    out.sample(calls.errors.get(), {method});
  });
  out.counter("embank_ids_total", "Ids in the calls that succeeded.");
  each_method([&](const Traffic::Calls& calls, Exposition::Label method) {
    out.sample(calls.ids.get(), {method});
  });
  out.histogram("embank_call_duration_seconds", "From a request's arrival to its reply.");
  each_method([&](const Traffic::Calls& calls, Exposition::Label method) {
    out.buckets(calls.seconds, {method});
  });
}

void expose_traffic(Exposition& out, const Traffic& traffic) {
  expose_calls(out, traffic);
  out.histogram("embank_push_staleness_steps",
                "Steps between a committed push and the pull that it was based on.")
      .buckets(traffic.staleness);
  out.counter("embank_refusals_total",
              "Calls that were refused, and connections that were closed.");
  for (std::size_t i = 0; i < traffic.refusals.size(); ++i) {
    out.sample(traffic.refusals[i].get(), {{"reason", Traffic::kRefusalNames[i]}});
  }
  out.counter("embank_received_bytes_total", "Bytes from clients.")
      .sample(traffic.bytes_received.get());
  out.counter("embank_sent_bytes_total", "Bytes to clients.").sample(traffic.bytes_sent.get());
  out.gauge("embank_connections", "Open connections of clients.").sample(traffic.connections.get());
  out.gauge("embank_shared_memory_connections", "Those of them that use shared memory.")
      .sample(traffic.shared_memory_connections.get());
  out.gauge("embank_calls_in_progress", "Calls that have arrived and are not yet answered.")
      .sample(traffic.calls_in_progress.get());
  out.gauge("embank_in_flight_bytes", "Bytes that are held for calls in progress.")
      .sample(traffic.bytes_in_flight.get());
}

void expose_tables(Exposition& out, const std::vector<TableInfo>& tables) {
  out.gauge("embank_tables", "Tables in the store.").sample(std::uint64_t{tables.size()});
  const auto each_table = [&](const auto& value_of) {
    for (const TableInfo& table : tables) out.sample(value_of(table), {{"table", table.spec.name}});
  };
  out.gauge("embank_table_rows", "Rows of a table on this node.");
  each_table([](const TableInfo& table) { return total_usage(table).rows; });
  out.gauge("embank_table_bytes", "Memory of a table on this node, on the host or on GPUs.");
  each_table([](const TableInfo& table) { return total_usage(table).bytes; });
  out.gauge("embank_table_steps", "Steps applied to a table. Every node has the whole count.");
  each_table([](const TableInfo& table) { return table.steps; });

  // Tables without retention would only add series that are always 0.
  const auto each_with_retention = [&](const auto& value_of) {
    for (const TableInfo& table : tables) {
      if (!table.spec.has_retention()) continue;
      out.sample(value_of(total_usage(table)), {{"table", table.spec.name}});
    }
  };
  out.gauge("embank_table_pending_ids", "Ids on this node that are counted but not yet admitted.");
  each_with_retention([](const ShardUsage& usage) { return usage.pending; });
  out.counter("embank_table_admissions_total", "Ids that got a row on this node.");
  each_with_retention([](const ShardUsage& usage) { return usage.turnover.admissions; });
  out.counter("embank_table_evictions_total", "Rows that max_rows removed from this node.");
  each_with_retention([](const ShardUsage& usage) { return usage.turnover.evictions; });
  out.counter("embank_table_expirations_total", "Rows that ttl_steps removed from this node.");
  each_with_retention([](const ShardUsage& usage) { return usage.turnover.expirations; });
}

void expose_storage(Exposition& out, const StorageStatus& storage, bool leads) {
  out.gauge("embank_log_bytes", "This node's log since the last checkpoint.")
      .sample(storage.log_bytes);
  if (!leads) return;
  if (storage.checkpoint_version) {
    out.gauge("embank_checkpoint_version", "The version of the newest checkpoint.")
        .sample(*storage.checkpoint_version);
  }
  if (storage.checkpoint_age_seconds) {
    out.gauge("embank_checkpoint_age_seconds", "The age of the newest checkpoint.")
        .sample(*storage.checkpoint_age_seconds);
  }
  out.gauge("embank_checkpoint_running", "1 while a checkpoint is written.")
      .flag(storage.checkpoint_running);
  out.gauge("embank_checkpoint_failed", "1 if the latest checkpoint failed.")
      .flag(!storage.checkpoint_error.empty());
}

void expose_follower(Exposition& out, const FollowerStatus& follower) {
  out.gauge("embank_follower_lag_seconds", "How long it has known of a newer checkpoint, or 0.")
      .sample(follower.lag_seconds);
  out.gauge("embank_follower_age_seconds", "The age of the checkpoint that it serves.")
      .sample(follower.age_seconds);
  out.gauge("embank_follower_newest_version", "The version of the newest checkpoint it has seen.")
      .sample(follower.newest_version);
  out.gauge("embank_follower_stuck", "1 if a problem keeps it from catching up.")
      .flag(!follower.problem.empty());
}

void expose_members(Exposition& out, const std::vector<NodeStatus>& nodes,
                    const StoreSettings& settings) {
  out.gauge("embank_node_up", "1 if the lead counts that node as up.");
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    out.flag(nodes[i].state == NodeStatus::State::up,
             {{"node", settings.cluster.nodes().at(i).name}});
  }
}

void expose_store(Exposition& out, const Description& store, const StoreSettings& settings) {
  out.gauge("embank_version", "The newest version that this node has.").sample(store.stamp.version);
  out.gauge("embank_waiting_pushes", "Pushes that wait for their round.")
      .sample(store.waiting_pushes);
  out.gauge("embank_memory_used_bytes", "Host memory that counts towards this node's limit.")
      .sample(store.memory.used);
  if (has_limit(store.memory)) {
    out.gauge("embank_memory_limit_bytes", "This node's limit on memory for tables.")
        .sample(store.memory.limit);
  }
  if (!store.nodes.empty()) expose_members(out, store.nodes, settings);
  if (store.storage) expose_storage(out, *store.storage, settings.leads());
  if (store.follower) expose_follower(out, *store.follower);
  expose_tables(out, store.tables);
  std::uint64_t draft_bytes = 0;
  for (const TableInfo& draft : store.drafts) draft_bytes += total_usage(draft).bytes;
  out.gauge("embank_draft_bytes", "Memory of the tables on this node that are still being loaded.")
      .sample(draft_bytes);
}

}  // namespace

std::string metrics_text(const HttpParts& node, double start_time) {
  std::optional<Description> store;
  failure_of([&] { store = node.source.own_shards(); });

  Exposition out;
  out.gauge("embank_build_info", "Always 1. The labels give the release and the node's name.")
      .flag(true, {{"version", EMBANK_VERSION}, {"name", node.settings.node_name}});
  out.gauge("embank_ready", "1 if this node serves.").flag(store && store->problem.empty());
  if (node.certificate_expires) {
    out.gauge("embank_certificate_expiry_timestamp_seconds",
              "When the certificate that this node shows expires, in Unix time.")
        .sample(static_cast<std::uint64_t>(node.certificate_expires->time_since_epoch().count()));
  }
  expose_process(out, start_time);
  expose_traffic(out, node.traffic);
  if (store) expose_store(out, *store, node.settings);
  return out.finish();
}

}  // namespace embank
