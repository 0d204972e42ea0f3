#pragma once

#include <set>

#include "node/serving/followed_folder.h"
#include "node/serving/pacing.h"
#include "node/serving/serving_store.h"

namespace embank {

// Keeps a ServingStore at the newest checkpoint that it can load, by polling a folder on a thread
// of its own. The context and the store must outlive it.
class CheckpointWatcher {
 public:
  // These are called on the watcher's thread.
  struct Hooks {
    std::function<void(const Progress&)> on_first_load;  // Until `ready` is called.
    std::function<void(const ServedVersion&)> ready;     // Once, for the first version.
    std::function<void(const std::string&)> inform;
    std::function<void(const Error&)> give_up;  // There will never be anything to serve.
  };

  CheckpointWatcher(const NodeContext& context, const Path& path, ServingStore& store, Hooks hooks);
  // Cancels any load in progress.
  ~CheckpointWatcher();

 private:
  struct LoadFailure {
    Error error;
    Clock::time_point retry_at;
  };

  void run();
  bool sleep_for(Clock::duration length);
  void poll();
  std::optional<std::string> catch_up(const Survey& survey);
  void note_lag(const Survey& survey);
  bool is_behind_served(const Manifest& manifest) const;
  bool is_served_abandoned(const Survey& survey) const;
  bool is_wanted(const Manifest& manifest, const Survey& survey) const;
  void announce_rollback(const Manifest& target);
  void move_to(const StoredCheckpoint& target, const Survey& survey);
  std::shared_ptr<const ServedVersion> load(std::span<const StoredCheckpoint> links);
  void serve(std::shared_ptr<const ServedVersion> next, const Survey& survey);
  void fold();
  bool is_news(const std::string& text);
  void warn_once(const std::string& text);

  const NodeContext& context_;
  Pacer pacer_;
  std::shared_ptr<ReadableFiles> files_;
  FollowedFolder folder_;
  ServingStore& store_;
  Hooks hooks_;
  Progress progress_;
  std::shared_ptr<const ServedVersion> served_;
  FollowerState state_;
  std::string fingerprint_;
  Clock::time_point surveyed_at_;
  Clock::duration survey_pause_{};  // Between surveys of a folder that seems unchanged.
  std::map<std::uint64_t, LoadFailure> load_failures_;
  std::set<std::string> warned_;  // The warnings given in this survey.
  std::set<std::string> warned_before_;
  bool has_warned_ = false;  // Since the newest checkpoint was last served.

  std::mutex mutex_;
  std::condition_variable stop_requested_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace embank
