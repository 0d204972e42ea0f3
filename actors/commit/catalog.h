#pragma once

#include <map>

#include "core/model/step_history.h"
#include "core/requests/requests.h"

namespace embank {

// The dense parameters take their optimizer steps together, so they count as a table with this id.
inline constexpr TableId kDenseTable = ~TableId{0};

// The tables, drafts and dense parameters of a store at its newest version: their specs, shapes and
// steps, but not their values. It is for one thread. An entry stays valid until it is removed.
class Catalog {
 public:
  struct Entry {
    TableInfo info;
    StepHistory history;
    bool shards_asked = false;  // Whether create_table gave the number of shards.
    Version changed_at = 0;     // The last version that changed its rows, its spec or its name.
    // Names the change that created a draft, so that a retry of that change finds it.
    std::uint64_t draft_key = 0;
    std::string former_name;  // Only for error messages, and lost at a restart.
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

  // The draft with that name and id, or else the table. Throws not_found.
  const Entry& draft_or_table(const TableRef& table) const;
  Entry& draft_or_table(const TableRef& table);

  const Entry* find(const std::string& name) const;
  const std::map<TableId, Entry>& drafts() const { return drafts_; }
  bool has_dense() const { return dense_.has_value(); }
  std::size_t table_count() const { return ids_.size() + drafts_.size(); }
  std::size_t shard_count() const { return shard_count_; }  // On this node, for all tables.

  // In the order of creation.
  std::vector<const TableInfo*> tables() const;

  // Deals a new table's shards out to the devices round-robin, continuing from earlier tables.
  std::vector<Device> deal(std::uint32_t shards, const std::vector<Device>& devices) const;
  // The next table's shards follow these, if there was more than one device to choose from.
  void note_dealt(std::uint32_t shards, const std::vector<Device>& devices) {
    if (devices.size() > 1) shards_spread_ += shards;
  }

  // The entry gets a new id, unless it has one from a checkpoint. A table's name must be free.
  Entry& add(Entry entry, bool is_draft = false);
  void remove(TableId table_or_draft);
  void add_dense(const Optimizer& optimizer);

  // Throws if a dense parameter of this name has another shape.
  void check_dense_shape(const std::string& name, const Shape& shape) const;

 private:
  std::map<TableId, Entry> entries_;
  std::map<std::string, TableId> ids_;
  std::map<TableId, Entry> drafts_;
  std::optional<Dense> dense_;
  std::size_t shard_count_ = 0;
  std::size_t shards_spread_ = 0;
};

// "table 'users'" or "the dense parameters".
std::string describe_table(const TableRef& table);

}  // namespace embank
