// What a node asks of the operating system, and tells it.
#pragma once

#include <cstdint>

namespace embank {

// Call it before any thread is started. From then on, only the event loop sees SIGTERM and SIGINT.
void prepare_process();

bool stop_is_pending();

// The allocator would keep whatever a thread has once needed, such as for a checkpoint's manifest.
void return_free_memory();

// At most `wanted`: as many as leave descriptors for the store's files.
std::uint64_t affordable_connections(std::uint64_t wanted);

// Such as "READY=1". It does nothing unless systemd waits for it.
void tell_service_manager(const char* state);

}  // namespace embank
