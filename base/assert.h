#pragma once

#include <stdexcept>
#include <string>

// Checks one of embank's own invariants, in every build. Bad input is never asserted on: it gets an
// Error. A broken invariant throws std::logic_error, which ends the store if it leaves an actor.
#define EMBANK_ASSERT(condition) \
  ((condition) ? void() : ::embank::throw_broken_invariant(#condition, __FILE__, __LINE__))

namespace embank {

[[noreturn, gnu::cold, gnu::noinline]] inline void throw_broken_invariant(const char* condition,
                                                                          const char* file,
                                                                          int line) {
  throw std::logic_error(std::string("a bug in embank: ") + condition + " does not hold at " +
                         file + ":" + std::to_string(line));
}

}  // namespace embank
