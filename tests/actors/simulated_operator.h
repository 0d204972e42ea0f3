// The operator of a simulated cluster. It starts the nodes, makes mistakes with their folders, and
// acts on their refusals to start. It accepts a loss only after it has destroyed something.
#pragma once

#include "tests/actors/simulated_cluster.h"

namespace embank::testing {

class SimulatedOperator {
 public:
  SimulatedOperator(SimulatedCluster& cluster, const StorageSettings& storage);

  void start(NodeNumber node);

  // Makes a mistake that can be undone: gives a node an empty folder or another node's, fills a
  // log's disk, or unmounts the checkpoints. It unmounts them only if the store `holds_pushes`,
  // because such a store must notice that even when it starts.
  void make_mistake(NodeNumber node, bool holds_pushes);

  // Deletes the node's log, even while it runs.
  void wipe(NodeNumber node);
  // These two are for nodes that are not running.
  void cut_log_short(NodeNumber node);
  void damage_log(NodeNumber node);

  // Brings the mount back, and frees the disk.
  void mend_disks();
  // Mends the disks, and starts every node that needs it.
  void mend_all();

  bool has_consented() const { return has_consented_; }
  // A lead that starts on a full disk cannot log its epoch, and the next one does not know it.
  bool may_have_lost_an_epoch() const { return may_have_lost_an_epoch_; }
  std::uint64_t mistakes() const { return mistakes_; }
  std::uint64_t refusals() const { return refusals_; }

 private:
  struct Node {
    std::string data_dir;
    std::string other_data_dir;
    bool was_told_of_loss = false;
    bool needs_restart = false;
  };

  void on_refusal(NodeNumber node, const Error& reason);
  void change_directory(NodeNumber node);
  void borrow_directory(NodeNumber node);
  void drop_mount();
  LogFolder log_of(NodeNumber node) const;
  // Returns the log's newest segment, and a random offset among its records.
  std::optional<std::pair<Path, std::uint64_t>> position_in_log(NodeNumber node);

  SimulatedCluster& cluster_;
  Path folder_;
  std::vector<Node> nodes_;
  std::optional<Path> mount_;  // Where the checkpoints are while they are away.
  std::string full_disk_;
  bool may_have_lost_an_epoch_ = false;
  bool is_borrowing_ = false;
  bool has_destroyed_ = false;
  bool has_consented_ = false;
  std::uint64_t mistakes_ = 0;
  std::uint64_t refusals_ = 0;
};

}  // namespace embank::testing
