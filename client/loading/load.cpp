// Store::load. Each table of the checkpoint is copied into a draft, and one change publishes all.
#include <set>

#include "client/draft.h"
#include "client/loading/table_stream.h"
#include "client/routing/node_calls.h"
#include "core/kernels/row_format.h"
#include "core/specs/spec_changes.h"
#include "core/specs/spec_json.h"
#include "core/specs/spec_rules.h"
#include "core/training/adoption.h"
#include "storage/retention/eviction_queue.h"

namespace embank {
namespace {

// Enough to give many shards work, and too little to keep a trainer's push waiting for long.
constexpr std::uint64_t kBytesPerAssign = std::uint64_t{8} << 20;

struct TableCopy {
  const StoredTable* source = nullptr;
  TableSpec spec;  // Of the draft.
  bool merges = false;
  bool takes_steps = false;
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
  TableSpec wanted = with_records_of(source, existing);
  if (with_slots) wanted.combiner = source.combiner;
  // A following table's other options come with each push, so only its slots must agree.
  const bool slots_fit =
      existing.follows_trainer &&
      count_kept_slots(source.optimizer, existing.optimizer) ==
          slot_names(source.optimizer).size() &&
      (source.follows_trainer || source.optimizer.kind == existing.optimizer.kind);
  if (!with_slots || slots_fit) wanted.optimizer = existing.optimizer;
  const auto conflict =
      source.imported ? import_conflict(source, existing) : spec_conflict(existing, wanted);
  if (!conflict) return;
  throw table_error(existing.name, "it exists with another spec: ",
                    source.imported ? "the imported table's " : "its ", *conflict,
                    ". Alter it, load under another name, or pass replace");
}

TableCopy plan_copy(const StoredTable& source, const std::string& name, const TableInfo* table,
                    const LoadOptions& options, std::vector<std::string>* warnings) {
  const TableSpec* const existing = table != nullptr ? &table->spec : nullptr;
  TableSpec spec = source.spec;
  spec.name = name;
  // The optimizer of an import, or of any table that follows, only says what its slots mean.
  if (spec.follows_trainer && !options.slots) spec.optimizer = {};
  if (existing == nullptr || options.replace) {
    // The checkpoint may come from another machine, so its layout means nothing here.
    spec.shards = existing != nullptr ? existing->shards : std::nullopt;
    spec.device = existing != nullptr ? existing->device : "auto";
    return {&source, std::move(spec), false, options.slots};
  }
  TableSpec target = *existing;
  // The merge gives the table this optimizer too.
  if (options.slots && awaits_optimizer(*table) && !serves(target.optimizer, spec.optimizer))
    target.optimizer = spec.optimizer;
  check_mergeable(spec, target, options.slots);
  if (warnings != nullptr && !spec.imported) {
    for (std::string& warning : kept_differences(*existing, CreateTable{spec}))
      warnings->push_back(std::move(warning));
  }
  // The slots of the table's other rows go with its own steps, not with those of another rule.
  const bool takes_steps =
      options.slots && (spec.imported || spec.optimizer.kind == target.optimizer.kind);
  return {&source, std::move(target), true, takes_steps};
}

// Refuses rows that an existing table's cap would evict as they arrive, by counting as shards do.
// An import is not refused: it never had a cap, and is cut to that of the table.
class CapCheck {
 public:
  explicit CapCheck(const TableCopy& copy) : spec_(copy.spec), bits_(partition_bits(spec_)) {
    if (copy.merges && spec_.max_rows && !copy.source->spec.imported)
      rows_.resize(std::size_t{1} << bits_);
  }

  void add(std::span<const Id> ids) {
    if (rows_.empty()) return;
    for (const Id id : ids) {
      const std::uint32_t partition = partition_among(id, bits_);
      if (++rows_[partition] <= share_of_limit(*spec_.max_rows, bits_, partition)) continue;
      throw table_error(spec_.name, "its max_rows of ", *spec_.max_rows,
                        " would evict some of the rows that are loaded: alter it first");
    }
  }

 private:
  const TableSpec& spec_;
  std::uint32_t bits_;
  std::vector<std::uint64_t> rows_;  // By partition. Empty if there is nothing to check.
};

// It is 0 where a cap may cut the rows, which leaves the draft the mark that its assigns gave it.
Mark mark_of(const TableCopy& copy) {
  const StoredTable& source = *copy.source;
  if (copy.merges && copy.spec.max_rows && source.spec.imported) return 0;
  return mark_under(copy.spec, source.spec, source.mark);
}

// The step count comes first, so that no row ages while the others arrive. Lowering it leaves the
// clock where it is, which is how the draft gets a clock that is ahead of its steps.
void set_steps(DraftState& draft, std::uint64_t clock, std::uint64_t steps) {
  const TablePart no_rows{draft.table().ref()};
  if (clock > steps) draft.commit({AssignRows{{no_rows}, clock}});
  if (clock > 0) draft.commit({AssignRows{{no_rows}, steps}});
}

// Sends each batch on another thread while this one reads the next.
void send_all(TableStream& stream, DraftState& draft, Session& session, CapCheck cap) {
  const std::uint64_t most_bytes = std::min(kBytesPerAssign, session.settings().max_push_bytes);
  ThreadPool threads;
  for (std::vector<TablePart> next = stream.next(most_bytes); !next.empty();) {
    for (const TablePart& part : next) cap.add(part.ids);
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
}

}  // namespace

Version Store::load(const Checkpoint& checkpoint, const LoadOptions& options,
                    std::vector<std::string>* warnings) const {
  const CheckpointChain& chain = checkpoint.chain();
  Description before = client_->run([&](const CallContext& context) {
    return client_->session().call(Describe{.everything = true}, context);
  });
  std::map<std::string_view, const TableInfo*> existing;
  for (TableInfo& table : before.tables) {
    // A number of shards that nobody asked for is left to each node again.
    if (table.spec.shards == before.settings.shards) table.spec.shards.reset();
    existing[table.spec.name] = &table;
  }
  std::vector<TableCopy> copies;
  for (const auto& [source, name] : chosen_tables(chain.newest().manifest, options))
    copies.push_back(plan_copy(*source, name, existing[name], options, warnings));
  if (copies.empty()) return before.stamp.version;

  std::vector<Draft> drafts;
  try {
    for (const TableCopy& copy : copies) {
      DraftState& draft =
          drafts.emplace_back(create_draft_from_json(copy.spec.name, to_text(copy.spec))).state();
      const StoredTable& source = *copy.source;
      const bool with_ages = options.slots && !copy.merges && copy.spec.has_retention();
      if (options.slots) set_steps(draft, with_ages ? source.clock : source.steps, source.steps);
      TableStream stream(chain, source, {options.slots, with_ages}, draft.table().ref());
      send_all(stream, draft, client_->session(), CapCheck(copy));
    }
  } catch (const UnknownOutcome& error) {
    // Whatever became of a change to a draft, no table has changed.
    throw Error(error);
  }
  std::vector<DraftToPublish> all;
  all.reserve(drafts.size());
  for (std::size_t i = 0; i < drafts.size(); ++i) {
    all.push_back(DraftToPublish{&drafts[i], options.replace ? IfTaken::replace : IfTaken::merge,
                                 !copies[i].takes_steps, mark_of(copies[i]),
                                 copies[i].source->provenance});
  }
  return publish(all);
}

}  // namespace embank
