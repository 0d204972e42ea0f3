@0xf038a3d8b47aecc4;
# The protocol of an embank node. These comments are its specification.
#
# Connect with two-party Cap'n Proto RPC over TCP. The bootstrap capability is a `Store`.
#
# Access. If the node has a token, show within ten seconds that you have it: by `greet` and `prove`,
# which keep it secret, or by `login`, which sends it. Other calls may follow at once. Until then
# they get `unauthorized`, and a message over 8 KiB closes the connection. If the node has a
# certificate, speak TLS.
#
# Numbers. Ids and matrices travel as `Data`: little-endian, row-major, with no padding. An id is an
# int64, and any value is valid. Every other number is a float32, whatever dtype a table stores,
# unless a call asks for another `NumberType`.
#
# Errors. A call that is refused still returns: check `status.error` in every reply. A refused
# change has changed nothing. An RPC exception means that the connection broke or that a message was
# malformed, and leaves the outcome of a change unknown: see `ChangeId`.
#
# Versions. Each change takes the store's next version, for all its tables at once. On a single
# node, a reply is read from one version, which includes every change that was answered before the
# call was sent.
# Changes sent on one connection, with one client id or none, are committed in that order, except
# that others overtake a push that waits for its round. Reads are always safe to retry.
#
# Sizes. Keep the ids and numbers of one message, in either direction, within `maxPayloadBytes`.
# A read with a larger reply is refused: split it. A larger change goes through `beginSplit`.
# A list has at most 262,144 elements. A message over 64 MiB, of more than 512 segments, or nested
# more than 32 deep closes the connection, with an abort that says why. So does any use of the RPC
# protocol beyond calls of the bootstrap capability.
#
# Clusters. Any node takes any call, and routes it for you. Each node reads its part from one
# version: the reply's, or a later one. So a read can see a push on one node and not yet on another.
# All parts include the changes up to `minVersion` and the context's version. To spare the extra
# hop, route calls yourself: see `Routing`.
#
# Flow. A node reads no further call from a connection while about 64 MiB of its requests and
# replies, or 2,048 of its calls, are outstanding. Read replies as they come. While all connections
# together hold the node's max_bytes_in_flight, large messages wait, large reads get `busy`, and a
# connection that holds memory and moves no bytes is closed. At max_connections, an idle one is.
# The bytes of a push that names its round count for neither limit, so one connection can bring all
# the ranks. Such pushes may get `busy` once they hold max_bytes_in_flight of their own.
#
# Bags. The node deals in rows. A client pools the rows that it pulled, and spreads a bag's gradient
# over its ids, so a bag is summed in one place whatever the layout.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("embank::schema");

const maxPayloadBytes :UInt64 = 33554432;

interface Store {
  hello @0 (context :Context, layoutOnly :Bool)
      -> (status :Status, client :UInt64, settings :Settings);
  # Gives a new client id, for `ChangeId`. No other call needs it. With `layoutOnly`, a node of a
  # cluster gives just its settings, and needs no other node for that.

  describe @1 (context :Context, tables :List(Text), everything :Bool, usage :Bool,
               activity :Bool)
      -> (status :Status, settings :Settings, tables :List(TableInfo), dense :List(DensePart),
          denseSteps :UInt64, waitingPushes :UInt64, storage :Storage, nodes :List(NodeStatus),
          memory :Memory, follower :Follower, problem :Text, drafts :List(TableInfo),
          activity :List(TableActivity), readOnly :Bool);
  # Describes the named tables. With `everything`: all tables, oldest first, and the names and
  # shapes of the dense parameters, the `drafts`, and `storage` if the node has a directory.
  # With `usage`, each table lists its shards. With no arguments, this just reports the version.
  # `activity` has all tables, and the dense parameters. Ask for it alone. A follower gives none.
  # `readOnly` is set by a follower, and for the read-only token.
  # `waitingPushes` counts the pushes that wait for a round.
  # With both flags, a cluster gives `nodes`, and leaves out the shards of those that do not answer.
  # `memory` is one node's. Only a read-only node that follows checkpoints gives `follower`.
  # `problem` is empty unless a shard of that node has missed a change, and no longer serves.

