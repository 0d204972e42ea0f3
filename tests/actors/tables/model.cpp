#include "tests/actors/tables/model.h"

#include <doctest/doctest.h>

#include <numeric>

#include "core/specs/spec_changes.h"
#include "core/specs/spec_json.h"
#include "core/specs/spec_rules.h"

namespace embank::testing {
namespace {

// A cap that these few rows can reach gives the table a single partition.
void expire_and_evict(ModelTable& table) {
  const TableSpec& spec = table.info.spec;
  std::erase_if(table.rows, [&](const auto& each) {
    return spec.ttl_steps && table.info.clock - each.second.touched >= *spec.ttl_steps;
  });
  while (spec.max_rows && table.rows.size() > *spec.max_rows) {
    table.rows.erase(std::ranges::min_element(
        table.rows, {}, [](const auto& each) { return each.second.touched; }));
  }
}

// No program states or adopts the default lr.
bool has_default_optimizer(const TableInfo& table) {
  return table.spec.follows_trainer && !table.spec.imported && table.steps == 0 &&
         table.spec.optimizer.lr == Optimizer().lr && table.spec.optimizer.momentum == 0;
}

// Each node has a number of shards of its own.
std::string text_without_shards(TableSpec spec) {
  spec.shards.reset();
  return spec.name + to_text(spec);
}

}  // namespace

std::vector<Id> ModelTable::ids_for(const TableSpec& spec) {
  std::vector<Id> ids(std::min<std::uint64_t>(kModelIds, spec.vocabulary_size.value_or(kModelIds)));
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

void ModelTable::check_info(const TableInfo& stored) const {
  REQUIRE(text_without_shards(stored.spec) == text_without_shards(info.spec));
  REQUIRE(stored.id == info.id);
  REQUIRE(stored.origin == info.origin);
  REQUIRE(stored.steps == info.steps);
  REQUIRE(stored.clock == info.clock);
}

void ModelTable::check_rows(std::span<const Id> ids, const Rows& stored) const {
  REQUIRE(stored.slots.size() == slot_names(info.spec.optimizer).size());
  for (std::size_t i = 0; i < ids.size(); ++i) {
    INFO("table ", info.spec.name, ", id ", ids[i]);
    const Row row = rows.contains(ids[i]) ? rows.at(ids[i]) : Row();
    REQUIRE(stored.rows[i] == row.value);
    for (const Slot& slot : stored.slots) REQUIRE(slot.values[i] == row.velocity);
  }
}

void ModelTable::check_present(std::span<const Id> ids, const std::uint8_t* present) const {
  for (std::size_t i = 0; i < ids.size(); ++i) {
    INFO("table ", info.spec.name, ", id ", ids[i]);
    REQUIRE((present[i] != 0) == rows.contains(ids[i]));
  }
}

const ModelTable& TableModel::table(const TableRef& table) const {
  const auto found = tables_.find(table.name);
  REQUIRE(found != tables_.end());
  REQUIRE((table.id == 0 || table.id == found->second.info.id));
  return found->second;
}

ModelTable& TableModel::own(const TableRef& table) {
  return tables_.at(this->table(table).info.spec.name);
}

void TableModel::check_catalog(const std::vector<TableInfo>& tables,
                               const std::vector<TableInfo>& drafts) const {
  REQUIRE(tables.size() == tables_.size());
  for (const TableInfo& each : tables) table(each.ref()).check_info(each);
  REQUIRE(drafts.size() == drafts_.size());
  for (const TableInfo& each : drafts) drafts_.at(each.id).check_info(each);
}

void TableModel::apply(const std::vector<const Change*>& changes) {
  const Change& change = *changes.front();
  if (change.kind() == ChangeKind::push) return push(changes);
  REQUIRE(changes.size() == 1);
  if (const auto* const rows = change.as<AssignRows>()) {
    assign(*rows);
  } else if (const auto* const remove = change.as<RemoveRows>()) {
    for (const Id id : remove->tables.at(0).ids) own(remove->tables[0].table).rows.erase(id);
  } else if (const auto* const creation = change.as<CreateTable>()) {
    create(*creation);
  } else if (const auto* const drop = change.as<DropTable>()) {
    REQUIRE((drop->draft != 0 ? drafts_.erase(drop->draft) : tables_.erase(drop->name)) == 1);
  } else if (const auto* const options = change.as<AlterTable>()) {
    ModelTable& table = own({options->name});
    if (const auto adoption = adoption_of(*options)) return adopt(table, *adoption);
    const TableSpec spec = altered(table.info.spec, options->options);
    if (to_text(spec) != to_text(table.info.spec)) alter(table, spec);
  } else if (const auto* const rename = change.as<RenameTable>()) {
    ModelTable table = own({rename->name});
    table.info.spec.name = rename->new_name;
    table.info.id = ++last_id_;
    REQUIRE(tables_.emplace(rename->new_name, std::move(table)).second);
    tables_.erase(rename->name);
  } else {
    for (const Publication& each : std::get<PublishDrafts>(change.operation).drafts) publish(each);
  }
}

void TableModel::push(const std::vector<const Change*>& round) {
  std::map<std::string, std::map<Id, float>> sums;
  std::map<std::string, StepOptions> steps;
  for (const Change* change : round) {
    for (const TablePart& part : change->tables()) {
      std::map<Id, float>& sum = sums[table(part.table).info.spec.name];
      steps[part.table.name] = part.step;
      for (std::size_t i = 0; i < part.ids.size(); ++i) sum[part.ids[i]] += part.values[i];
    }
  }
  for (const auto& [name, sum] : sums) {
    ModelTable& table = tables_.at(name);
    const Optimizer& optimizer = table.info.spec.optimizer;
    const StepOptions& step = steps.at(name);
    const Hyperparameters now =
        step.hyperparameters ? *step.hyperparameters : Hyperparameters::of(optimizer);
    ++table.info.steps;
    ++table.info.clock;
    for (const auto& [id, gradient] : sum) {
      ModelTable::Row& row = table.rows[id];
      float direction = gradient;
      if (now.momentum != 0) {
        row.velocity += gradient;
        direction = now.nesterov ? gradient + row.velocity : row.velocity;
      }
      row.value -= static_cast<float>(step.lr.value_or(optimizer.lr)) * direction;
      row.touched = table.info.clock;
    }
    expire_and_evict(table);
  }
}

void TableModel::assign(const AssignRows& assign) {
  const TablePart& part = assign.tables.at(0);
  ModelTable& table = drafts_.contains(part.table.id) ? drafts_.at(part.table.id) : own(part.table);
  TableInfo& info = table.info;
  const std::uint64_t steps = assign.steps.value_or(info.steps);
  info.clock = info.spec.has_retention() ? info.clock + steps - std::min(steps, info.steps) : steps;
  info.steps = steps;
  for (std::size_t i = 0; i < part.ids.size(); ++i) {
    const float velocity = part.slots.empty() ? 0 : part.slots[0].values[i];
    table.rows[part.ids[i]] = {part.values[i], velocity, info.clock};
  }
  expire_and_evict(table);
}

void TableModel::create(const CreateTable& create) {
  const TableSpec spec = normalized(create.spec);
  if (!create.is_draft && tables_.contains(spec.name)) {
    ModelTable& table = tables_.at(spec.name);
    if (table.info.spec.imported)
      return alter(table, settled(table.info.spec, spec, create.stated).value());
    REQUIRE(has_default_optimizer(table.info));
    REQUIRE_FALSE(spec.follows_trainer);
    TableSpec stated = table.info.spec;
    stated.optimizer = spec.optimizer;
    stated.follows_trainer = false;
    return alter(table, stated);
  }
  const TableId id = ++last_id_;
  (create.is_draft ? drafts_[id] : tables_[spec.name]).info = {
      .id = id, .spec = spec, .origin = id};
}

void TableModel::alter(ModelTable& table, const TableSpec& spec) {
  TableInfo& info = table.info;
  if (!spec.has_retention()) info.clock = info.steps;
  for (auto& [id, row] : table.rows) {
    REQUIRE(static_cast<std::size_t>(id) < ModelTable::ids_for(spec).size());
    if (!info.spec.has_retention()) row.touched = info.clock;
    if (spec.optimizer.momentum == 0) row.velocity = 0;
  }
  info.spec = spec;
  info.id = ++last_id_;
  const std::size_t rows = table.rows.size();
  expire_and_evict(table);
  REQUIRE(table.rows.size() == rows);
}

void TableModel::adopt(ModelTable& table, const Adoption& adoption) {
  TableSpec spec = table.info.spec;
  REQUIRE(spec.follows_trainer);
  if (adoption.restart && table.info.steps > 0 && spec.optimizer.momentum != 0) {
    table.info.steps = 0;
    for (auto& [id, row] : table.rows) row.velocity = 0;
  }
  spec.optimizer = adoption.optimizer;
  spec.imported.reset();
  alter(table, spec);
}

void TableModel::publish(const Publication& publication) {
  REQUIRE(drafts_.contains(publication.draft.id));
  const ModelTable draft = std::move(drafts_.extract(publication.draft.id).mapped());
  const auto [entry, is_free] = tables_.try_emplace(draft.info.spec.name);
  if (!is_free && publication.if_taken == IfTaken::keep) return;
  ModelTable& table = entry->second;
  TableInfo& info = table.info;
  if (is_free || publication.if_taken == IfTaken::replace) {
    const TableId origin = is_free ? last_id_ + 1 : info.origin;
    table = draft;
    info.origin = origin;
  } else {
    if (draft.info.spec.optimizer.momentum != info.spec.optimizer.momentum) {
      REQUIRE(has_default_optimizer(info));
      info.spec.optimizer = draft.info.spec.optimizer;
    }
    if (!publication.keeps_steps) info.steps = draft.info.steps;
    if (!info.spec.has_retention()) info.clock = info.steps;
    for (const auto& [id, row] : draft.rows) table.rows[id] = {row.value, row.velocity, info.clock};
    expire_and_evict(table);
  }
  info.id = ++last_id_;
}

}  // namespace embank::testing
