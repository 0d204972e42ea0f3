#pragma once

#include <map>

#include "core/model/requests.h"
#include "core/model/step_history.h"

namespace embank {

// The dense parameters take their optimizer steps together, so they count as a table with this id.
inline constexpr TableId kDenseTable = ~TableId{0};

// The tables and dense parameters of a store at its newest version: their specs, shapes and steps,
// but not their values. It is for one thread. An entry stays valid until its table is dropped.
class Catalog {
 public:
  struct Entry {
    TableInfo info;
    StepHistory history;
    bool shards_asked = false;  // Whether create_table gave the number of shards.
  };

  struct Dense {
    std::map<std::string, Shape> shapes;
    Version changed_at = 0;
    bool imported = false;  // If so, the first init_dense sets their optimizer.
  };

  Version version = 0;
  TableId last_id = 0;

  // These throw not_found. If `id` is not 0, the table of that name must also have that id.
  const Entry& entry(const std::string& name, TableId id = 0) const;
  const Entry& dense_entry() const;
  // For a table that was looked up before, or kDenseTable.
  const Entry& entry(const TableRef& table) const;
  Entry& entry(const TableRef& table);
  const Dense& dense() const;
  Dense& dense();
  // For an id from the log or from the lead. Throws invalid_argument.
  Entry& entry_with_id(TableId id);

  const Entry* find(const std::string& name) const;
  bool has_dense() const { return dense_.has_value(); }
  std::size_t table_count() const { return ids_.size(); }
  std::size_t shard_count() const { return shard_count_; }  // On this node, for all tables.

  // In the order of creation.
  std::vector<const TableInfo*> tables() const;

  // Deals the table's shards out to the devices round-robin, continuing from the previous table.
  // The table gets a new id, unless `id` gives the one that it has in a checkpoint.
  Entry& add_table(TableSpec spec, const std::vector<Device>& devices, TableId id = 0);
  void drop_table(const TableRef& table);
  void add_dense(const Optimizer& optimizer);

  // Throws if a dense parameter of this name has another shape.
  void check_dense_shape(const std::string& name, const Shape& shape) const;

 private:
  std::map<TableId, Entry> entries_;
  std::map<std::string, TableId> ids_;
  std::optional<Dense> dense_;
  std::size_t shard_count_ = 0;
  std::size_t shards_spread_ = 0;
};

// "table 'users'" or "the dense parameters".
std::string describe_table(const TableRef& table);

}  // namespace embank
