#pragma once

#include "actors/commit/writers.h"
#include "storage/checkpoint/manifest.h"

namespace embank {

// Judges whether going back to a checkpoint would undo somebody else's work. Each answer is about
// the store as it stands at that moment.
class RestoreGuard {
 public:
  RestoreGuard(const NodeState& node, const Writers& writers,
               std::shared_ptr<const Manifest> target, const Author& caller, RestoreOptions options)
      : node_(node),
        writers_(writers),
        target_(std::move(target)),
        caller_(caller),
        options_(std::move(options)) {}

  // The last version that the store and the checkpoint have in common. It is below the checkpoint's
  // own if an earlier restore has abandoned that.
  Version shared_version() const;

  // Whether tables outside the caller's scope would change.
  bool exceeds_scope() const { return !foreign_changes().empty(); }
  // That, or a connected client of another job has made a change that would be undone.
  std::optional<Error> refusal() const;
  // For how long the hosts of all such clients have been silent. It is 0 if there is none.
  std::chrono::milliseconds silence() const;

 private:
  struct Difference {
    std::string text;  // Such as "table 'users' (dropped)".
    bool is_in_scope = false;
  };

  struct Obstacle {
    const Writers::Writer* writer = nullptr;
    Version last_change = 0;
  };

  std::vector<Obstacle> other_jobs() const;
  std::vector<Difference> differences() const;
  std::vector<std::string> foreign_changes() const;

  const NodeState& node_;
  const Writers& writers_;
  std::shared_ptr<const Manifest> target_;
  Author caller_;
  RestoreOptions options_;
};

}  // namespace embank
