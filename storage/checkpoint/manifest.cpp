#include "storage/checkpoint/manifest.h"

#include <set>

#include "core/kernels/hash.h"
#include "core/specs/options.h"
#include "core/specs/spec_json.h"
#include "storage/fs/damage.h"

namespace embank {
namespace {

struct FileFormat {
  const char* name;
  std::uint64_t version;  // What is written. All earlier versions are read too.
};

constexpr FileFormat kManifestFormat{"embank-checkpoint", 2};
constexpr FileFormat kNoteFormat{"embank-history", 2};
constexpr FileFormat kTagsFormat{"embank-tags", 1};
// The text ends with its checksum's digits, and then this.
constexpr std::string_view kEnding = "\"\n}\n";
constexpr std::size_t kDigits = 16;
// Above any version or clock that a store reaches, and far from wrapping around.
constexpr std::uint64_t kLargestCounter = std::uint64_t{3} << 62;

std::string sealed(FileFormat format, const Json& fields) {
  Json all{{"format", format.name}, {"format_version", format.version}};
  all.update(fields);
  all["xxh3"] = to_hex(0);
  std::string text = to_text(all, 1) + "\n";
  const std::size_t digits = text.size() - kEnding.size() - kDigits;
  return text.replace(digits, kDigits, to_hex(checksum(bytes_of(text).first(digits))));
}

Json unsealed(FileFormat format, const Path& file, const std::string& text) {
  Json all = parse_long_json(text);
  expect(all.is_object() && all.value("format", Json()) == format.name, "embank did not write it");
  const Json& version = all.at("format_version");
  if (!version.is_number_unsigned() || version == 0 || version > format.version) {
    throw damaged(file, "has format version ", to_text(version), ", and this release reads up to ",
                  format.version, ": it needs a newer embank");
  }
  const std::size_t digits = text.size() - std::min(text.size(), kEnding.size() + kDigits);
  expect(
      text.substr(digits) == to_hex(checksum(bytes_of(text).first(digits))) + std::string(kEnding),
      "it does not match its checksum");
  return all;
}

// The JSON library's own conversion takes any number, and is undefined for those out of range.
std::uint64_t number_at(const Json& object, const char* key,
                        std::uint64_t most = ~std::uint64_t{0}) {
  return within(key, [&] { return as_count(object.at(key), 0, most); });
}

std::uint64_t counter_at(const Json& object, const char* key) {
  return number_at(object, key, kLargestCounter);
}

std::uint64_t from_hex(const Json& digits) {
  return std::stoull(digits.get<std::string>(), nullptr, 16);
}

std::string plain_name(const Json& name) {
  std::string text = name;
  expect(is_plain_name(text), "it names a file elsewhere");
  return text;
}

template <class Range, class Write>
Json list_of(const Range& items, Write write) {
  Json list = Json::array();
  for (const auto& item : items) list.push_back(write(item));
  return list;
}

template <class Read>
auto read_list(const Json& list, Read read) {
  std::vector<decltype(read(list))> items;
  for (const Json& item : list.get_ref<const Json::array_t&>()) items.push_back(read(item));
  return items;
}

template <class Read>
auto unless_null(const Json& value, Read read) {
  return value.is_null() ? std::nullopt : std::optional(read(value));
}

Json file_json(const FileRecord& file) {
  return {{"name", file.name}, {"size", file.size}, {"xxh3", to_hex(file.checksum)}};
}

FileRecord read_file(const Json& file) {
  FileRecord record;
  record.name = plain_name(file.at("name"));
  record.size = number_at(file, "size");
  record.checksum = from_hex(file.at("xxh3"));
  return record;
}

Json history_json(const History& history) {
  return list_of(history.epochs, [](const Epoch& epoch) {
    Json json{{"epoch", to_hex(epoch.id)}, {"start", epoch.start}, {"restored", epoch.restored}};
    if (epoch.seeded) json["seeded"] = true;
    return json;
  });
}

History read_history(const Json& epochs) {
  return {read_list(epochs, [](const Json& epoch) {
    return Epoch{from_hex(epoch.at("epoch")), counter_at(epoch, "start"), epoch.at("restored"),
                 epoch.value("seeded", false)};
  })};
}

// The runs are one string, because indented JSON would give each number a line.
Json steps_json(const StepHistory& steps) {
  std::vector<std::string> runs;
  for (const StepHistory::Run& run : steps.runs()) {
    runs.push_back(concat(run.first, "+", run.stride, "x", run.count));
  }
  return {{"forgotten", steps.forgotten()}, {"versions", join(runs, " ")}};
}

StepHistory read_steps(const Json& steps, Version version) {
  std::vector<StepHistory::Run> runs;
  std::istringstream text(steps.at("versions").get<std::string>());
  char sign = 0;
  for (StepHistory::Run run; text >> run.first >> sign >> run.stride >> sign >> run.count;) {
    const bool follows = runs.empty() || runs.back().last() < run.first;
    const bool rises = run.count == 1 || (run.count > 1 && run.stride > 0 &&
                                          run.count - 1 <= (~Version{0} - run.first) / run.stride);
    expect(follows && rises && run.last() <= version, "its steps are not in the order of versions");
    runs.push_back(run);
  }
  return {runs, counter_at(steps, "forgotten")};
}

Json table_json(const StoredTable& table) {
  return {{"name", table.spec.name},
          {"id", table.id},
          {"origin", table.origin},
          {"spec", as_json(table.spec)},
          {"shards_asked", table.shards_asked},
          {"steps", table.steps},
          {"clock", table.clock},
          {"changed_at", table.changed_at},
          {"mark", to_hex(table.mark)},
          {"provenance", table.provenance},
          {"recent_steps", steps_json(table.recent_steps)},
          {"shards", list_of(table.shards, [](const StoredShard& shard) {
             return Json{{"partitions", {shard.first_partition, shard.end_partition}},
                         {"rows", shard.rows},
                         {"pending", shard.pending},
                         {"removed", shard.removed},
                         {"files", list_of(shard.files, file_json)}};
           })}};
}

Json draft_json(const StoredTable& draft) {
  Json all = table_json(draft);
  all["key"] = to_hex(draft.draft_key);
  return all;
}

StoredShard read_shard(const Json& from) {
  StoredShard shard;
  shard.first_partition = as_count(from.at("partitions").at(0), 0, kPartitions);
  shard.end_partition = as_count(from.at("partitions").at(1), 0, kPartitions);
  shard.files = read_list(from.at("files"), read_file);
  // Memory is reserved by these counts before the rows are read, so the files' sizes bound them.
  std::uint64_t most_ids = 0;
  for (const FileRecord& file : shard.files) most_ids += file.size / sizeof(Id);
  shard.rows = number_at(from, "rows", most_ids);
  if (from.contains("pending")) shard.pending = number_at(from, "pending", most_ids);
  shard.removed = number_at(from, "removed", most_ids);
  return shard;
}

StoredTable read_table(const Json& from, const Manifest& manifest, bool is_first_format) {
  const Version version = manifest.version;
  StoredTable table;
  table.id = counter_at(from, "id");
  table.spec = spec_from_json(from.at("name"), from.at("spec"));
  table.shards_asked = from.at("shards_asked");
  table.steps = counter_at(from, "steps");
  if (is_first_format) {
    table.clock = table.steps;
    if (from.contains("steps_rewound"))
      table.clock += number_at(from, "steps_rewound", kLargestCounter - table.steps);
    table.origin = table.id;
    table.changed_at = version;
  } else {
    table.clock = counter_at(from, "clock");
    table.origin = number_at(from, "origin", table.id);
    table.changed_at = number_at(from, "changed_at", version);
  }
  if (from.contains("key")) table.draft_key = from_hex(from.at("key"));
  table.recent_steps = read_steps(from.at("recent_steps"), version);
  std::uint32_t covered = 0;
  for (const Json& each : from.at("shards")) {
    const StoredShard& shard = table.shards.emplace_back(read_shard(each));
    expect(shard.first_partition == covered && covered < shard.end_partition,
           "a table's shards do not follow one another");
    covered = shard.end_partition;
  }
  expect(covered == kPartitions && table.spec.shards, "a table's shards do not cover it");
  table.provenance = from.value("provenance", "");
  if (from.contains("mark")) {
    table.mark = from_hex(from.at("mark"));
  } else {
    const bool is_untouched = table.steps == 0 && table.rows() == 0 && !manifest.parent;
    table.mark = is_untouched ? initial_mark(table.spec) : mark_after(manifest.id, table.id);
  }
  return table;
}

Json dense_json(const StoredDense& dense) {
  return {{"optimizer", as_json(dense.optimizer)},
          {"steps", dense.steps},
          {"recent_steps", steps_json(dense.recent_steps)},
          {"changed_at", dense.changed_at},
          {"parameters", list_of(dense.parameters,
                                 [](const DenseShape& each) {
                                   return Json{{"name", each.name}, {"shape", each.shape}};
                                 })},
          {"files", list_of(dense.files, file_json)},
          {"imported", dense.imported}};
}

StoredDense read_dense(const Json& from, Version version) {
  StoredDense dense;
  dense.optimizer = optimizer_from_json(from.at("optimizer"));
  dense.steps = counter_at(from, "steps");
  dense.recent_steps = read_steps(from.at("recent_steps"), version);
  dense.changed_at = number_at(from, "changed_at", version);
  dense.imported = from.value("imported", false);
  for (const Json& each : from.at("parameters")) {
    DenseShape& parameter = dense.parameters.emplace_back();
    parameter.name = each.at("name");
    parameter.shape = read_list(each.at("shape"), as_natural);
    element_count(parameter.name, parameter.shape);
  }
  dense.files = read_list(from.at("files"), read_file);
  return dense;
}

Json client_json(const StoredClient& client) {
  Json open = Json::object();
  for (const auto& [sequence, version] : client.open) {
    open[concat(sequence)] = or_null(version);
  }
  return {{"id", to_hex(client.id)}, {"newest", client.newest}, {"open", open}};
}

StoredClient read_client(const Json& from) {
  StoredClient client;
  client.id = from_hex(from.at("id"));
  client.newest = number_at(from, "newest");
  for (const auto& item : from.at("open").items()) {
    client.open[std::stoull(item.key())] = unless_null(item.value(), as_natural);
  }
  return client;
}

const std::vector<std::string> kPurposes{"plain", "save", "backup", "undo"};

Json saved_tables_json(const std::vector<SavedTable>& tables) {
  return list_of(tables, [](const SavedTable& table) {
    return Json{{"name", table.name}, {"origin", table.origin}, {"trained", table.trained}};
  });
}

std::vector<SavedTable> read_saved_tables(const Json& tables) {
  return read_list(tables, [](const Json& from) {
    SavedTable table;
    table.origin = counter_at(from, "origin");
    table.name = from.at("name");
    table.trained = from.at("trained");
    return table;
  });
}

Json branch_json(const AbandonedBranch& branch) {
  return {{"last", to_hex(branch.last)}, {"disposable", list_of(branch.disposable, to_hex)}};
}

AbandonedBranch read_branch(const Json& from) {
  return {from_hex(from.at("last")), read_list(from.at("disposable"), from_hex)};
}

}  // namespace

const std::string& name_of(CheckpointPurpose purpose) {
  return kPurposes.at(static_cast<std::size_t>(purpose));
}

bool is_plain_name(const std::string& name) {
  return !name.empty() && name[0] != '.' && name.find_first_of({"/\0", 2}) == std::string::npos;
}

TableInfo StoredTable::info() const {
  return {.id = id,
          .spec = spec,
          .steps = steps,
          .origin = origin,
          .mark = mark,
          .provenance = provenance};
}

std::uint64_t StoredTable::rows() const {
  std::uint64_t count = 0;
  for (const StoredShard& shard : shards) count += shard.rows;
  return count;
}

std::vector<FileRecord> StoredTable::files() const {
  std::vector<FileRecord> all;
  for (const StoredShard& shard : shards) std::ranges::copy(shard.files, std::back_inserter(all));
  return all;
}

const StoredTable* Manifest::find_table(TableId table) const {
  const auto found = table_positions.find(table);
  return found != table_positions.end() ? &table_at(found->second) : nullptr;
}

Contents Manifest::contents() const {
  Contents all = dense ? Contents{{}, dense->parameters, dense->steps} : Contents();
  for (const StoredTable& table : tables) all.tables.push_back(table.spec.name);
  return all;
}

std::vector<SavedTable> Manifest::tables_of_save() const {
  if (saved_tables) return *saved_tables;
  std::vector<SavedTable> all;
  if (purpose != CheckpointPurpose::save) return all;
  for (const StoredTable& table : tables) {
    all.push_back({table.origin, table.spec.name, table.steps > 0});
  }
  if (dense) all.push_back({0, "", dense->steps > 0});
  return all;
}

std::vector<FileRecord> Manifest::files() const {
  std::vector<FileRecord> all;
  for (std::size_t i = 0; i < table_count(); ++i)
    std::ranges::move(table_at(i).files(), std::back_inserter(all));
  if (dense) all.insert(all.end(), dense->files.begin(), dense->files.end());
  if (extra_file) all.push_back(*extra_file);
  return all;
}

Labels Manifest::labels() const {
  return {
      {"store", to_hex(store)}, {"epoch", to_hex(history.current())}, {"version", concat(version)}};
}

std::string to_file_text(const Manifest& manifest) {
  const auto parent_json = [](const Manifest::Parent& parent) {
    return Json{{"id", to_hex(parent.id)}, {"directory", parent.directory}};
  };
  return sealed(
      kManifestFormat,
      {{"id", to_hex(manifest.id)},
       {"serial", manifest.serial},
       {"store", to_hex(manifest.store)},
       {"version", manifest.version},
       {"created", manifest.created},
       {"automatic", manifest.automatic},
       {"purpose", name_of(manifest.purpose)},
       {"saved_tables", or_null(manifest.saved_tables, saved_tables_json)},
       {"parent", or_null(manifest.parent, parent_json)},
       {"tables", list_of(manifest.tables, table_json)},
       {"drafts", list_of(manifest.drafts, draft_json)},
       {"dense", or_null(manifest.dense, dense_json)},
       {"extra",
        {{"names", manifest.extra_names}, {"file", or_null(manifest.extra_file, file_json)}}},
       {"history", history_json(manifest.history)},
       {"log_segment", manifest.log_segment},
       {"last_table_id", manifest.last_table_id},
       {"clients", list_of(manifest.clients, client_json)},
       {"forgot_clients", manifest.forgot_clients}});
}

Manifest parse_manifest(const Path& file, const std::string& text) {
  return reading(file, [&] {
    const Json from = unsealed(kManifestFormat, file, text);
    Manifest manifest;
    manifest.id = from_hex(from.at("id"));
    manifest.serial = counter_at(from, "serial");
    manifest.store = from_hex(from.at("store"));
    manifest.version = counter_at(from, "version");
    manifest.created = from.at("created");
    manifest.automatic = from.at("automatic");
    manifest.parent = unless_null(from.at("parent"), [](const Json& parent) {
      return Manifest::Parent{from_hex(parent.at("id")), plain_name(parent.at("directory"))};
    });
    const bool is_first_format = from.at("format_version") == 1;
    const auto table_from = [&](const Json& table) {
      return read_table(table, manifest, is_first_format);
    };
    manifest.tables = read_list(from.at("tables"), table_from);
    if (!is_first_format) manifest.drafts = read_list(from.at("drafts"), table_from);
    manifest.dense = unless_null(
        from.at("dense"), [&](const Json& dense) { return read_dense(dense, manifest.version); });
    manifest.extra_names = from.at("extra").at("names").get<std::vector<std::string>>();
    manifest.extra_file = unless_null(from.at("extra").at("file"), read_file);
    if (!is_first_format) {
      manifest.purpose = static_cast<CheckpointPurpose>(as_choice(from.at("purpose"), kPurposes));
      manifest.saved_tables = unless_null(from.at("saved_tables"), read_saved_tables);
    } else if (has_name(manifest.extra_names, kTorchState)) {
      manifest.purpose = CheckpointPurpose::save;
    }
    manifest.history = read_history(from.at("history"));
    manifest.log_segment = counter_at(from, "log_segment");
    manifest.last_table_id = counter_at(from, "last_table_id");
    manifest.clients = read_list(from.at("clients"), read_client);
    manifest.forgot_clients = from.at("forgot_clients");

    expect(!manifest.history.epochs.empty(), "it has no epoch");
    expect(manifest.extra_names.empty() || manifest.extra_file, "its extra has no file");
    std::set<std::string> names;
    for (std::size_t i = 0; i < manifest.table_count(); ++i) {
      const StoredTable& table = manifest.table_at(i);
      expect(table.id - 1 < manifest.last_table_id &&
                 manifest.table_positions.emplace(table.id, i).second &&
                 (i >= manifest.tables.size() || names.insert(table.spec.name).second),
             "its tables' ids or names clash");
    }
    return manifest;
  });
}

std::string to_file_text(const RestoreNote& note) {
  return sealed(kNoteFormat, {{"checkpoint", or_null(note.checkpoint, to_hex)},
                              {"last_serial", note.last_serial},
                              {"history", history_json(note.history)},
                              {"log_segment", note.log_segment},
                              {"abandoned", list_of(note.abandoned, branch_json)}});
}

RestoreNote parse_restore_note(const Path& file, const std::string& text) {
  return reading(file, [&] {
    const Json from = unsealed(kNoteFormat, file, text);
    RestoreNote note;
    note.checkpoint = unless_null(from.at("checkpoint"), from_hex);
    note.last_serial = counter_at(from, "last_serial");
    note.history = read_history(from.at("history"));
    note.log_segment = counter_at(from, "log_segment");
    if (from.at("format_version") != 1)
      note.abandoned = read_list(from.at("abandoned"), read_branch);
    return note;
  });
}

std::string to_file_text(const Tags& tags) {
  Json ids = Json::object();
  for (const auto& [tag, id] : tags) ids[tag] = to_hex(id);
  return sealed(kTagsFormat, {{"tags", ids}});
}

Tags parse_tags(const Path& file, const std::string& text) {
  return reading(file, [&] {
    const Json from = unsealed(kTagsFormat, file, text);
    Tags tags;
    for (const auto& [tag, id] : from.at("tags").get_ref<const Json::object_t&>()) {
      tags[tag] = from_hex(id);
    }
    return tags;
  });
}

}  // namespace embank
