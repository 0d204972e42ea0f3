#include "node/cli/checkpoint_commands.h"

#include <set>

#include "core/model/errors.h"
#include "core/specs/options.h"
#include "core/specs/spec_json.h"
#include "node/cli/progress_line.h"
#include "node/cli/status_report.h"
#include "storage/checkpoint/checkpoint_folder.h"
#include "storage/checkpoint/checkpoint_table.h"
#include "storage/checkpoint/log_ahead.h"

namespace embank {
namespace {

using Lines = std::vector<std::string>;

CheckpointChain open_chain(const std::string& path) {
  const auto files = local_file_system();
  return {files, locate_current_checkpoint(*files, path)};
}

// A full checkpoint's manifest has the count. In a chain, only the ids can tell.
std::uint64_t row_count(const CheckpointChain& chain, const StoredTable& table) {
  return chain.links().size() > 1 ? CheckpointTable(chain, table).size() : table.rows();
}

Json summary_of(const CheckpointInfo& info) {
  Json saved = Json::array();
  for (const SavedTable& table : info.saved_tables) {
    if (!table.name.empty()) saved.push_back(table.name);
  }
  return {{"path", info.path},       {"id", info.id},     {"version", info.version},
          {"created", info.created}, {"full", info.full}, {"automatic", info.automatic},
          {"bytes", info.bytes},     {"tags", info.tags}, {"purpose", name_of(info.purpose)},
          {"saved_tables", saved}};
}

std::string quoted_names(const Json& names) {
  Lines quoted;
  for (const Json& name : names) quoted.push_back(quote(as_string(name)));
  return join(quoted);
}

// All that a folder lists, or nothing if the path is that of one checkpoint.
Json listing_of(ReadableFiles& files, const std::string& path, const Path& located) {
  Json listing = Json::array();
  if (normal_path(path).native().starts_with(located.native())) return listing;
  for (const CheckpointInfo& info : checkpoints_at(files, path)) {
    listing.push_back(summary_of(info));
    listing.back()["abandoned"] = info.abandoned;
  }
  return listing;
}

std::string listing_report(const Json& listing) {
  std::vector<Lines> rows{{"VERSION", "ID", "KIND", "CHECKPOINT"}};
  for (const Json& each : listing) {
    const std::string purpose = as_string(each["purpose"]);
    const std::string kind = purpose != "plain"           ? purpose
                             : as_bool(each["automatic"]) ? "automatic"
                                                          : "requested";
    rows.push_back({to_text(each["version"]), as_string(each["id"]), kind,
                    concat(printable(Path(as_string(each["path"])).filename().string()),
                           as_bool(each["abandoned"]) ? ", abandoned" : "",
                           each["tags"].empty() ? "" : ", tagged " + quoted_names(each["tags"]))});
  }
  return columns(rows);
}

Json description(const CheckpointChain& chain, const CheckpointInfo& info) {
  const Manifest& manifest = chain.newest().manifest;
  Json tables = Json::object();
  for (const StoredTable& table : manifest.tables) {
    tables[table.spec.name] = {{"dim", table.spec.dim},
                               {"rows", row_count(chain, table)},
                               {"steps", table.steps},
                               {"spec", as_json(table.spec)}};
  }
  Json dense = Json::object();
  for (const auto& [name, shape] : manifest.dense.value_or(StoredDense()).parameters)
    dense[name] = shape;
  Json parents = Json::array();
  for (const StoredCheckpoint& link : chain.links()) {
    if (&link != &chain.newest()) parents.push_back(link.directory.string());
  }
  Json all = summary_of(info);
  all.update({{"parents", parents},
              {"tables", tables},
              {"dense", dense},
              {"extra", manifest.extra_names}});
  return all;
}

template <class T>
Bytes raw(const Array<T>& array) {
  return std::as_bytes(std::span(array));
}

// Calls visit(id, a checksum of its row and slots).
template <class Visit>
void for_each_row(CheckpointTable& table, Progress& progress, Visit visit) {
  for (std::uint32_t shard = 0; shard < table.stored().spec.shards; ++shard) {
    std::uint64_t cursor = 0;
    do {
      const Rows rows = table.scan(shard, cursor);
      for (std::size_t i = 0; i < rows.ids.size(); ++i) {
        std::uint64_t sum = checksum(raw(rows.rows).subspan(i * rows.dim * 4, rows.dim * 4));
        for (const Slot& slot : rows.slots) {
          sum = checksum(raw(slot.values).subspan(i * slot.width * 4, slot.width * 4), sum);
        }
        visit(rows.ids[i], sum);
      }
      progress.advance(rows.rows.size_bytes());
    } while (cursor != 0);
  }
}

// Rows are compared by checksum, because the two tables hold them in unrelated orders.
void diff_rows(CheckpointTable one, CheckpointTable other, Progress& progress, Lines& lines) {
  IdIndex index;
  index.reserve(one.size());
  std::vector<std::uint64_t> sums;
  for_each_row(one, progress, [&](Id id, std::uint64_t sum) {
    index.insert(id, static_cast<RowIndex>(sums.size()));
    sums.push_back(sum);
  });
  std::uint64_t added = 0;
  std::uint64_t changed = 0;
  std::optional<Id> example;
  for_each_row(other, progress, [&](Id id, std::uint64_t sum) {
    const RowIndex row_index = index.erase(id);
    if (row_index != kNoRowIndex && sums[row_index] == sum) return;
    ++(row_index == kNoRowIndex ? added : changed);
    example = std::min(id, example.value_or(id));
  });
  if (!example && index.size() == 0) return;
  if (!example) {
    for_each_row(one, progress, [&](Id id, std::uint64_t) {
      if (index.find(id) != kNoRowIndex) example = std::min(id, example.value_or(id));
    });
  }
  lines.push_back(concat("table ", quote(one.stored().spec.name), ": ", changed, " rows differ, ",
                         index.size(), " are only in the first, and ", added, " only in the second",
                         ", such as id ", example.value()));
}

// An id's age and count, which is 0 for a row.
struct IdAge {
  Id id = 0;
  std::uint64_t age = 0;
  std::uint32_t count = 0;
  bool matters = true;

