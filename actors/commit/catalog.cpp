#include "actors/commit/catalog.h"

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
    throw Error(ErrorKind::not_found, concat("table ", quote(name), " does not exist"));
  }
  if (id != 0 && id != found->info.id) {
    throw Error(ErrorKind::not_found,
                concat("table ", quote(name), " was dropped; another now has its name"));
  }
  return *found;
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
  return tables;
}

Catalog::Entry& Catalog::add_table(TableSpec spec, const std::vector<Device>& devices, TableId id) {
  if (id == 0) id = ++last_id;
  ids_[spec.name] = id;
  TableInfo& table = entries_[id].info = {id, std::move(spec)};
  for (std::uint32_t shard = 0; shard < table.spec.shards; ++shard) {
    EMBANK_ASSERT(!devices.empty());
    table.devices.push_back(devices[devices.size() > 1 ? shards_spread_++ % devices.size() : 0]);
  }
  shard_count_ += table.devices.size();
  return entries_[id];
}

void Catalog::drop_table(const TableRef& table) {
  shard_count_ -= entry(table).info.devices.size();
  entries_.erase(entry(table).info.id);
  ids_.erase(table.name);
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
