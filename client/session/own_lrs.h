#pragma once

#include "core/model/table_info.h"
#include "embank/client.h"

namespace embank {

// The learning rates by which one client overrides those of the stored optimizers. A rate stays
// with its table through renames and rollbacks. It ends with an alter that changes the optimizer's
// kind or lr, and holds again if a rollback undoes that alter. It does not pass to a table that is
// created in place of a dropped one. For one thread at a time.
class OwnLrs {
 public:
  // For a rate that was not made for a table of this generation. It goes to the table that it
  // describes, or else to the next one of its name.
  void adopt(OwnLr own) { rates_.push_back({std::move(own)}); }
  // Sets or clears the rate for the optimizer that the table has now.
  void set(const TableInfo& table, std::optional<double> lr, std::uint64_t generation);
  void remove(const std::string& name);

  // The rate for a table that the store has just described.
  std::optional<double> look_up(const TableInfo& table, std::uint64_t generation);
  std::vector<OwnLr> all() const;

 private:
  struct Rate {
    OwnLr own;
    std::uint64_t generation = 0;
  };

  // Finds the table's rates, one for each optimizer, and notes in them what the table is now.
  std::vector<OwnLr*> claim(const TableInfo& table, std::uint64_t generation);

  std::vector<Rate> rates_;
};

// A rate that was chosen for one optimizer also suits another with the same key: its kind and lr.
std::string rate_key(const Optimizer& optimizer);

}  // namespace embank