  pull @2 ReadRequest -> ReadReply;
  # A row for each id, in order. An id that is not stored reads as its initial row.

  retrieve @3 ReadRequest -> ReadReply;
  # Like `pull`, with the optimizer's slots. A follower has none, here or in `scan`.

  contains @4 ReadRequest -> ReadReply;
  # Fills `present` alone.

  scan @5 (context :Context, table :Text, tableId :UInt64, shard :UInt32, cursor :UInt64)
      -> (status :Status, rows :Rows, cursor :UInt64);
  # A few MiB of one shard's ids, rows and slots; possibly none. Start with cursor 0, and pass each
  # reply's cursor on until it is 0 again. This is no snapshot, but an id that is stored throughout
  # comes exactly once. A cursor holds only within the epoch of its reply. In a cluster the shards
  # are numbered on from node to node, as `describe` lists them. Give `tableId`, so that an alter
  # ends the scan with `notFound`.

  pullDense @6 (context :Context, since :Int64 = -1, minVersion :UInt64) -> DenseReply;
  # All dense parameters, unless none changed after version `since`. `notFound` before `initDense`.

  moreDense @7 () -> DenseReply;
  # The next parts of this connection's latest `pullDense`, from the same version.

  createTable @8 (context :Context, change :ChangeId, table :Text, spec :Text) -> ChangeReply;
  # `table` is the name: UTF-8, of 1 to 255 bytes. `spec` is a JSON object with the keys of a
  # [tables.NAME] section of the configuration. Only "dim" is needed:
  #
  #     {"dim": 64, "optimizer": {"kind": "adagrad", "lr": 0.05}, "initializer": "zeros"}
  #
  # If the table exists, it stays as it is and `applied` is false. The keys that are given must then
  # agree with the stored spec, apart from the initializer, seed, lr, shards and device. A key that
  # is absent, within the optimizer too, is not compared. A limit that is null must be none.
  # But a table that follows its trainer, and has neither adopted an optimizer nor taken a step,
  # takes the "optimizer" that is given and no longer follows. `applied` is then true.

  dropTable @9 (context :Context, change :ChangeId, table :Text, draftId :UInt64) -> ChangeReply;
  # If `draftId` is not 0, this drops that draft, and leaves a table of the same name alone.

  push @10 (context :Context, change :ChangeId, tables :List(TablePart), dense :List(DensePart),
            denseStep :StepOptions, rank :Int64 = -1, split :Bool, round :Round) -> ChangeReply;
  # One optimizer step for each table named, even with no ids, and one for the dense parameters if
  # any are named. Gradients must be finite. Those of one id are added in runs of 64, in the order
  # given, and then the runs' sums in order.
  #
  # A push that has a `round` waits for the other ranks of its job, unless the node's file says
  # mode = "async". In sync mode a push without one waits too, for one push from each `rank` below
  # `gradsToWait`. A round is one version, and adds the gradients in rank order. The call returns
  # when its round commits, and a rank's next push joins the next round. If the context's timeout
  # passes first, the push is withdrawn. If the call is cancelled or its connection closes, the push
  # leaves the round, and a retry joins it again.

  assign @11 (context :Context, change :ChangeId, tables :List(TablePart), steps :Int64 = -1,
              split :Bool, digest :UInt64) -> ChangeReply;
  # Sets rows of one table. Slots not given start afresh, and the last duplicate wins. `steps`, if
  # not negative, sets the table's step count. `digest`, if not 0, is a hash of the ids and rows:
  # tables with one mark that are given one digest keep one mark.

  remove @12 (context :Context, change :ChangeId, tables :List(TablePart), split :Bool)
      -> ChangeReply;
  # Removes ids, with their rows and slots, from one table.

  initDense @13 (context :Context, change :ChangeId, dense :List(DensePart), optimizer :Text,
                 minVersion :UInt64, split :Bool) -> ChangeReply;
  # Only the first call is applied. It takes the larger of `minVersion` and the next version.
  # `optimizer` is JSON, as in a table's spec; the default is SGD.

