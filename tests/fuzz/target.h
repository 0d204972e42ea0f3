// What libFuzzer runs. scripts/fuzz builds the targets and starts them.
#pragma once

#include <cstdlib>
#include <iostream>
#include <random>

#include "core/model/errors.h"
#include "storage/fs/file_system.h"

namespace embank::fuzz {

class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}

  std::uint64_t below(std::uint64_t end) { return random_() % end; }
  bool one_in(std::uint64_t count) { return below(count) == 0; }
  decltype(auto) pick(auto& items) {
    return *std::next(std::begin(items), below(std::size(items)));
  }

 private:
  std::mt19937_64 random_;
};

struct Target {
  std::string_view name;
  // It may throw Error. Any other exception is a finding.
  void (*run)(std::string_view input);
  std::vector<std::string> (*seeds)(const Path& repository);
  // Knows the format, so that most of what it makes gets past the checksums and the framing.
  void (*mutate)(std::string& input, Dice& dice);
};

extern const Target kManifestTarget;
extern const Target kCheckpointTarget;
extern const Target kLogTarget;
extern const Target kConfigTarget;
extern const Target kRequestTarget;

inline void require(bool holds, std::string_view otherwise) {
  if (holds) return;
  std::cerr << "A finding: " << otherwise << "\n";
  std::abort();
}

// What failure_of() made of an exception that nobody expected.
inline void require_not_internal(std::string_view error) {
  require(!error.starts_with("internal error: "), error);
}

// Whether it ended without an Error.
template <class Work>
bool succeeds(Work work) {
  try {
    work();
    return true;
  } catch (const Error& error) {
    require_not_internal(error.what());
    return false;
  }
}

template <class Work>
auto must_succeed(std::string_view what, Work work) {
  try {
    return work();
  } catch (const Error& error) {
    require(false, concat(what, " failed: ", error.what()));
    throw;
  }
}

}  // namespace embank::fuzz
