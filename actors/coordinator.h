#pragma once

#include "actors/call_admission.h"
#include "actors/cluster/leader_role.h"
#include "actors/shard/shard_reads.h"

namespace embank {

// Admits each of a node's calls and hands it on: a read to ShardReads, a part of a change to the
// Participant, and a commit or a checkpoint to the node's Role. All of them queue their tasks to
// the shards from this one thread, in one order, so a read sees one version.
//
// It has no thread, clock or socket. Events come in as calls of these methods, one at a time, and
// actions go out through the Runtime.
class Coordinator {
 public:
  // Takes over what the state holds, and spawns its actors. The context and the runtime must
  // outlive it.
  Coordinator(const NodeContext& context, Runtime& runtime, StoreState& state);

  // Each call is answered through itself, now or on a later event.
  void submit(std::span<const AnyCall> calls);
  void on_prepared(const Prepared& prepared);
  void on_logged(const Logged& logged);
  void on_news(const JobNews& news);
  void on_peer(const PeerEvent& event);

  // Ends the waiting calls whose deadline has passed or whose caller is gone. Call it when a caller
  // goes, and at next_deadline(), which any event can move.
  void tick(Clock::time_point now);
  // The largest time there is, if nothing is due.
  Clock::time_point next_deadline() const;

  // Ends the calls that wait for others, and refuses new ones.
  void shut_down();

  const Catalog& catalog() const { return node_.catalog; }

 private:
  std::unique_ptr<Role> make_role();
  void open_epoch(StoreState& state);
  void receive(const AnyCall& call);
  void begin(const AnyCall& call);
  void start(const CallPtr<Hello>& call);
  void start(const CallPtr<Describe>& call);
  void start(const CallPtr<Change>& call);
  void start(const CallPtr<Resolve>& call) { leader().pipeline().resolve(call); }
  template <class Request>
  void start(const CallPtr<Request>& call);
  LeaderRole& leader();
  void finish_event();

  Runtime& runtime_;
  Sequencer sequencer_;  // On a member, a copy that follows the lead's decisions.
  NodeState node_;
  ShardSet shards_;
  ShardReads reads_{node_, shards_};
  WalClient wal_{node_, runtime_};
  Participant participant_{node_, shards_, wal_};
  CheckpointerClient checkpointer_{node_, sequencer_, shards_, wal_};
  LeaderRole* leader_ = nullptr;  // The role, if this node leads.
  std::unique_ptr<Role> role_ = make_role();
  CallAdmission admission_{node_, runtime_, *role_, wal_, participant_};
  Clock::time_point next_beat_;
  bool has_probed_to_stop_ = false;
};

}  // namespace embank