  assignDense @14 (context :Context, change :ChangeId, dense :List(DensePart), split :Bool)
      -> ChangeReply;
  # Sets or adds dense parameters. Their slots start afresh. A shape cannot change.

  beginSplit @15 (bytes :UInt64) -> (status :Status);
  # Starts a change that is too large for one message, by declaring the bytes of all its ids and
  # numbers. Past `maxPushBytes` it is refused. Send its parts with `addParts`, and then make the
  # usual call with `split` set: the parts sent before come ahead of that call's own. The change is
  # atomic. A connection holds one split change at a time, and drops it when it closes.

  addParts @16 (tables :List(TablePart), dense :List(DensePart)) -> (status :Status);

  resolve @17 (context :Context, change :ChangeId) -> ChangeReply;
  # Settles a change whose outcome is unknown. If it was applied, the reply has its version.
  # If not, `applied` is false, and it never will be.

  checkpoint @18 (context :Context, job :UInt64, full :Bool, until :JobState = done, tag :Text,
                  purpose :CheckpointPurpose, savedTables :List(SavedTable)) -> JobReply;
  # Writes a checkpoint, with what `addExtra` has gathered on this connection. `job` is a random
  # number that names it, so a retry starts no second one. The reply comes when the job has reached
  # `until`, or after a quarter of a second: go on with `awaitJob`. One job runs at a time, and one
  # that is queued begins only while a call waits for it.
  # If `tag` is set, it moves to this checkpoint once that is whole. A tag is any name but the id of
  # a checkpoint. `savedTables` are those that a saving job uses; the node fills in their origins.

  untag @28 (context :Context, job :UInt64, tag :Text) -> JobReply;
  # Removes a tag, as a job of the same kind. An unknown one is `notFound`.

  restore @19 (context :Context, job :UInt64, target :WhichCheckpoint, options :RestoreOptions)
      -> JobReply;
  # Takes the store back to one of its checkpoints, as a job of the same kind. Leave the context's
  # epoch 0. Afterwards call `hello`, with the epoch and version of the last reply.
  # It is refused if it would undo a change by another job's client that is still connected: with
  # `conflict`, or with `invalidArgument` if the context has no `author`.

  awaitJob @20 (context :Context, job :UInt64, until :JobState = done) -> JobReply;
  # A job that failed gives its error. The node remembers the last 4,096, until it is restarted.

  addExtra @21 (name :Text, bytes :Data) -> (status :Status);
  # Appends to a part of the next checkpoint's extra. All together may have `maxPushBytes`.

  checkpoints @22 (context :Context, only :WhichCheckpoint, abandoned :Abandoned)
      -> (status :Status, checkpoints :List(CheckpointInfo));
  # The checkpoints that the store keeps, oldest first, after the abandoned ones that were asked
  # for. If `only` is set, just that one. A follower has the one that it serves, and those before.

  readCheckpoint @23 (context :Context, directory :Text, file :Text, offset :UInt64, size :UInt64)
      -> (status :Status, fileSize :UInt64, bytes :Data);
  # Up to 8 MiB of a checkpoint's manifest or tensor file. `directory` is the last part of its path.
  # The checkpoint is then not pruned for ten minutes, unless this node is a follower.

  login @24 (token :Text) -> (status :Status, readOnly :Bool);
  # Holds for this connection. White space round the token is ignored, and a node that has no token
  # takes any. After a wrong one the connection is of no more use. The read-only token allows hello,
  # describe, pull, retrieve, contains, scan, pullDense, moreDense, checkpoints and inspect, and
  # createTable for a table that exists. On a follower it also allows readCheckpoint.

  greet @25 (from :Text)
      -> (status :Status, connection :UInt64, challenge :Data, localSocket :Text);
  # Needs no token. `connection` names this connection, for `inspect`. `challenge` is for `prove`:
  # 32 random bytes that hold for this connection alone, or none if the node has no token.
  # The rest is for embank's own client. If it has dialled an address of its own host, it gives as
  # `from` the "HOST:PORT" of its end. If the node sees the same, and so no proxy lies between them,
  # it may give `localSocket`: an abstract Unix socket that leads to a connection in shared memory.

