#pragma once

#include <kj/async-unix.h>

#include <vector>

#include "base/poller.h"

namespace embank {

// An event loop that polls for a moment before it sleeps, if bytes have just moved: a client in a
// loop sends its next call at once. It belongs to the thread that makes it.
class PollingPort final : public kj::UnixEventPort {
 public:
  // Something that waits for shared memory, which gives no event while the loop is awake.
  class Polled {
   public:
    // Goes on if it can.
    virtual void look() = 0;
    // The loop is about to sleep, and stops polling it.
    virtual void request_wakeup() = 0;

   protected:
    ~Polled() = default;
  };

  kj::WaitScope& scope() { return scope_; }

  void note_traffic() { had_traffic_ = true; }
  void add(Polled& polled);
  void remove(Polled& polled) { std::erase(polled_, &polled); }

  bool wait() override;
  bool poll() override;

 private:
  Poller poller_;
  bool had_traffic_ = false;
  std::vector<Polled*> polled_;
  kj::EventLoop loop_{*this};
  kj::WaitScope scope_{loop_};
};

}  // namespace embank
