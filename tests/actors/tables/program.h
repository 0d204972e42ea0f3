#pragma once

#include <list>

#include "client/session/session.h"
#include "tests/actors/simulated_transport.h"
#include "tests/actors/tables/timeline.h"

namespace embank::testing {

// How often each thing of note has happened, so that a test can tell that it did.
using Tally = std::map<std::string, std::uint64_t>;

// A program that trains, alters, renames and loads tables on the simulated cluster, one call at a
// time, through the client library's Session and router. It checks every answer against the
// timeline. It may die at any moment, and is then started again.
class TableProgram {
 public:
  // One with a rank mostly pushes. One without never does, and also takes, tags and restores
  // checkpoints.
  TableProgram(SimulatedCluster& cluster, Timeline& timeline, Tally& tally,
               std::optional<std::uint32_t> rank, bool names_rounds);

  // Call it with each beat. Without `may_begin`, it only ends what it has begun.
  void beat(bool may_begin);
  // Lets it go on. Call it after each step of the cluster.
  void run() { threads_.run(); }
  bool is_idle() const { return !is_busy_; }
  // Its connections close, and a call that it is in gets no further.
  void die();

  // For a cluster without faults: reads every table, alters it and renames it. None of that may
  // fail.
  void begin_last_work();
  // Every tag that it was promised, and did not remove, must name its checkpoint.
  void check_tags(const CheckpointFolder& folder) const;

 private:
  class Recorder;

  struct Process {
    ClientHost host;
    std::shared_ptr<Session> session;
    std::map<std::string, TableInfo> known;
    Timeline::Deed deed = 0;  // The one that it is at.
  };

  void start_process();
  void start(std::function<void()> work);
  Process& process() { return processes_.back(); }
  template <class Request>
  typename Request::Reply call(const Request& request);
  // After not_found, it learns the tables again and has `make` give the change once more.
  ChangeReply commit(const char* what, const std::function<Operation()>& make);

  void do_anything();
  void describe();
  void read(const TableInfo& table);
  void create();
  void push();
  void alter(const std::string& name, const std::string& options);
  void adopt(const std::string& name);
  void load();
  void administer();
  void restore(const CheckpointFolder& folder);
  JobReply run_job(JobRequest job);

  std::string any_name();
  TableSpec any_spec(const std::string& name);
  TableInfo known(const std::string& name);
  TablePart some_rows(const TableInfo& table, bool with_values);
  StepOptions some_step(const TableInfo& table);
  AssignRows some_assign(const TableInfo& table);

  SimulatedCluster& cluster_;
  Timeline& timeline_;
  Tally& tally_;
  std::optional<std::uint32_t> rank_;
  bool names_rounds_;
  bool forces_ = cluster_.chance(40);  // Whether some of its restores are forced.
  std::list<Process> processes_;       // The last is the present one.
  bool is_busy_ = false;
  std::uint64_t jobs_ = 0;
  std::map<std::string, std::string> tags_;  // The ids of their checkpoints.
  SimulatedThreads threads_;  // Last, because its destructor runs the calls that are left.
};

}  // namespace embank::testing