  prove @26 (proof :Data, tls :Bool) -> (status :Status, readOnly :Bool);
  # Does what `login` does, without sending the token. `tls` says whether the client speaks TLS, and
  # a node with a certificate refuses one that does not. `proof` is the HMAC-SHA256, keyed by the
  # token, of the text "client tls" or else "client tcp", followed by the challenge.

  inspect @27 (connection :UInt64)
      -> (status :Status, open :Bool, bytesReceived :UInt64, heldBack :Bool);
  # How a connection looks from the node's end. It is answered at once, so it serves as a ping. If a
  # ping gets no answer, ask on a new connection: the old one is dead if `bytesReceived` stands still
  # although it is not `heldBack` by the rules of flow. Only changes of that number have a meaning.
  # If it is not `open`, it is dead or, behind a load balancer, leads to another node.

  alterTable @29 (context :Context, change :ChangeId, table :Text, options :Text) -> ChangeReply;
  # `options` is a JSON object with some of the keys "optimizer", "dtype", "combiner",
  # "vocabulary_size", "admit_after", "max_pending", "ttl_steps" and "max_rows". null lifts a limit.
  # Rows and steps stay, and so do slots if the optimizer's kind does. It waits for a running
  # checkpoint, and is refused if rows would be lost or the new ones would not fit in memory.
  #
  # The table goes on under a new id, with the same `origin`. A call that gives the old `tableId`
  # gets `notFound` and has changed nothing: describe the table, and make the call again. A push that
  # waits for its round gets `busy`.
  #
  # A table that was created with no "optimizer", or is imported, follows its trainer until a call
  # states one. The options {"adopt": OPTIMIZER, "restart": false} give such a table an optimizer,
  # and let it go on following. `applied` is false if the table does not follow, or if it has taken
  # steps and its optimizer serves: it differs only in what `StepOptions` can set. With another kind
  # or with "restart", slots and steps start afresh. That is a `conflict` while a client of another
  # job that trains the table is connected.
  #
  # With the one key "provenance", it sets just that text, and the table keeps its id.

  renameTable @30 (context :Context, change :ChangeId, table :Text, newName :Text) -> ChangeReply;
  # `newName` must be free. Rows, slots, steps and initial rows stay. The table gets a new id, as
  # with `alterTable`.

  createDraft @31 (context :Context, change :ChangeId, table :Text, spec :Text) -> ChangeReply;
  # Like `createTable`, but makes a draft: a table that is to have this name, whether or not the name
  # is free. Only `assign`, `dropTable` and `publishDrafts` reach it, by its name and the id in the
  # reply. It counts against memory. It is dropped a few seconds after all the connections that
  # created or assigned to it have closed. If a node of a cluster routes the calls, it is dropped a
  # few seconds after the timeout of the last of them.

  publishDrafts @32 (context :Context, change :ChangeId, drafts :List(Publication)) -> ChangeReply;
  # Gives all these drafts their names, at one version, or none of them.
}

struct Publication {
  table @0 :Text;
  draftId @1 :UInt64;
  ifTaken @2 :IfTaken;  # What to do if a table has that name.
  keepsSteps @3 :Bool;  # In a merge: the table's step count stays, and does not become the draft's.
  mark @4 :UInt64;  # For a copy of a table: that table's mark. With 0, the draft keeps its own.
  provenance @5 :Text;  # Where the rows come from, in up to 1,024 bytes. A merge sets it if it is empty.

  enum IfTaken {
    keep @0;     # The table stays as it is, and the draft is dropped.
    replace @1;  # The draft takes the table's place.
    merge @2;    # The draft's rows overwrite the table's. Its other rows stay, and do not age.
    # If both follow their trainer, a table that has neither adopted an optimizer nor taken a step
    # adopts the draft's in a merge, unless `keepsSteps`.
  }
}

enum JobState {
  queued @0;
  running @1;
  started @2;  # A checkpoint's version is fixed.
  done @3;
}

