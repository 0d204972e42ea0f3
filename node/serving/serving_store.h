#pragma once

#include <condition_variable>
#include <thread>

#include "node/dispatch/backend.h"
#include "node/serving/checkpoint_reads.h"

namespace embank {

struct NodeContext;

// How far a follower lags behind its folder, and why.
struct FollowerState {
  std::string folder;
  Version newest_version = 0;
  std::optional<Clock::time_point> behind_since;
  std::string problem;
};

// A follower as its clients see it. Each call is answered from one version, on the thread that
// submits it, unless it has to wait. Safe for many threads.
class ServingStore final : public Backend {
 public:
  explicit ServingStore(const NodeContext& context);
  ~ServingStore() override;

  void submit(AnyCall call) override { accept(std::move(call), nullptr); }
  void submit_piece(const CallPtr<Read>& call, const std::shared_ptr<SplitRead>& split) override;
  void abandon(CallState& call) override;
  const ReplySizes& reply_sizes() const override;
  bool reads_pin_checkpoints() const override { return false; }

  // From now on no call waits.
  void shut_down();

  // The lock on the served rows. It is held throughout each call.
  FairMutex& reads() { return reads_; }

  // Serves `next` from now on. Split reads that have begun go on reading the previous version,
  // until retire_previous() is called.
  void switch_to(std::shared_ptr<const ServedVersion> next, FollowerState state);
  bool has_split_reads_of_previous();
  void retire_previous();
  // Swaps in another form of the served version, such as one with its overlays folded.
  void replace(std::shared_ptr<const ServedVersion> same);

  // A client that has seen a later version than is served waits for one whole poll of the folder.
  void begin_poll();
  void end_poll();

  void report(FollowerState state);

 private:
  struct LeasedVersion {
    std::shared_ptr<const ServedVersion> version;
    std::shared_ptr<const void> lease;  // Each split read of this version holds a copy.
  };

  struct Pending {
    AnyCall call;
    std::shared_ptr<SplitRead> split;
    std::uint64_t polls_before = 0;
  };

  void accept(AnyCall call, std::shared_ptr<SplitRead> split);
  bool try_to_finish(const Pending& pending);
  std::optional<Error> reason_to_wait(const Pending& pending, const ServedVersion* served) const;
  void check_history(Stamp seen, const ServedVersion& served) const;
  template <class Request>
  void reply_to(const CallPtr<Request>& typed, const ServedVersion& served);
  FollowerStatus status() const;
  void retry_waiting();
  void watch_deadlines();

  const NodeContext& context_;
  FairMutex reads_;
  LeasedVersion current_;
  LeasedVersion previous_;
  Lineage left_behind_;  // What was served before the follower last went back.
  FollowerState state_;
  std::uint64_t polls_begun_ = 0;
  std::uint64_t polls_ended_ = 0;
  bool shutting_down_ = false;
  std::vector<Pending> waiting_;
  std::condition_variable_any waiting_changed_;
  CheckpointReads checkpoint_reads_;
  std::thread deadline_watcher_;
};

}  // namespace embank
