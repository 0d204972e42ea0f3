// Who can ask what. These messages stay within a process, and carry their payloads by pointer.
#pragma once

#include <caf/allowed_unsafe_message_type.hpp>
#include <caf/atom.hpp>
#include <caf/replies_to.hpp>
#include <caf/typed_actor.hpp>

#include "actors/coordinator.h"

CAF_ALLOW_UNSAFE_MESSAGE_TYPE(embank::AnyCall)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(embank::DenseTask)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(embank::ShardTask)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(embank::Staged)

namespace embank {

using CoordinatorActor = caf::typed_actor<
    // A client's request. It is answered through the call itself.
    caf::reacts_to<AnyCall>,
    // A shard has checked its part of a change.
    caf::reacts_to<Staged>,
    // A deadline may have passed, or a caller may have gone.
    caf::reacts_to<caf::tick_atom>,
    // End the calls that wait, and take no more.
    caf::reacts_to<caf::close_atom>>;

// Some partitions of one table.
using ShardActor = caf::typed_actor<caf::reacts_to<ShardTask>>;

// The dense parameters.
using DenseActor = caf::typed_actor<caf::reacts_to<DenseTask>>;

CoordinatorActor spawn_coordinator(caf::actor_system& system, std::uint64_t epoch,
                                   const StoreSettings& settings);

// A shard answers the coordinator that sent the task, and ends when no one holds its handle.
// Its GPU must have been started.
ShardActor spawn_shard(caf::actor_system& system, const TableSpec& spec, Device device);
DenseActor spawn_dense_shard(caf::actor_system& system);

}  // namespace embank
