// What a node asks of the operating system, and tells it.
#pragma once

#include <cstdint>

namespace embank {

// Call it before any thread is started. From then on, only the event loop sees SIGTERM and SIGINT.
void prepare_process();

// Whether one of those signals has arrived, and waits for the event loop.
bool stop_is_pending();

// How many of `wanted` connections fit the limit on open files, with a reserve for the store's own.
std::uint64_t affordable_connections(std::uint64_t wanted);

// Sends systemd a state such as "READY=1". It does nothing if the node runs without systemd.
void tell_service_manager(const char* state);

}  // namespace embank
