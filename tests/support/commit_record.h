#pragma once

#include "storage/wal/coding.h"
#include "storage/wal/log_records.h"

namespace embank::testing {

// The record of the first release that decode_commit() reads, and that no store writes any more.
inline RecordBody encode_commit(const Decision& commit) {
  coding::Encoder to;
  to(commit.version);
  to.list(commit.parts, [&](const PartTicket& part) { to(part.number); });
  to.list(commit.steps, [&](const auto& each) {
    coding::code(to, each.first, each.second.number, each.second.lr, each.second.ranks);
  });
  return {RecordType::commit, to.take_fields(), to.take_arrays()};
}

}  // namespace embank::testing
