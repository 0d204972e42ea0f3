#pragma once

#include <memory>

namespace embank {

// The way to one actor, which lives for as long as its mailbox is held. The actor handles the tasks
// of one sender in the order sent, and never before the sending call has returned.
template <class Task>
class Mailbox {
 public:
  virtual ~Mailbox() = default;

  // Only for the coordinator, while it handles an event.
  virtual void send(Task task) = 0;
  // For any thread, and for tasks that get no answer.
  virtual void post(Task task) = 0;
};

template <class Task>
using MailboxPtr = std::shared_ptr<Mailbox<Task>>;

}  // namespace embank
