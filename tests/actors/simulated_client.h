#pragma once

#include <list>

#include "client/session/session.h"
#include "tests/actors/ledger.h"
#include "tests/actors/simulated_transport.h"

namespace embank::testing {

// A training program on the simulated cluster. It makes random calls through the client library's
// own Session and router, at times from two threads, and writes into the ledger what they tell it.
// In the middle of a call it may be interrupted, close its store, or die and be replaced.
class SimulatedClient {
 public:
  // With a `round`, most of its pushes name that.
  SimulatedClient(SimulatedCluster& cluster, Ledger& ledger, std::uint32_t rank,
                  std::optional<Round> round);

  // Call it with each beat. Without `may_begin`, it only settles what it has begun.
  void beat(bool may_begin);
  // Lets its threads go on. Call it after each step of the cluster.
  void run() { threads_.run(); }
  // Has it make one more call that succeeds, and so hear of any rollback that it has missed.
  void make_last_call() { owes_last_call_ = true; }
  bool is_idle() const { return calls_ == 0 && doubts_.empty() && !owes_last_call_; }

 private:
  struct Process {
    ClientHost host;
    std::shared_ptr<Session> session;
    std::size_t calls = 0;
    bool is_interrupted = false;
    bool has_dense = false;
    std::size_t rollbacks = 0;
    bool knows_tables = false;
    std::vector<TableInfo> tables;  // As it last heard of them.
    // Its acknowledged pushes, less those that it has heard a rollback undo.
    std::vector<std::size_t> kept_pushes;
  };

  // A push that ended in UnknownOutcome.
  struct Doubt {
    Process* process;
    std::size_t push;
    std::size_t rollbacks;  // Of the process, when the push began.
    UnknownOutcome error;
  };

  void start_process();
  void disturb();
  // Runs the call on a thread of its own. The call may throw whatever the client library may.
  void start(Process& process, std::function<void()> call);
  template <class Call>
  void in_context(Process& process, Call call);

  void any_call(Process& process);
  void init_dense(Process& process);
  void alter(Process& process);
  void pull(Process& process);
  void push(Process& process);
  void resolve(const Doubt& doubt);
  void acknowledge(Process& process, std::size_t push, std::size_t rollbacks, Stamp stamp);
  Change make_push(const std::vector<TableInfo>& tables, std::size_t push);

  SimulatedCluster& cluster_;
  Ledger& ledger_;
  std::uint32_t rank_;
  std::optional<Round> round_;
  std::list<Process> processes_;  // The last is the present one.
  std::list<Doubt> doubts_;
  std::size_t calls_ = 0;
  bool owes_last_call_ = false;
  SimulatedThreads threads_;  // Last, because its destructor runs the calls that are left.
};

}  // namespace embank::testing