struct JobReply {
  status @0 :Status;
  state @1 :JobState;
  progress @2 :UInt64;  # About the bytes handled: of this job, or while it is queued, the running one.
  checkpoint @3 :CheckpointInfo;
}

struct WhichCheckpoint {
  # Names a checkpoint by its id or a tag, or else by its version, or else the newest. A version
  # means an abandoned checkpoint only if the current history has none of that version.

  id @0 :Text;  # Or a tag.
  version @1 :Int64 = -1;
}

struct CheckpointInfo {
  id @0 :Text;
  version @1 :UInt64;
  path @2 :Text;     # On the node.
  bytes @3 :UInt64;  # Of its own files.
  full @4 :Bool;
  automatic @5 :Bool;
  created @6 :Text;  # ISO 8601, in UTC.
  purpose @7 :CheckpointPurpose;
  savedTables @8 :List(SavedTable);  # Of a save. All tables, if its job did not say.
  tags @9 :List(Text);
  abandoned @10 :Bool;   # A restore has left it behind.
  newestSave @11 :Bool;  # Of its job.
  serial @12 :UInt64;    # Counts the store's checkpoints. Unlike versions, it never goes back.
}

enum CheckpointPurpose {
  # The setting `keep` counts each kind apart.

  plain @0;
  save @1;    # A job can resume from it. So is any checkpoint with the extra "torch_state".
  backup @2;  # It is about to be copied, and pushes out only earlier backups.
  undo @3;    # A restore wrote it, to keep the state that it abandons. Not for requests.
}

struct SavedTable {
  origin @0 :UInt64;  # 0 if there was no such table.
  name @1 :Text;      # Empty for the dense parameters.
  trained @2 :Bool;   # Whether the job pushed to it.
}

enum Abandoned {
  # Which of the checkpoints that restores have left behind are listed.

  none @0;
  tagged @1;
  every @2;
}

struct Storage {
  durability @0 :Text;
  logBytes @1 :UInt64;  # Since the last checkpoint.
  checkpointDir @2 :Text;
  checkpointVersion @3 :Int64 = -1;
  checkpointRunning @4 :Bool;
  checkpointError @5 :Text;  # If the latest one failed.
  checkpointAgeSeconds @6 :Float64 = -1;  # Since that checkpoint was begun. Only on the lead.
}

struct Memory {
  limit @0 :UInt64;  # In bytes, for the node's tables.
  used @1 :UInt64;
}

struct Follower {
  folder @0 :Text;
  checkpoint @1 :Text;       # The name of the checkpoint that is served.
  newestVersion @2 :UInt64;  # Of the newest checkpoint that it has seen.
  lagSeconds @3 :Float64;    # How long it has known of a newer checkpoint than that, or 0.
  ageSeconds @4 :Float64;    # Since the served one was begun.
  problem @5 :Text;          # Why it is behind, if it cannot go on.
}

enum NumberType {
  # 16-bit numbers are rounded to the nearest, and count as four bytes towards every limit on sizes.
  # A value that does not fit is an `invalidArgument`.

  float32 @0;
  float16 @1;
  bfloat16 @2;
}

struct Context {
  # May be left out.

  epoch @0 :UInt64;
  version @1 :UInt64;
  # From the newest `Status` that the client saw. If the store no longer has that history, the call
  # fails with `rolledBack`. Epoch 0 skips the check.

  timeoutMillis @2 :UInt32 = 30000;
  # How long the node lets the call wait for a round, for `minVersion`, or for a disk that
  # has fallen behind.

  routing @3 :Routing;
  author @4 :Author;
}

struct Round {
  job @0 :UInt64;   # The same on all ranks, and on no rank of another job: draw it at random.
  rank @1 :UInt32;  # Below `size`.
  size @2 :UInt32;  # The number of ranks, from 1 to 2^20. In sync mode it must be `gradsToWait`.
}

struct Author {
  # Tells the clients of one training job from those of another, for `restore`. All clients that
  # leave it out count as one job.

  client @0 :UInt64;  # Random, not 0, and the same for as long as the client lives.

