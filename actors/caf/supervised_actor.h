#pragma once

#include <caf/actor_system.hpp>
#include <caf/typed_event_based_actor.hpp>

#include "actors/caf/interfaces.h"

namespace embank {

// The base of every actor of a store. CAF would let one that throws end quietly, and leave all who
// wait for it waiting. Here the supervisor hears of it.
template <class Handle>
class SupervisedActor : public Handle::base {
 protected:
  // `name` is for a message, such as "a shard".
  SupervisedActor(caf::actor_config& config, ActorContext& shared, const char* name)
      : Handle::base(config), shared_(shared), name_(name) {
    // For what CAF itself throws on the way to a handler.
    this->set_exception_handler([this](std::exception_ptr& cause) -> caf::error {
      shared_.supervisor.report_death(name_, cause);
      return caf::exit_reason::unhandled_exception;
    });
  }

  // Each handler does its work through this. It is left undone once the store has failed.
  template <class Work>
  void supervised(Work&& work) {
    shared_.supervisor.run(name_, std::forward<Work>(work));
  }

  template <class Message>
  void tell(const caf::actor_addr& coordinator, Message message) {
    if (const auto alive = caf::actor_cast<CoordinatorActor>(coordinator)) {
      this->send(alive, std::move(message));
    }
  }

  ActorContext& shared_;

 private:
  const char* name_;
};

}  // namespace embank
