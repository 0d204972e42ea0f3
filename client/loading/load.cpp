// Store::load. Each table of the checkpoint is copied into a draft, and one change publishes all.
#include <set>

#include "client/draft.h"
#include "client/loading/table_stream.h"
#include "client/routing/node_calls.h"
#include "core/model/spec_changes.h"
#include "core/model/spec_rules.h"

namespace embank {
namespace {

// Enough to give many shards work, and too little to keep a trainer's push waiting for long.
constexpr std::uint64_t kBytesPerAssign = std::uint64_t{8} << 20;

struct TableCopy {
  const StoredTable* source = nullptr;
  TableSpec spec;  // Of the draft.
  bool merges = false;
};

std::vector<std::pair<const StoredTable*, std::string>> chosen_tables(const Manifest& manifest,
                                                                      const LoadOptions& options) {
  std::vector<std::pair<const StoredTable*, std::string>> chosen;
  std::map<std::string_view, const StoredTable*> by_name;
  for (const StoredTable& table : manifest.tables) {
    by_name[table.spec.name] = &table;
    if (!options.tables) chosen.emplace_back(&table, table.spec.name);
  }
  if (!options.tables) return chosen;
  std::set<std::string_view> taken;
  for (const auto& [name, new_name] : *options.tables) {
    const auto found = by_name.find(name);
    if (found == by_name.end())
      throw Error(ErrorKind::not_found, concat("table ", quote(name), " is not in the checkpoint"));
    check_name("table", new_name);
    if (!taken.insert(new_name).second)
      throw table_error(new_name, "two tables cannot both be loaded under this name");
    chosen.emplace_back(found->second, new_name);
  }
  return chosen;
}

// Throws unless the rows, and the slots if they are wanted, mean the same in the existing table.
// Its limits may differ, since the copy itself shows whether the rows keep them.
void check_mergeable(const TableSpec& source, const TableSpec& existing, bool with_slots) {
  if (existing.imported && !source.imported) {
    throw table_error(existing.name, "it was imported: give it an optimizer with create_table ",
                      "before loading into it, or pass replace");
  }
  TableSpec wanted = existing;
  wanted.dim = source.dim;
  wanted.dtype = source.dtype;
  wanted.combiner = source.combiner;
  if (with_slots) wanted.optimizer = source.optimizer;
  const auto conflict =
      source.imported ? import_conflict(source, existing) : spec_conflict(existing, wanted);
  if (!conflict) return;
  throw table_error(existing.name, "it exists with another spec: ",
                    source.imported ? "the imported table's " : "its ", *conflict,
                    ". Alter it, load under another name, or pass replace");
}

TableCopy plan_copy(const StoredTable& source, const std::string& name, const TableSpec* existing,
                    const LoadOptions& options, std::vector<std::string>* warnings) {
  TableSpec spec = source.spec;
  spec.name = name;
  // An import's optimizer only says what its slots mean.
  if (spec.imported && !options.slots) spec.optimizer = {};
  if (existing == nullptr || options.replace) {
    // The checkpoint may come from another machine, so its layout means nothing here.
    spec.shards = existing != nullptr ? existing->shards : std::nullopt;
    spec.device = existing != nullptr ? existing->device : "auto";
    return {&source, std::move(spec)};
  }
  check_mergeable(spec, *existing, options.slots);
  if (warnings != nullptr && !spec.imported) {
    for (std::string& warning : kept_differences(*existing, CreateTable{spec}))
      warnings->push_back(std::move(warning));
  }
  return {&source, *existing, true};
}

Description describe_store(ClientState& client, bool usage) {
  return client.run([&](const CallContext& context) {
    return client.session().call(Describe{.everything = true, .usage = usage}, context);
  });
}

// The step count comes first, so that no row ages while the others arrive. Lowering it leaves the
// clock where it is, which is how the draft gets a clock that is ahead of its steps.
void set_steps(DraftState& draft, std::uint64_t clock, std::uint64_t steps) {
  const TablePart no_rows{draft.table().ref()};
  if (clock > steps) draft.commit({AssignRows{{no_rows}, clock}});
  if (clock > 0) draft.commit({AssignRows{{no_rows}, steps}});
}

// Sends each batch on another thread while this one reads the next. Gives the number of ids.
std::uint64_t send_all(TableStream& stream, DraftState& draft, Session& session) {
  const std::uint64_t most_bytes = std::min(kBytesPerAssign, session.settings().max_push_bytes);
  ThreadPool threads;
  std::uint64_t ids = 0;
  for (std::vector<TablePart> next = stream.next(most_bytes); !next.empty();) {
    for (const TablePart& part : next) ids += part.ids.size();
    Change assign{AssignRows{std::exchange(next, {})}};
    const Deadline deadline = session.deadline();
    fan_out(threads, 2, {{}, deadline}, [&](std::size_t leg, const CallContext& context) {
      if (leg == 0) {
        next = stream.next(most_bytes);
      } else {
        draft.commit(std::move(assign), context.deadline);
      }
    });
    deadline.check_interrupt();
  }
  return ids;
}

// An import has no cap of its own, and is cut to that of the table. A trained table whose rows
// were within its cap is not.
void check_nothing_evicted(ClientState& client, const TableCopy& copy, TableId draft,
                           std::uint64_t sent) {
  if (!copy.merges || !copy.spec.max_rows || copy.source->spec.imported) return;
  for (const TableInfo& each : describe_store(client, true).drafts) {
    const std::uint64_t kept = total_usage(each).rows;
    if (each.id != draft || kept == sent) continue;
    throw table_error(copy.spec.name, "its max_rows of ", *copy.spec.max_rows, " would evict ",
                      sent - kept, " of the ", sent, " rows that are loaded: alter it first");
  }
}

}  // namespace

Version Store::load(const Checkpoint& checkpoint, const LoadOptions& options,
                    std::vector<std::string>* warnings) const {
  const CheckpointChain& chain = checkpoint.chain();
  const Description before = describe_store(*client_, false);
  std::map<std::string_view, const TableSpec*> existing;
  for (const TableInfo& table : before.tables) existing[table.spec.name] = &table.spec;
  std::vector<TableCopy> copies;
  for (const auto& [source, name] : chosen_tables(chain.newest().manifest, options))
    copies.push_back(plan_copy(*source, name, existing[name], options, warnings));
  if (copies.empty()) return before.stamp.version;

  std::vector<Draft> drafts;
  try {
    for (const TableCopy& copy : copies) {
      DraftState& draft = drafts.emplace_back(create_draft(copy.spec)).state();
      const StoredTable& source = *copy.source;
      const bool with_ages = options.slots && !copy.merges && copy.spec.has_retention();
      if (options.slots) set_steps(draft, with_ages ? source.clock : source.steps, source.steps);
      TableStream stream(chain, source, {options.slots, with_ages}, draft.table().ref());
      const std::uint64_t sent = send_all(stream, draft, client_->session());
      check_nothing_evicted(*client_, copy, draft.table().id, sent);
    }
  } catch (const UnknownOutcome& error) {
    // Whatever became of a change to a draft, no table has changed.
    throw Error(error);
  }
  std::vector<DraftToPublish> all;
  all.reserve(drafts.size());
  for (const Draft& draft : drafts)
    all.push_back({&draft, options.replace ? IfTaken::replace : IfTaken::merge, !options.slots});
  return publish(all);
}

}  // namespace embank
