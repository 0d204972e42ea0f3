#include "actors/commit/table_plan.h"

#include <set>

#include "core/model/errors.h"
#include "core/specs/options.h"
#include "core/specs/spec_changes.h"
#include "core/specs/spec_json.h"
#include "core/specs/spec_rules.h"
#include "core/training/adoption.h"

namespace embank {
namespace {

TablePlan::Heir heir_of(const Catalog::Entry& entry) {
  TablePlan::Heir heir{entry.info.id, entry};
  heir.entry.info.id = 0;
  heir.entry.draft_key = 0;
  return heir;
}

TablePlan::Heir rewritten(const Catalog::Entry& entry, TableSpec spec) {
  TablePlan::Heir heir = heir_of(entry);
  heir.is_rewrite = true;
  TableInfo& table = heir.entry.info;
  table.mark = mark_under(spec, table.spec, table.mark);
  table.spec = std::move(spec);
  if (!table.spec.has_retention()) table.clock = table.steps;
  return heir;
}

std::vector<Device> devices_for(const CreateTable& create, std::uint32_t shards,
                                const Catalog& catalog) {
  const Placement& placement = create.placement;
  if (placement.devices.empty()) throw table_error(create.spec.name, placement.why_none);
  return catalog.deal(shards, placement.devices);
}

TablePlan plan_found(const Catalog::Entry& stored) {
  return {.found = std::make_shared<TableInfo>(stored.info)};
}

TablePlan plan_existing(const CreateTable& create, const Catalog::Entry& stored,
                        const Catalog& catalog) {
  const TableSpec& spec = stored.info.spec;
  if (std::optional<TableSpec> stated = with_stated_optimizer(stored.info, create))
    return {.heirs = {rewritten(stored, std::move(*stated))}};
  if (!spec.imported || create.spec.imported) {
    check_same_table(spec, create);
    return plan_found(stored);
  }
  const std::optional<TableSpec> wanted = settled(spec, create.spec, create.stated);
  if (!wanted) return plan_found(stored);
  TablePlan::Heir heir = rewritten(stored, *wanted);
  if (wanted->device != spec.device)
    heir.entry.info.devices = devices_for(create, spec.shards.value(), catalog);
  return {.heirs = {std::move(heir)}};
}

TablePlan plan_create(const CreateTable& create, const ChangeId& id, const Catalog& catalog) {
  Catalog::Entry entry{.info = {.spec = create.spec},
                       .shards_asked = create.spec.shards.has_value()};
  if (create.is_draft) {
    entry.draft_key = id.client != 0 ? derive_key(id.client, id.sequence) | 1U : 0;
    for (const auto& each : catalog.drafts()) {
      if (entry.draft_key != 0 && each.second.draft_key == entry.draft_key)
        return plan_found(each.second);
    }
  } else if (const Catalog::Entry* const stored = catalog.find(create.spec.name)) {
    return plan_existing(create, *stored, catalog);
  }
  const std::uint32_t shards = create.spec.shards.value_or(create.placement.shards);
  entry.info.spec.shards = shards;
  entry.info.mark = initial_mark(create.spec);
  entry.info.devices = devices_for(create, shards, catalog);
  return {.created = std::move(entry)};
}

const Catalog::Entry& draft_of(const TableRef& draft, const Catalog& catalog) {
  const auto found = catalog.drafts().find(draft.id);
  if (found != catalog.drafts().end() && found->second.info.spec.name == draft.name)
    return found->second;
  throw Error(ErrorKind::not_found,
              concat("table ", quote(draft.name), " has no such draft: it was published or ",
                     "dropped, or its client was out of touch for too long"));
}

std::string checked_provenance(const std::string& table, std::string text) {
  if (text.size() <= kMaxProvenanceBytes && is_utf8(text)) return text;
  throw table_error(table, "its provenance must be UTF-8 of at most ", kMaxProvenanceBytes,
                    " bytes");
}

TablePlan plan_adoption(const Adoption& adoption, const Catalog::Entry& stored) {
  std::optional<Adopted> result = adopted(stored.info, adoption);
  if (!result) return plan_found(stored);
  Catalog::Entry entry = stored;
  if (result->starts_afresh) entry.info.steps = 0;
  TablePlan::Heir heir = rewritten(entry, std::move(result->spec));
  heir.restarts_slots = result->starts_afresh;
  return {.heirs = {std::move(heir)}};
}

TablePlan plan_alter(const AlterTable& alter, const Catalog& catalog) {
  const Catalog::Entry& stored = catalog.entry(alter.name);
  const Json given = for_table(alter.name, [&] { return parse_json(alter.options); });
  if (given.size() == 1 && given.contains("provenance")) {
    std::string text = for_table(alter.name, [&] { return as_string(given.at("provenance")); });
    return {.provenance =
                std::pair(stored.info.id, checked_provenance(alter.name, std::move(text)))};
  }
  if (const auto adoption = adoption_of(alter)) return plan_adoption(*adoption, stored);
  TableSpec spec = altered(stored.info.spec, alter.options);
  // With its id, the table also keeps its place in checkpoints, which need not write it again.
  if (to_text(spec) == to_text(stored.info.spec)) return {};
  return {.heirs = {rewritten(stored, std::move(spec))}};
}

TablePlan plan_rename(const RenameTable& rename, const Catalog& catalog) {
  check_name("table", rename.new_name);
  TablePlan::Heir heir = heir_of(catalog.entry(rename.name));
  if (catalog.find(rename.new_name) != nullptr) {
    throw table_error(rename.name, "it cannot be renamed to ", quote(rename.new_name),
                      ", because a table of that name exists");
  }
  heir.entry.info.spec.name = rename.new_name;
  heir.entry.former_name = rename.name;
  return {.heirs = {std::move(heir)}};
}

TablePlan::Heir merged(const Catalog::Entry& stored, const TableInfo& draft, bool keeps_steps) {
  TableSpec spec = stored.info.spec;
  const bool adopts = !keeps_steps && draft.spec.follows_trainer && awaits_optimizer(stored.info) &&
                      !serves(spec.optimizer, draft.spec.optimizer);
  if (adopts) spec.optimizer = draft.spec.optimizer;
  TableSpec comparable = with_records_of(draft.spec, spec);
  if (spec.vocabulary_size) comparable.vocabulary_size = draft.spec.vocabulary_size;
  std::optional<std::string> conflict = spec_conflict(spec, comparable);
  if (!conflict && partition_bits(spec) != partition_bits(draft.spec))
    conflict = "max_rows or max_pending gives it other partitions";
  if (conflict) throw table_error(spec.name, "it exists with another spec: its ", *conflict);

  TablePlan::Heir heir = rewritten(stored, spec);
  heir.merged_draft = draft.id;
  heir.restarts_slots = adopts;
  // The clock stands still, so that the table's other rows do not age by the draft's steps.
  TableInfo& table = heir.entry.info;
  if (!keeps_steps) table.steps = draft.steps;
  const bool adds_rows = draft.mark != initial_mark(draft.spec);
  const bool has_other_rows = table.mark != initial_mark(spec) && table.mark != draft.mark;
  if (adds_rows) {
    table.mark = has_other_rows ? mark_after(table.mark, draft.mark)
                                : mark_under(spec, draft.spec, draft.mark);
  }
  if (table.provenance.empty()) table.provenance = draft.provenance;
  if (!spec.has_retention()) table.clock = table.steps;
  return heir;
}

TablePlan plan_publish(const PublishDrafts& publish, const Catalog& catalog) {
  if (publish.drafts.empty()) throw invalid_argument("there is no draft to publish");
  TablePlan plan;
  std::set<std::string_view> names;
  for (const auto& [ref, if_taken, keeps_steps, mark, provenance] : publish.drafts) {
    Catalog::Entry draft = draft_of(ref, catalog);
    if (mark != 0) draft.info.mark = mark;
    draft.info.provenance = checked_provenance(ref.name, provenance);
    if (!names.insert(ref.name).second) throw table_error(ref.name, "it is published twice");
    const Catalog::Entry* const stored = catalog.find(ref.name);
    if (stored == nullptr || if_taken == IfTaken::replace) {
      plan.heirs.push_back(heir_of(draft));
      plan.heirs.back().entry.info.origin = stored != nullptr ? stored->info.origin : 0;
      if (stored != nullptr) plan.dropped.push_back(stored->info.id);
      continue;
    }
    if (if_taken == IfTaken::merge) plan.heirs.push_back(merged(*stored, draft.info, keeps_steps));
    plan.dropped.push_back(draft.info.id);
  }
  return plan;
}

}  // namespace

TablePlan plan_table_change(const Operation& operation, const ChangeId& id,
                            const Catalog& catalog) {
  if (const auto* create = std::get_if<CreateTable>(&operation))
    return plan_create(*create, id, catalog);
  if (const auto* alter = std::get_if<AlterTable>(&operation)) return plan_alter(*alter, catalog);
  if (const auto* rename = std::get_if<RenameTable>(&operation))
    return plan_rename(*rename, catalog);
  if (const auto* publish = std::get_if<PublishDrafts>(&operation))
    return plan_publish(*publish, catalog);
  const auto& [name, draft] = std::get<DropTable>(operation);
  return {
      .dropped = {(draft != 0 ? draft_of({name, draft}, catalog) : catalog.entry(name)).info.id}};
}

}  // namespace embank
