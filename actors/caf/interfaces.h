// Who can ask what. These messages stay within a process, and carry their payloads by pointer.
#pragma once

#include <caf/allowed_unsafe_message_type.hpp>
#include <caf/atom.hpp>
#include <caf/replies_to.hpp>
#include <caf/typed_actor.hpp>

#include "actors/caf/actor_context.h"
#include "actors/caf/engine.h"
#include "actors/coordinator.h"

CAF_ALLOW_UNSAFE_MESSAGE_TYPE(embank::AnyCall)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(std::vector<embank::AnyCall>)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(embank::CheckpointerTask)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(embank::DenseTask)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(embank::JobNews)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(embank::Logged)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(embank::LogTask)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(embank::PeerEvent)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(embank::ShardTask)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(embank::Prepared)

namespace embank {

using CoordinatorActor = caf::typed_actor<
    // A client's request. It is answered through the call itself.
    caf::reacts_to<AnyCall>,
    // Several that arrived together.
    caf::reacts_to<std::vector<AnyCall>>,
    // A shard has checked its part of a change, or the log has written it.
    caf::reacts_to<Prepared>,
    // Commits are in the log.
    caf::reacts_to<Logged>,
    // A checkpoint or a restore has come a step further.
    caf::reacts_to<JobNews>,
    // Another node has spoken, or the link to it has changed.
    caf::reacts_to<PeerEvent>,
    // A deadline may have passed, a caller may have gone, or a disk has caught up.
    caf::reacts_to<caf::tick_atom>,
    // End the calls that wait, and take no more.
    caf::reacts_to<caf::close_atom>>;

// Some partitions of one table.
using ShardActor = caf::typed_actor<caf::reacts_to<ShardTask>>;

using DenseActor = caf::typed_actor<caf::reacts_to<DenseTask>>;

using LogActor = caf::typed_actor<caf::reacts_to<LogTask>,
                                  // From itself: sync, and tell the coordinator.
                                  caf::reacts_to<caf::flush_atom>>;

// The folder of checkpoints.
using CheckpointActor = caf::typed_actor<caf::reacts_to<CheckpointerTask>>;

// Whether the call reads so few ids that nearly all its time is spent in queues.
bool is_small_read(const AnyCall& call);

// If the actor waits for a worker, it goes ahead of others. Its messages keep their order.
void hurry(caf::abstract_actor* actor);

CoordinatorActor spawn_coordinator(caf::actor_system& system, ActorContext& shared,
                                   std::shared_ptr<StoreState> state, ClusterHooks hooks);

}  // namespace embank