  job @1 :UInt64;
  group @2 :UInt64;
  rank @3 :Int64 = -1;
  # Clients with the same `job` are one job. So are those with different ranks, in sync mode or if
  # the one that restores has the other's `group` among its `kin`. 0 stands for none.

  changedEpoch @4 :UInt64;
  changedVersion @5 :UInt64;
  # From the reply to the client's latest change that was applied, for a lead that has restarted.
}

struct RestoreOptions {
  force @0 :Bool;         # Undo other jobs' work too.
  kin @1 :List(UInt64);   # Further jobs and groups that count as the caller's.
  scope @2 :Scope;        # If set, the restore is refused if it would change any other table.

  struct Scope {
    tables @0 :List(Text);
    # By their names in the checkpoint, or for those that it lacks, by their names now. An empty
    # name stands for the dense parameters.

    emptyTables @1 :List(Text);
    emptyAt @2 :UInt64;
    # Tables that the checkpoint lacks, and that may go unless they changed after that version.
  }
}

struct TableActivity {
  name @0 :Text;        # Empty for the dense parameters.
  origin @1 :UInt64;
  changedAt @2 :UInt64;  # The last version that changed its rows, its spec or its name.
  pushedAt @3 :UInt64;   # Its latest push, or 0. Those that `--restore` brought in do not count.
  inTraining @4 :Bool;   # Another client that has pushed to it is still connected.

  silentMillis @5 :UInt64;
  # If so, for how long no such client's host has answered. It may be half a second out of date.
}

struct Routing {
  # For a client that sends rows straight to their owners. `Settings.nodes` is the layout.
  #
  # An id's partition is the top 12 bits of SplitMix64's output for the state `id`, and its node is
  # partition * nodes / 4096, rounded down. For a table with fewer `partitionBits`, first clear the
  # partition's lower bits.
  #
  # A dense parameter's node is the XXH3-64 of its name, modulo nodes.
  #
  # Reads and `describe` concern only what the called node holds, and wait until it has heard of the
  # context's version. All other calls go to the lead.
  #
  # A change is a two-phase commit. Send each owner its `part` to prepare, and get a ticket. Then
  # send the lead the commit request (`outline`), with the tickets. Both have the same `ChangeId`,
  # and name the same tables, with their `tableId`s, in the same order.
  #
  # A part that is not committed is freed after ten seconds or more. To renew that lease, send its
  # node a push that is an empty `part` with the ticket. That gives `outdated` if the part is gone,
  # and `outOfCapacity` if it is renewed but other parts wait for its room. Give it back then, if
  # you wait for an earlier node or for one that is down, and send it again afterwards.

  node @0 :UInt32;
  nodes @1 :UInt32;
  # The called node's position and the cluster's size, as the client believes them to be. If `nodes`
  # is 0, the node routes the call.

  portion @2 :Portion;
  tickets @3 :List(Ticket);

  refusal @4 :Status;
  # In a commit request: why a part was refused. The lead aborts the change with this error, unless
  # an earlier attempt was applied, and has the parts freed. With `outdated` it only frees them.

  relayed @5 :Bool;
  # A node makes this call for a client of its own, so the connection does not stand for that client.

  enum Portion {
    whole @0;
    part @1;
    outline @2;
    # The commit request: the change without its ids and values. A push names one of its dense
    # parameters, if it has any, and other changes name all of theirs.
  }
}

struct Ticket {
  # Good for one commit request, until its node or the lead restarts.

  node @0 :UInt32;
  number @1 :UInt64;
  seal @2 :UInt64;
}

struct NodeStatus {
  state @0 :State;
  problem @1 :Text;  # Unless it is up.
  shards @2 :UInt32;
  version @3 :UInt64;

  enum State {
    up @0;
    waiting @1;  # It answers, but does not serve.
    down @2;
    broken @3;  # It serves, but one of its shards does not.
  }
}

struct Status {
  error @0 :ErrorKind;
  message @1 :Text;

