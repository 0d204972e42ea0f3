@0xbfc4ecabe5ea0fb0;
# What the lead of a cluster and the other nodes, its members, tell each other. These comments are
# the specification. Clients never see these messages. No rows travel in them, but for the few that
# an alter moves from one node to another.
#
# Each message is one `Message`, unpacked, in Cap'n Proto's standard framing. It states how things
# stand, and what still matters is said again with the next heartbeat. So a message may be lost,
# repeated or overtaken.
#
# Mixing releases. Nodes of two releases work together if they have the same `protocolVersion`.
# - A reader ignores the fields that it does not know, and reads a missing field as zero or empty.
#   So a field may be added only if both are safe.
# - A reader drops a whole message that has a kind, an order or a kind of change that it does not
#   know. Send a new one only to a node that has said, in a new field, that it understands it.
# - Any other change is incompatible, and takes a new `protocolVersion`.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("embank::peer_schema");

const protocolVersion :UInt32 = 4;

struct Terms {
  # The settings that must be equal on all nodes. A member sends them as it connects, and the lead
  # refuses it with the first difference. A term that only one of the two has is not compared.
  #
  # The message is preceded by the text `{"the protocol version":4}` and one zero byte. That preface
  # never changes its form, so any two releases can tell that their versions differ.

  terms @0 :List(Term);

  struct Term {
    name @0 :Text;   # Such as "[storage] durability". Users see it, and it must never be reworded.
    value @1 :Text;  # Compact JSON, or "not set". It is compared as text.
  }
}

struct Message {
  union {
    heartbeat @0 :Heartbeat;
    append @1 :Append;
  }
}

struct Heartbeat {
  # From a member to the lead, four times a second and whenever the member has news.

  incarnation @0 :UInt64;  # A random number, new with each start and each reload of the member.
  serial @1 :UInt64;       # Counts the member's heartbeats, so that an overtaken one is dropped.
  nonce @2 :UInt64;        # From the latest append. It proves that this incarnation is alive now.

  store @3 :UInt64;        # The identity of the store whose data the member has, or 0 for none.
  folderId @4 :UInt64;     # The id in its folder of checkpoints, which must be the lead's folder.
  epoch @5 :UInt64;        # The newest epoch that it knows of. See `Identity`.
  version @6 :UInt64;      # The newest version that it has applied.
  madeIn @7 :UInt64;       # The epoch in which that version was committed.
  lastRestore @8 :UInt64;  # The epoch that the latest restore it knows of opened, or 0.
  logged @9 :UInt64;       # The newest version in its log. Without a log, the same as `version`.
  checkpoint @10 :UInt64;  # The version of the newest checkpoint that it knows to be published.
  reloadedFor @11 :UInt64; # The `orderId` of the last `reload` that it took up.

  loading @12 :Bool;       # It is reloading now.
  lostPart @13 :Bool;      # A decision names a prepared part that it does not have.
  missedAppend @14 :Bool;  # It saw a gap in the decisions, and needs those after `version` again.
  acceptsLoss @15 :Bool;   # Its user lets the cluster go back to a checkpoint for what it has lost.
  logIsLost @16 :Bool;     # Its log went away while it ran, so only a checkpoint can save its rows.
  leaving @17 :Bool;       # It wants to stop, and asks for a checkpoint first. See `mayLeave`.
  failure @18 :Text;       # Why it no longer serves. Empty while it does.

  oldestTicket @19 :UInt64;   # It holds no prepared part with a lower ticket.
  expired @20 :List(UInt64);  # The tickets of parts whose lease ran out. It asks for their `voids`.

  published @21 :UInt64;  # From the latest append. It says which checkpoint `logBytes` counts from.
  logBytes @22 :UInt64;   # How much it has logged since that checkpoint.
  progress @23 :UInt64;   # Grows while it writes a checkpoint or reloads, unless it is stuck.
  files @24 :NodeFiles;   # Set once it has answered a marker, until that checkpoint is over.
  vote @25 :Vote;         # Set once it has prepared the latest append's `rewrite`, while `owed`.
}

struct RewriteRequest {
  # Asks a member whether its shards can take a change that rewrites tables, such as an alter, and
  # to reserve the room. The lead commits nothing else meanwhile. The member keeps the room until
  # the decision comes, or an append without this request.

  id @0 :UInt64;             # New for each request of an epoch. It replaces any earlier one.
  version @1 :UInt64;        # The member prepares once it has reached this version.
  owed @2 :Bool;             # False once the lead has the vote.
  commitRequest @3 :Data;    # As in a decision. Most repeats of a large request have neither of these.
  moved @4 :Data;            # As in a decision. A second request brings what the first votes gave.
}

struct Vote {
  request @0 :UInt64;  # The id of the `RewriteRequest`.
  error @1 :UInt8;     # 0, or the `ErrorKind` of the refusal, as in embank.capnp.
  message @2 :Text;
  leaving @3 :Data;    # The rows that belong to other nodes afterwards, like a decision's `moved`.
                       # Empty in the answer to a second request.
}

struct NodeFiles {
  # The files that a member wrote for a checkpoint, for the lead to move into it. Shards and files
  # are described as in a manifest: see docs/checkpoint-format.md.