  bool operator==(const IdAge&) const = default;
};

void add_ages(const RowFile& file, const StoredTable& table, std::vector<IdAge>& all) {
  const bool rows_leave = table.spec.ttl_steps || table.spec.max_rows;
  for (const RowFile::Chunk& chunk : file.chunks()) {
    const Array<const Id> ids = file.ids(chunk);
    const Array<const std::uint64_t> steps = file.last_steps(chunk);
    for (std::size_t i = 0; i < steps.size(); ++i) {
      all.push_back({ids[i], table.clock - steps[i], 0, rows_leave});
    }
  }
  for (const RowFile::Chunk& chunk : file.pendings()) {
    const PendingIds pending = file.pending(chunk);
    for (std::size_t i = 0; i < pending.ids.size(); ++i) {
      all.push_back({pending.ids[i], table.clock - pending.since[i], pending.counts[i]});
    }
  }
}

// By id. Newer ones are gathered first, so that they overrule the rest.
std::vector<IdAge> ages_of(const CheckpointChain& chain, const StoredTable& table) {
  std::vector<IdAge> all;
  const auto remove = [&](const Array<const Id>& ids) {
    for (const Id id : ids) all.push_back({.id = id, .matters = false});
  };
  const auto store = [&](const std::vector<ChainReader::ShardFile>& files, bool) {
    for (const ChainReader::ShardFile& file : files) add_ages(file.rows, table, all);
  };
  chain.reader().merge(table, {.newest_first = true, .remove = remove, .store = store});
  std::ranges::stable_sort(all, {}, &IdAge::id);
  all.erase(std::ranges::unique(all, {}, &IdAge::id).begin(), all.end());
  std::erase_if(all, [](const IdAge& each) { return !each.matters; });
  return all;
}

void diff_ages(const std::string& label, const std::vector<IdAge>& one,
               const std::vector<IdAge>& other, Lines& lines) {
  const auto [first, second] = std::ranges::mismatch(one, other);
  if (first == one.end() && second == other.end()) return;
  const Id id = first == one.end()      ? second->id
                : second == other.end() ? first->id
                                        : std::min(first->id, second->id);
  lines.push_back(concat(label, ": the ages or admission counts differ, such as for id ", id));
}

// Calls compare(label, first, second) for each name that both have.
template <class Value, class Compare>
void diff_by_name(const char* what, const std::map<std::string, Value>& one,
                  const std::map<std::string, Value>& other, Lines& lines, Compare compare) {
  for (const auto& [name, value] : one) {
    const std::string label = concat(what, " ", quote(name));
    other.contains(name) ? compare(label, value, other.at(name))
                         : lines.push_back(label + " is only in the first");
  }
  for (const auto& each : other) {
    if (one.contains(each.first)) continue;
    lines.push_back(concat(what, " ", quote(each.first), " is only in the second"));
  }
}

std::map<std::string, const StoredTable*> tables_of(const CheckpointChain& chain) {
  std::map<std::string, const StoredTable*> tables;
  for (const StoredTable& table : chain.newest().manifest.tables) tables[table.spec.name] = &table;
  return tables;
}

std::map<std::string, DenseValues> dense_of(const CheckpointChain& chain) {
  std::map<std::string, DenseValues> parameters;
  for (const DenseValues& each : chain.dense()) parameters[each.name] = each;
  return parameters;
}

void diff_options(const std::string& label, const Json& one, const Json& other, Lines& lines) {
  for (const auto& item : one.items()) {
    const Json second = other.value(item.key(), Json());
    if (item.key() == "shards" || item.key() == "device" || item.value() == second) continue;
    lines.push_back(
        concat(label, ": ", item.key(), " is ", to_text(item.value()), " and ", to_text(second)));
  }
}

Json options_of(const StoredTable& table) {
  Json options = as_json(table.spec);
  options["follows_trainer"] = table.spec.follows_trainer;
  options["steps"] = table.steps;
  return options;
}

}  // namespace

std::string inspect_checkpoint(const std::string& path, bool as_json) {
  const auto files = local_file_system();
  const LocatedCheckpoint located = locate_beside_log(*files, path);
  const CheckpointChain chain(files, located.directory);
  const Version version = chain.newest().manifest.version;
  const Version ahead = located.log_version.value_or(version) - version;
  Json all = description(chain, info_with_tags(*files, chain.newest()));
  all["checkpoints"] = listing_of(*files, path, located.directory);
  all["log_ahead"] = ahead > 0 || located.doubt.empty() ? Json(ahead) : Json();
  if (as_json) return to_text(all, 2) + "\n";
  const std::size_t parents = all["parents"].size();
  std::string report =
      concat("path      ", printable(as_string(all["path"])), "\nversion   ", all["version"],
             "\ncreated   ", printable(as_string(all["created"])),
             as_bool(all["automatic"]) ? ", automatically" : ", on request", "\nkind      ",
             parents == 0 ? "full" : concat("incremental, after ", parents, " earlier"),
             "\nsize      ", format_bytes(all["bytes"].get<std::uint64_t>()), "\n");
  if (ahead > 0) {
    report += concat("log       ", ahead, ahead == 1 ? " version" : " versions",
                     " ahead, at version ", version + ahead, "\n");
  } else if (!located.doubt.empty()) {
    report += concat("log       ", located.doubt, "\n");
  }
  if (!all["tags"].empty()) report += concat("tags      ", quoted_names(all["tags"]), "\n");
  if (!all["saved_tables"].empty()) {
    report += concat("save of   ", quoted_names(all["saved_tables"]), "\n");
  }
  if (!all["dense"].empty()) report += concat("dense     ", all["dense"].size(), " parameters\n");
  for (const Json& name : all["extra"])
    report += concat("extra     ", printable(as_string(name)), "\n");
  if (all["checkpoints"].size() > 1) report += "\n" + listing_report(all["checkpoints"]);
  if (all["tables"].empty()) return report + "\nno tables\n";
  std::vector<Lines> rows{{"ROWS", "DIM", "DTYPE", "OPTIMIZER", "STEPS", "TABLE"}};
  for (const auto& entry : all["tables"].items()) {
    const Json& table = entry.value();
    rows.push_back({to_text(table["rows"]), to_text(table["dim"]),
                    as_string(table["spec"]["dtype"]),
                    as_string(table["spec"]["optimizer"]["kind"]), to_text(table["steps"]),
                    printable(entry.key())});
  }
  return report + "\n" + columns(rows);
}

std::string verify_checkpoints(const std::string& path) {
  check_not_url("the checkpoint's path", path);
  const auto files = local_file_system();
  const Path newest = locate_checkpoint(*files, path);
  std::vector<Path> wanted{newest};
  std::error_code ignored;
  if (std::filesystem::is_directory(path) && !std::filesystem::equivalent(path, newest, ignored)) {
    const CheckpointFolder folder(*files, newest.parent_path());
    if (!folder.problems().empty())
      throw Error(ErrorKind::corrupt_checkpoint, join(folder.problems(), "\n"));
    wanted.clear();
    for (const StoredCheckpoint* each : folder.listed(SIZE_MAX, ListCheckpoints::Abandoned::kept)) {
      wanted.push_back(each->directory);
    }
  }
  std::set<Path> verified;
  std::string report;
  // The newest first, because it brings its parents along.
  for (auto each = wanted.rbegin(); each != wanted.rend(); ++each) {
    if (verified.contains(*each)) continue;
    const CheckpointChain chain(files, *each);
    ProgressLine line("verified");
    Progress progress;
    progress.on_advance = [&, total = chain.bytes()] { line.show(progress.done, total); };
    chain.verify(progress);
    for (auto link = chain.links().rbegin(); link != chain.links().rend(); ++link) {
      if (!verified.insert(link->directory).second) continue;
      report = concat("ok  version ", link->manifest.version, "  ",
                      printable(link->directory.string()), "\n", report);
    }
  }
  return report;
}

Lines diff_checkpoints(const std::string& one, const std::string& other) {
  const CheckpointChain first = open_chain(one);
  const CheckpointChain second = open_chain(other);
  ProgressLine line("compared");
  Progress progress;
  progress.on_advance = [&] { line.show(progress.done, 0); };
  Lines lines;
  diff_by_name("table", tables_of(first), tables_of(second), lines,
               [&](const std::string& label, const StoredTable* a, const StoredTable* b) {
                 diff_options(label, options_of(*a), options_of(*b), lines);
                 diff_rows({first, *a}, {second, *b}, progress, lines);
                 if (!a->spec.has_retention() || !b->spec.has_retention()) return;
                 diff_ages(label, ages_of(first, *a), ages_of(second, *b), lines);
               });
  diff_by_name("dense parameter", dense_of(first), dense_of(second), lines,
               [&](const std::string& label, const DenseValues& a, const DenseValues& b) {
                 if (a.shape != b.shape || !std::ranges::equal(raw(a.values), raw(b.values)) ||
                     !std::ranges::equal(raw(a.slots), raw(b.slots))) {
                   lines.push_back(label + " differs");
                 }
               });
  const auto& [a, b] = std::tie(first.newest().manifest.dense, second.newest().manifest.dense);
  const auto options = [](const StoredDense& dense) {
    return Json{{"optimizer", as_json(dense.optimizer)}, {"steps", dense.steps}};
  };
  if (a && b) diff_options("the dense parameters", options(*a), options(*b), lines);
  diff_by_name("extra", first.extra(), second.extra(), lines,
               [&](const std::string& label, const auto& left, const auto& right) {
                 if (!std::ranges::equal(left, right)) lines.push_back(label + " differs");
               });
  return lines;
}

}  // namespace embank
