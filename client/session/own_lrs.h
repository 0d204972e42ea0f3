#pragma once

#include <map>

#include "core/model/table_info.h"
#include "embank/client.h"

namespace embank {

// The learning rates by which one client overrides those of the stored optimizers. A rate stays
// with its table through renames, rollbacks and alters, and ends when the optimizer is altered. It
// does not pass to a table that is created in place of a dropped one. For one thread at a time.
class OwnLrs {
 public:
  // Without a generation, the rate is for whichever table of that name is looked up next.
  void add(const std::string& name, OwnLr own, std::uint64_t generation = 0);
  // Removes the rate that look_up would give for this table.
  void remove(const TableInfo& table, std::uint64_t generation);
  void remove(const std::string& name) { rates_.erase(name); }

  // The rate for a table that the store has just described.
  std::optional<double> look_up(const TableInfo& table, std::uint64_t generation);

 private:
  struct Rate {
    OwnLr own;
    std::uint64_t generation = 0;
  };
  // By the name under which the table was last seen. Another table may have that name by now.
  using Rates = std::multimap<std::string, Rate>;

  Rates::iterator find(const TableInfo& table, std::uint64_t generation);

  Rates rates_;
};

OwnLr own_lr_for(const TableInfo& table, double lr);

}  // namespace embank