  epoch @2 :UInt64;
  # Names a stretch of the store's history. Each start and each restore draws a new one. If a call
  # succeeds with another epoch than its context's, nothing that the client saw was lost.

  version @3 :UInt64;
  # The version that the reply was read from, or the newest. For `rolledBack`, the version that the
  # store went back to.
}

enum ErrorKind {
  none @0;
  invalidArgument @1;  # Fix the call.
  notFound @2;         # Fix the call.
  stalePush @3;        # Pull again and recompute.
  outOfCapacity @4;    # Free rows, memory or disk.
  unavailable @5;      # Try later. For a retry, this says nothing about the earlier attempt.
  timeout @6;          # The call waited until its timeout. A push was withdrawn.
  rolledBack @7;       # Call `hello` with this status's epoch and version, and reload the model.
  unknownClient @8;    # The node has no record to judge this `ChangeId` by, and did not apply it.
  corruptCheckpoint @9;  # Use another checkpoint.
  outcomeUnknown @10;    # The log or the way to the lead failed. Retry the change, or `resolve` it.
  outdated @11;          # Only with `Routing`: check the context and layout with the lead, and retry.
  unauthorized @12;      # Show the right token, on a new connection.
  busy @13;              # The node is at a limit, or is stopping, and did nothing. Send it again.
  conflict @14;          # A restore would undo another job's work. Leave it, or use `force`.
  postponed @15;         # An alter or a publish still waits for a checkpoint. Send it again.
}

struct Settings {
  # As in the node's configuration.

  nodeName @0 :Text;
  shards @1 :UInt32;
  sync @2 :Bool;
  gradsToWait @3 :UInt32;
  maxStaleness @4 :Int64;  # -1: no limit.
  stalenessModulation @5 :Bool;
  maxPushBytes @6 :UInt64;
  nodes @7 :List(Node);  # Empty unless there are several.
  lead @8 :UInt32;       # Its position in `nodes`.
  modeIsUnstated @9 :Bool;  # The file states no mode, so only pushes that have a `round` wait.

  struct Node {
    name @0 :Text;
    address @1 :Text;
  }
}

struct TableInfo {
  name @0 :Text;
  id @1 :UInt64;    # Never reused within a history.
  dim @2 :UInt32;
  spec @3 :Text;    # JSON, with every default filled in.
  steps @4 :UInt64;
  shards @5 :List(Shard);
  partitionBits @6 :UInt8 = 12;  # Fewer with a small max_rows or max_pending.

  origin @7 :UInt64;
  # The id that the table was created with. It stays when the table is altered or renamed, and when
  # a draft is published in its place.

  followsTrainer @10 :Bool;  # Nobody has stated its optimizer: see `alterTable`.

  mark @8 :UInt64;
  # Tables with one mark give the same row for every id, in whichever store they are. A push, an
  # assign, a remove or another dtype gives a table a new one.

  provenance @9 :Text;  # What it was published with.

  struct Shard {
    rows @0 :UInt64;
    bytes @1 :UInt64;
    gpu @2 :Int32 = -1;  # The number of the GPU that holds it, or -1 for the CPU.
    pending @3 :UInt64;   # Ids that are counted, and have no row yet.

    admissions @4 :UInt64;
    evictions @5 :UInt64;
    expirations @6 :UInt64;
    # Since the node was started or restored, and only with admit_after, ttl_steps or max_rows.
  }
}

struct ReadRequest {
  context @0 :Context;
  tables @1 :List(TablePart);  # Only `table`, `tableId` and `ids` are read.
  minVersion @2 :UInt64;       # Wait until the store has reached this version.
  rowsType @3 :NumberType;     # For the reply's `rows`. Slots stay float32.

  more @4 :Bool;
  continues @5 :Bool;
  # For a read that is split over several calls on one connection: `more` in all but the last, and
  # `continues` in all but the first. A follower then answers them from one version, unless that was
  # replaced more than five seconds ago. Other nodes ignore both.
}

struct ReadReply {
  status @0 :Status;
  tables @1 :List(Rows);  # One for each part of the request.
}

