#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "client/session/own_lrs.h"
#include "client/session/session.h"

namespace embank {

struct KnownTable {
  std::shared_ptr<const TableInfo> info;
  // The defaults of this client's pushes: its own lr, and the version of its latest pull.
  StepOptions step;
  std::uint64_t revision = 0;  // Of the KnownTables, when the spec or the lr was last set.
};

// What a client remembers of tables, so that a pull or a push takes one round trip. A table that is
// altered or renamed has a new id and the same origin, and keeps the version of its latest pull. A
// rollback drops all but the client's own learning rates. Thread-safe.
class KnownTables {
 public:
  explicit KnownTables(Session& session) : session_(session) {}

  // Asks the node if the table is not known. Throws not_found.
  KnownTable get(const std::string& name, const CallContext& context);

  // What was last known under that name, unless the store has gone back since.
  std::optional<KnownTable> last_known(const std::string& name);
  // Grows whenever a table's spec or this client's lr for it is learned or changes, and with
  // each rollback.
  std::uint64_t revision() const { return updates_ + session_.generation(); }
  bool knows(const std::string& name, std::uint64_t generation);

  // Asks the node, and remembers the answer.
  TableInfo fetch(const std::string& name, const CallContext& context, bool usage = false);

  // Asks the node about those of the tables that are known.
  void refresh(const std::vector<std::string>& names, const CallContext& context);

  // The same after a not_found. A node of a cluster may have heard of an alter before the one that
  // is asked, so this first gets the lead's version. Returns a context that has seen it.
  CallContext catch_up(const std::vector<std::string>& names, const CallContext& context);

  // Counts the times that what was known of a table has turned out to be out of date. If it is the
  // same after a call has failed and its tables were refreshed, repeating the call is of no use.
  std::uint64_t corrections() const { return corrections_; }

  // Remembers how the store described a table as of `stamp`, unless something newer is known.
  KnownTable learn(const TableInfo& table, Stamp stamp, std::uint64_t generation);
  // Makes the next call on this table ask the node.
  void expire(const std::string& name);
  // For a table that this client has just changed. `context` must have seen that change.
  void relearn(const std::string& name, const CallContext& context);
  // For a table that this client has dropped.
  void forget(const std::string& name);

  // These set or clear this client's own learning rate. The first is for whichever table of that
  // name is used next.
  void set_lr(const std::string& name, std::optional<double> lr);
  void set_lr(const TableInfo& table, std::optional<double> lr, std::uint64_t generation);
  std::vector<OwnLr> own_lrs();
  void adopt_lrs(const std::vector<OwnLr>& rates);

  void note_pull(const TableInfo& table, std::uint64_t generation, Version version);

  std::optional<Version> latest_dense_pull(std::uint64_t generation);
  void note_dense_pull(std::uint64_t generation, Version version);

 private:
  struct Entry {
    std::uint64_t generation = 0;
    Stamp stamp;
    bool is_expired = false;
    KnownTable table;
  };

  Entry* find(const std::string& name, std::uint64_t generation);
  Description describe(const std::string& name, const CallContext& context, bool usage);
  std::optional<Version> latest_pull(const TableInfo& table, std::uint64_t generation);
  void update_lr(const std::string& name);
  std::uint64_t next_revision() { return ++updates_ + session_.generation(); }

  Session& session_;
  std::mutex mutex_;
  std::map<std::string, Entry> entries_;
  OwnLrs own_lrs_;
  std::atomic<std::uint64_t> corrections_ = 0;
  std::atomic<std::uint64_t> updates_ = 0;
  std::uint64_t dense_generation_ = 0;
  Version dense_pull_ = 0;
};

}  // namespace embank
