// Finds races within a kernel, whether or not this run's order makes them do harm. The kernels are
// compiled with -fsanitize=thread, and races.cpp takes the calls that this puts before each access.
//
// Two threads race if they touch one address, one of them writes, not both are atomic, and no
// barrier lies between. It remembers an address's last read and last write, so it can miss a race,
// but it reports no false one.
#pragma once

#include <cstddef>

namespace embank::emulation::races {

// The threads' own stacks.
void ignore(const void* start, std::size_t bytes);

void begin_kernel();
void end_kernel();
void begin_block();
void pass_barrier();
void note(const void* address, bool writes, bool atomic);

}  // namespace embank::emulation::races