  checkpoint @0 :UInt64;  # The id from the marker.
  node @1 :UInt32;        # The writer's position in the cluster's map, from 0.
  failure @2 :Text;       # Why there are no files. Empty if they were written and synced.
  diskFull @3 :Bool;      # Whether that failure is a lack of room.
  tables @4 :List(Table); # In the manifest's order, and then its drafts.
  dense @5 :List(File);   # One file, or none if the checkpoint stores no dense parameters.

  struct Table {
    shards @0 :List(Shard);
  }

  struct Shard {
    firstPartition @0 :UInt32;
    endPartition @1 :UInt32;
    rows @2 :UInt64;
    removed @3 :UInt64;
    pending @4 :UInt64;
    files @5 :List(File);
  }

  struct File {
    name @0 :Text;
    size @1 :UInt64;
    checksum @2 :UInt64;
  }
}

struct Append {
  # From the lead to one member: the answer to a heartbeat, or new decisions, or both.

  member @0 :UInt32;       # The receiver's position in the cluster's map.
  incarnation @1 :UInt64;  # The receiver's. Any other incarnation drops the message.
  epoch @2 :UInt64;        # The lead's current epoch.
  serial @3 :UInt64;       # Counts the lead's appends, so that an overtaken one is dropped.
  heard @4 :UInt64;        # The latest heartbeat's serial. A replaced lead's is out of date.
  nonce @5 :UInt64;        # For the member to repeat in its heartbeats.

  order @6 :Order;
  orderId @7 :UInt64;  # Changes with the epoch and the newest checkpoint. See `reloadedFor`.
  reason @8 :Text;     # For `wait`, `leave` and `lost`. Users see it.

  enum Order {
    answer @0;  # Send a heartbeat with this nonce.
    wait @1;    # Do not serve: the cluster must first go back to a checkpoint.
    reload @2;  # Load the store again from the folder of checkpoints.
    leave @3;   # The member is refused.
    lost @4;    # The member is refused because it has lost changes. Only a new start can mend that.
    follow @5;  # Serve. Only this order comes with an identity, decisions and voids.
  }

  identity @9 :Identity;          # Set until a heartbeat shows that the member has this epoch.
  after @10 :UInt64;              # The version just before the first decision.
  decisions @11 :List(Decision);  # In the order of their versions. The lead has logged them all.

  voids @12 :List(UInt64);
  voidAfter @13 :UInt64;
  # No decision after version `voidAfter` names one of the tickets in `voids`. So the member frees
  # those parts once it has reached that version.

  marker @14 :Marker;          # Set while a checkpoint is being written.
  published @15 :UInt64;       # The id of the latest checkpoint that this epoch published, or 0.
  keepsLog @16 :Bool;          # That checkpoint lies in a stand-in folder, so delete no log for it.
  checkpointError @17 :Text;   # Why the latest checkpoint failed. Empty if it did not.
  mayLeave @18 :Bool;          # A `leaving` member may stop now.
  rewrite @19 :RewriteRequest;
}

struct Identity {
  # Names a store and its history. An epoch is a stretch of that history: each start of the lead
  # and each restore opens one.

  store @0 :UInt64;
  epochs @1 :List(Epoch);  # The epochs that lead to the present, oldest first.

  struct Epoch {
    id @0 :UInt64;
    start @1 :UInt64;   # The last version that it shares with the epoch before it.
    restored @2 :Bool;  # Whether a restore opened it.
  }
}

struct Marker {
  # Tells a member to write its files for a checkpoint, with its rows exactly as of `version`.

  checkpoint @0 :UInt64;  # The checkpoint's id.
  version @1 :UInt64;
  isIncrement @2 :Bool;   # If so, write only what changed after the version `parent`.
  parent @3 :UInt64;
  owed @4 :Bool;          # False once the lead has this member's files, or has given up on them.
}

struct Decision {
  # One committed version.

  version @0 :UInt64;
  changes @1 :List(ChangeId);  # At least one. A sync round has one for each rank, in rank order.
  steps @2 :List(Step);        # For a push: one for each table, in rising order of the tables' ids.
  tickets @3 :List(UInt64);    # The receiver's own prepared parts to apply, in rank order.

  commitRequest @4 :Data;
  # For any change but a push: the change without its ids and numbers, as the body of the log's
  # change record with ticket 0. See docs/checkpoint-format.md. Every release reads that format.

  moved @5 :Data;
  # The rows that change their node in an alter, as a record's body that has only the log's list of
  # moved rows. Empty if there are none.

  struct ChangeId {
    # As in embank.capnp.
    client @0 :UInt64;
    sequence @1 :UInt64;
    unconfirmed @2 :List(UInt64);
  }

  struct Step {
    table @0 :UInt64;   # The table's id. The largest UInt64 stands for the dense parameters.
    number @1 :UInt64;  # Which of that table's optimizer steps this is.
    lr @2 :Float64;     # The learning rate, which is finite.
    ranks @3 :UInt32;   # At least 1. Dense gradients are divided by it.
    hyperparameters @4 :Hyperparameters;  # If absent, those of the table's optimizer hold.
  }

  struct Hyperparameters {
    # As in embank.capnp.
    momentum @0 :Float64;
    nesterov @1 :Bool;
    beta1 @2 :Float64;
    beta2 @3 :Float64;
    eps @4 :Float64;
    weightDecay @5 :Float64;
    couplesDecay @6 :Bool;
    scalesEps @7 :Bool;
  }
}
