#pragma once

#include <map>

#include "core/requests/change.h"
#include "embank/jobs.h"

namespace embank {

// Keeps a client's Usage up to date. It is for one thread at a time, and allocates only at the
// first use of a table.
class UsageRecord {
 public:
  void note_use(const std::string& table) { tables_.try_emplace(table); }
  void note_commit(const Change& change, const ChangeReply& reply);
  void note_rollback(Version back_to) { has_lost_pushes_ |= pushed_at_ > back_to; }

  Usage usage() const;

 private:
  struct Use {
    bool was_pushed_to = false;
    bool was_created = false;
    std::uint64_t changes = 0;
  };

  std::map<std::string, Use> tables_;
  Version pushed_at_ = 0;
  bool has_lost_pushes_ = false;
};

}  // namespace embank
