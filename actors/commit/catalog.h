#pragma once

#include <map>

#include "core/model/requests.h"
#include "core/model/step_history.h"

namespace embank {

// Dense parameters take steps together, like one more table.
inline constexpr TableId kDenseTable = ~TableId{0};

// What a store holds at its newest version, without the numbers.
class Catalog {
 public:
  struct Entry {
    TableInfo info;
    StepHistory history;
    bool shards_asked = false;
  };

  struct Dense {
    std::map<std::string, Shape> shapes;
    Version changed_at = 0;
    bool imported = false;  // The first init_dense then sets their optimizer.
  };

  Version version = 0;
  TableId last_id = 0;

  // These throw not_found. A client's request goes by name; `id` is 0 or what it expects there.
  const Entry& entry(const std::string& name, TableId id = 0) const;
  const Entry& dense_entry() const;
  // For a table that was looked up before, or kDenseTable.
  const Entry& entry(const TableRef& table) const;
  Entry& entry(const TableRef& table);
  // Throws invalid_argument.
  Entry& entry_with_id(TableId id);
  const Dense& dense() const;
  Dense& dense();

  const Entry* find(const std::string& name) const;
  bool has_table(TableId id) const { return entries_.contains(id); }
  bool has_dense() const { return dense_.has_value(); }
  std::size_t table_count() const { return ids_.size(); }
  // Of all tables, on this node.
  std::size_t shard_count() const { return shard_count_; }

  // In the order of creation.
  std::vector<const TableInfo*> tables() const;

  // Its shards take turns on the devices, and go on from where the table before left off.
  // Its id is a new one, unless it is being restored.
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
