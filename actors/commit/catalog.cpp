#include "actors/commit/catalog.h"

#include <algorithm>
#include <utility>

#include "base/assert.h"
#include "core/model/errors.h"

namespace embank {

const Catalog::Entry* Catalog::find(const std::string& name) const {
  const auto id = ids_.find(name);
  return id == ids_.end() ? nullptr : &entries_.at(id->second);
}

const Catalog::Entry& Catalog::entry(const std::string& name, TableId id) const {
  // Most requests know the id, which is quicker to find.
  const auto known = id != kDenseTable ? entries_.find(id) : entries_.end();
  if (known != entries_.end() && known->second.info.spec.name == name) return known->second;
  const Entry* const found = find(name);
  if (found == nullptr) {
    const auto renamed = std::ranges::find_if(entries_, [&](const auto& each) {
      return !name.empty() && each.second.former_name == name;
    });
    throw Error(ErrorKind::not_found,
                concat("table ", quote(name), " does not exist",
                       renamed == entries_.end()
                           ? ""
                           : ": it was renamed to " + quote(renamed->second.info.spec.name)));
  }
  if (id != 0 && id != found->info.id) {
    const bool may_be_same = found->info.origin <= id && id < found->info.id;
    throw Error(ErrorKind::not_found,
                concat("table ", quote(name),
                       may_be_same ? " was altered or replaced, and has a new id"
                                   : " was dropped; another now has its name"));
  }
  return *found;
}

const Catalog::Entry& Catalog::draft_or_table(const TableRef& table) const {
  const auto draft = drafts_.find(table.id);
  const bool is_draft = draft != drafts_.end() && draft->second.info.spec.name == table.name;
  return is_draft ? draft->second : entry(table.name, table.id);
}

Catalog::Entry& Catalog::draft_or_table(const TableRef& table) {
  const TableId id = std::as_const(*this).draft_or_table(table).info.id;
  return (drafts_.contains(id) ? drafts_ : entries_).at(id);
}

const Catalog::Entry& Catalog::dense_entry() const {
  dense();
  return entries_.at(kDenseTable);
}

const Catalog::Entry& Catalog::entry(const TableRef& table) const {
  return table.id == kDenseTable ? dense_entry() : entry(table.name, table.id);
}

Catalog::Entry& Catalog::entry(const TableRef& table) {
  return entries_.at(std::as_const(*this).entry(table).info.id);
}

Catalog::Entry& Catalog::entry_with_id(TableId id) {
  const auto found = entries_.find(id);
  if (found == entries_.end()) throw invalid_argument("no table has the id ", id);
  return found->second;
}

const Catalog::Dense& Catalog::dense() const {
  if (!dense_) {
    throw Error(ErrorKind::not_found, "there are no dense parameters yet: call init_dense first");
  }
  return *dense_;
}

Catalog::Dense& Catalog::dense() {
  std::as_const(*this).dense();
  return dense_.value();
}

std::vector<const TableInfo*> Catalog::tables() const {
  std::vector<const TableInfo*> tables;
  for (const auto& [id, entry] : entries_) {
    if (id != kDenseTable) tables.push_back(&entry.info);
  }
  std::ranges::sort(tables, {}, &TableInfo::origin);
  return tables;
}

std::vector<Device> Catalog::deal(std::uint32_t shards, const std::vector<Device>& devices) const {
  EMBANK_ASSERT(!devices.empty());
  std::vector<Device> dealt(shards);
  for (std::size_t i = 0; i < shards; ++i)
    dealt[i] = devices[(shards_spread_ + i) % devices.size()];
  return dealt;
}

Catalog::Entry& Catalog::add(Entry entry, bool is_draft) {
  TableInfo& table = entry.info;
  if (table.id == 0) table.id = ++last_id;
  if (table.origin == 0) table.origin = table.id;
  const TableId id = table.id;
  EMBANK_ASSERT(is_draft || !ids_.contains(table.spec.name));
  if (!is_draft) ids_[table.spec.name] = id;
  shard_count_ += table.devices.size();
  return (is_draft ? drafts_ : entries_)[id] = std::move(entry);
}

void Catalog::remove(TableId table_or_draft) {
  const bool is_draft = drafts_.contains(table_or_draft);
  const auto gone = (is_draft ? drafts_ : entries_).extract(table_or_draft);
  shard_count_ -= gone.mapped().info.devices.size();
  if (!is_draft) ids_.erase(gone.mapped().info.spec.name);
}

void Catalog::add_dense(const Optimizer& optimizer) {
  entries_[kDenseTable].info = {kDenseTable, {.optimizer = optimizer}};
  dense_ = Dense();
}

void Catalog::check_dense_shape(const std::string& name, const Shape& shape) const {
  const auto stored = dense().shapes.find(name);
  if (stored != dense().shapes.end() && stored->second != shape) {
    throw dense_error(name, "its shape is ", format_shape(stored->second), ", not ",
                      format_shape(shape));
  }
}

std::string describe_table(const TableRef& table) {
  return table.id == kDenseTable ? "the dense parameters" : concat("table ", quote(table.name));
}

}  // namespace embank