struct Rows {
  dim @0 :UInt32;
  rows @1 :Data;
  slots @2 :List(Slot);
  ids @3 :Data;      # Only from `scan`.
  present @4 :Data;  # One byte for each id: 1 if it is stored.
  rowsType @5 :NumberType;
}

struct Slot {
  name @0 :Text;
  values @1 :Data;
  width @2 :UInt32;  # Numbers for each id: `dim`, or 1 for row-wise Adagrad. Set in replies.
}

struct TablePart {
  # Several parts may name one table. In a change they count as one batch, in their order, and must
  # have the same `step`.

  table @0 :Text;
  tableId @1 :UInt64;  # If not 0, the call fails with `notFound` unless the table has this id.
  ids @2 :Data;
  values @3 :Data;     # `dim` numbers for each id: gradients for `push`, rows for `assign`.
  slots @4 :List(Slot);
  step @5 :StepOptions;

  counts @6 :Data;
  # For a push whose duplicates are summed already: a uint32 for each id, that says how often it
  # appeared. A table with admit_after counts by these. If left out, each is 1.

  valuesType @7 :NumberType;

  lastSteps @8 :Data;
  # Only in an assign to a draft with retention, so that a saved table can be built again exactly: a
  # uint64 for each id, the table's clock when the row was last touched. If `counts` is given too,
  # the ids are pending ones, with no `values`, and this is the clock when each was first counted.
  # It counts only for ids that are new to the draft. A merge keeps neither ages nor counts.
}

struct StepOptions {
  lr :union {
    stored @0 :Void;
    value @1 :Float64;  # Replaces the optimizer's, for this step.
  }

  baseVersion @2 :Int64 = -1;
  # The version that the gradients were computed from. The push's staleness is the most steps that
  # any of its tables took since. If negative, this table counts as fresh.

  hyperparameters @3 :Hyperparameters;
  # If present, these replace the optimizer's for this step. The ranks of a round must agree on them.
}

struct Hyperparameters {
  # All of them count, so give each that the optimizer's kind has, and leave the others as they are.

  momentum @0 :Float64;  # Above 0 only if the stored one is. At 0, the step leaves the slot alone.
  nesterov @1 :Bool;
  beta1 @2 :Float64 = 0.9;
  beta2 @3 :Float64 = 0.999;
  eps @4 :Float64;
  weightDecay @5 :Float64;
  couplesDecay @6 :Bool;  # For Adam: weightDecay times the row is added to the gradient.
  scalesEps @7 :Bool;     # For Adam: eps is multiplied by sqrt(1 - beta2^t).
}

struct DensePart {
  # A tensor, or a stretch of one. The stretches of a tensor follow one another, from offset 0.

  name @0 :Text;
  shape @1 :List(UInt64);  # Of the whole tensor. Empty for a scalar.
  values @2 :Data;
  offset @3 :UInt64;       # In numbers.

  rows @4 :Data;
  # Only in a push, in a tensor's first stretch: int64 positions along the parameter's first axis.
  # The tensor is then a gradient for those rows alone, and its first axis runs along them. In a sync
  # round such gradients are summed, while whole ones are averaged.
}

struct DenseReply {
  status @0 :Status;
  changed @1 :Bool;
  dense @2 :List(DensePart);
  more @3 :Bool;  # Call `moreDense` for the rest.
}

struct ChangeId {
  # Makes a change safe to retry, on any connection: a repeat gets the first attempt's outcome, and
  # is not applied again. If this is left out, every call is a new change.

  client @0 :UInt64;    # From `hello`. The node remembers the 65,536 that were active last.
  sequence @1 :UInt64;  # From 1, and higher for each new change.

  unconfirmed @2 :List(UInt64);
  # The earlier sequence numbers that are in flight, or whose outcome the client may still ask for;
  # at most 1,024. The node forgets all other earlier ones, and refuses them from then on.
}

struct ChangeReply {
  status @0 :Status;
  applied @1 :Bool;
  version @2 :UInt64;   # The version that the change took.
  table @3 :TableInfo;  # From `createTable` and `createDraft`.
  ticket @4 :Ticket;    # For a part.
}
