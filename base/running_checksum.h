#pragma once

#include <memory>

#include "base/checksum.h"

namespace embank {

// Gives what checksum() would, for bytes that come a piece at a time.
class RunningChecksum {
 public:
  RunningChecksum();
  ~RunningChecksum();

  void add(Bytes piece);
  // The checksum of what was added since the last call.
  std::uint64_t finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace embank
