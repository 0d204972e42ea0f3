#pragma once

#include <map>
#include <mutex>

#include "client/session/session.h"

namespace embank {

struct KnownTable {
  std::shared_ptr<const TableInfo> info;
  // The defaults of this client's pushes: its own lr, and the version of its latest pull.
  StepOptions step;
};

// What a client remembers of tables, so that a pull or a push takes one round trip. A rollback
// drops all but its own learning rates. Thread-safe.
class KnownTables {
 public:
  explicit KnownTables(Session& session) : session_(session) {}

  // Asks the node if the table is not known. Throws not_found.
  KnownTable get(const std::string& name, const CallContext& context);

  // Asks the node, and remembers the answer.
  TableInfo fetch(const std::string& name, const CallContext& context, bool usage = false);

  // Asks the node about those of the tables that are known. Returns whether any has been replaced
  // by another of its name.
  bool refresh(const std::vector<std::string>& names, const CallContext& context);

  void learn(const TableInfo& table, std::uint64_t generation);
  void forget(const std::string& name);
  // Sets or clears this client's own learning rate for a table. Without a generation, the rate is
  // for whichever table of that name is used next.
  void set_lr(const std::string& name, std::optional<double> lr, std::uint64_t generation = 0,
              TableId table = 0);
  void note_pull(const TableRef& table, std::uint64_t generation, Version version);

  std::optional<Version> latest_dense_pull(std::uint64_t generation);
  void note_dense_pull(std::uint64_t generation, Version version);

 private:
  KnownTable* find(const std::string& name, std::uint64_t generation);

  struct Entry {
    std::uint64_t generation = 0;
    KnownTable table;
  };

  // A learning rate stays with its table through a rollback, but does not pass to a replacement.
  struct OwnLr {
    double lr = 0;
    std::uint64_t generation = 0;
    TableId table = 0;
  };

  Session& session_;
  std::mutex mutex_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, OwnLr> own_lrs_;
  std::uint64_t dense_generation_ = 0;
  Version dense_pull_ = 0;
};

}  // namespace embank
