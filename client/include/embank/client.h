// The C++ client. Build with `pkg-config --cflags --libs embank` and -std=c++20.
//
//   auto store = embank::Store::connect("127.0.0.1:7400");
//   auto users = store.create_table({.name = "users", .dim = 64});
//   embank::Array<float> rows = users.pull(ids);
//   users.push(ids, grads);
//
// Matrices are row-major float32. A call has finished with the spans that it was given by the time
// it returns. Failures are thrown as embank::Error; a change that fails has changed nothing, unless
// the error is an UnknownOutcome. Every call ends within the store's timeout, retries included.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>

#include "embank/data.h"
#include "embank/error.h"
#include "embank/jobs.h"
#include "embank/spec.h"

namespace embank {

class Accelerator;
class Checkpoint;
class CheckpointChain;
class ClientState;
class DraftState;
class Transport;
struct Numbering;
struct QueuedPush;
struct SummedGradient;

// A change reached its deadline with no answer, so it may or may not have been applied. Do not send
// it again before asking.
class UnknownOutcome : public Error {
 public:
  UnknownOutcome(const Error& cause, std::function<std::optional<Version>()> resolve)
      : Error(cause), resolve_(std::move(resolve)) {}

  // The change's version, or nothing, and then it will never be applied. Throws while the node is
  // still out of reach, and may be called again.
  std::optional<Version> resolve() const { return resolve_(); }

 private:
  std::function<std::optional<Version>()> resolve_;
};

// Pushes from push_async failed, and nobody had read their errors. Its kind is the most severe
// one's.
class EarlierPushFailed : public Error {
 public:
  EarlierPushFailed(const Error& summary, std::vector<std::exception_ptr> errors, bool in_doubt)
      : Error(summary), errors_(std::move(errors)), in_doubt_(in_doubt) {}

  // Each push's own error, oldest first.
  const std::vector<std::exception_ptr>& errors() const { return errors_; }
  // Whether some of them are an UnknownOutcome. Only flush and close set this: a push that throws
  // EarlierPushFailed was itself not sent.
  bool in_doubt() const { return in_doubt_; }

 private:
  std::vector<std::exception_ptr> errors_;
  bool in_doubt_;
};

// `automatic` uses shared memory to reach a node on the same host, and TCP for any other.
enum class TransportChoice : std::uint8_t { automatic, tcp };

struct ClientOptions {
  std::chrono::duration<double> timeout{30};
  std::optional<std::uint32_t> rank;  // Needed in sync mode.
  // Called every 50 ms on a thread that waits. What it throws ends the call.
  std::function<void()> check_interrupt;
  // Called while a checkpoint or a restore is awaited, with the bytes that it has handled.
  std::function<void(std::uint64_t)> on_progress;
  // Needed for arrays on a GPU. Only builds that link gpu/, such as the Python package, have one.
  const Accelerator* accelerator = nullptr;
  // How pulled rows and the tables' summed gradients travel over RPC.
  DType wire_dtype = DType::float32;
  // Default: $EMBANK_TOKEN, or what the file $EMBANK_TOKEN_FILE holds. Empty for none.
  std::optional<std::string> token;
  // Speak TLS, and trust the authorities of this PEM file. Default: $EMBANK_CA_FILE. Empty for
  // none.
  std::optional<std::string> ca_file;
  TransportChoice transport = TransportChoice::automatic;
};

// Ids of one table: a row for each, or with `offsets`, a pooled row for each bag.
struct Feature {
  std::string table;
  std::span<const Id> ids;
  // One more than there are bags. Bag b holds ids[offsets[b]] to ids[offsets[b + 1] - 1].
  std::optional<std::span<const std::int64_t>> offsets;
  std::optional<std::span<const float>> weights;  // One for each id.
  std::optional<Combiner> combiner;               // Default: the table's.
  // Set if these arrays, and the gradients or `out`, lie on a GPU. The call is then ordered on that
  // stream. All features of one table in a call must agree.
  std::optional<DeviceStream> stream;

  std::size_t rows() const { return offsets ? offsets->size() - 1 : ids.size(); }
};

struct Lookup {
  Feature feature;
  std::optional<std::span<float>> out;  // Where the rows go. Default: a new array.
  Numbering* numbering = nullptr;       // Only embank's own layers set this.
};

struct Matrix {
  std::uint32_t dim = 0;
  Array<float> values;
};

struct Pulled {
  std::vector<Matrix> matrices;  // One for each lookup.
  // The rows hold every change up to `version`, and none after `newest_version`. The two can differ
  // if the call spanned the nodes of a cluster, or was too large for one message.
  Version version = 0;
  Version newest_version = 0;
};

// One gradient for each row that pulling the feature gives.
struct Gradient {
  Feature feature;
  std::span<const float> values;
  const SummedGradient* summed = nullptr;  // Only embank's own layers set this.
};

struct TensorView {
  std::string name;
  Shape shape;
  std::span<const float> values;
  // In a push: the tensor is a gradient for these positions along the parameter's first axis.
  std::optional<std::span<const Id>> rows;
};

// A value for all of a push, which single tables or the dense parameters can override.
template <class T>
struct PerTable {
  std::optional<T> all;
  std::map<std::string, T> tables;
  std::optional<T> dense;
};

// Applied whole, at one version. The gradients of one table are summed into one update.
struct Push {
  std::vector<Gradient> gradients;
  std::vector<TensorView> dense;
  PerTable<double> lr;             // Default: this client's for the table.
  PerTable<Version> base_version;  // Default: this client's latest pull of it.
  // For a caller that works out `lr` from the tables' specs: the Store::tables_revision as of which
  // it did so. The push then throws TablesChanged rather than apply that lr to another optimizer.
  std::optional<std::uint64_t> revision;
  std::map<std::string, Hyperparameters> hyperparameters;  // By table. Default: its optimizer's.
  std::optional<Round> round;  // Its rank counts here, and not that of ClientOptions.
};

// See Push::revision. Nothing was sent.
class TablesChanged : public std::runtime_error {
 public:
  TablesChanged() : std::runtime_error("a table has changed since the push's lr was chosen") {}
};

struct DenseSnapshot {
  // The tensors hold every change up to this. In a cluster, some may be from a later version.
  Version version = 0;
  std::vector<Tensor> tensors;
};

// The result of Store::push_async.
class PendingPush {
 public:
  explicit PendingPush(std::shared_ptr<QueuedPush> push) : push_(std::move(push)) {}

  bool done() const;
  // Waits, and returns the version or throws. The error then counts as read.
  Version get() const;
  // Like get(), but the store still raises the error if nobody calls get().
  Version peek() const;

 private:
  std::shared_ptr<QueuedPush> push_;
};

struct CheckpointOptions {
  bool full = false;  // If not, it may be an increment.
  // A name for the checkpoint, which is then never pruned. It is taken from any that has it now.
  std::optional<std::string> tag;
  CheckpointPurpose purpose = CheckpointPurpose::plain;
  std::vector<SavedTable> saved_tables;  // For a save. The store fills in their origins.
};

// A checkpoint whose version is fixed, and which is being written.
class PendingCheckpoint {
 public:
  PendingCheckpoint(std::shared_ptr<ClientState> client, std::uint64_t job, Version version)
      : client_(std::move(client)), job_(job), version_(version) {}

  Version version() const { return version_; }
  // Waits until it is published. The timeout bounds the time without progress.
  CheckpointInfo wait() const;

 private:
  std::shared_ptr<ClientState> client_;
  std::uint64_t job_;
  Version version_;
};

// Pages of what a table stores, of a few MiB each. It is no snapshot, but each id that is stored
// throughout comes exactly once. An alter ends it with an error. For one thread at a time.
class Scanner {
 public:
  explicit Scanner(std::function<std::optional<Rows>()> next) : next_(std::move(next)) {}

  // Gives nothing at the end. The timeout bounds each page.
  std::optional<Rows> next() const { return next_(); }

 private:
  std::function<std::optional<Rows>()> next_;
};

// The options of Table::alter. One that is not set stays as it is.
struct Alteration {
  // Set it to kNoLimit to lift the limit.
  using Limit = std::optional<std::optional<std::uint64_t>>;
  static constexpr Limit kNoLimit{std::in_place};

  std::optional<Optimizer> optimizer;
  std::optional<DType> dtype;
  std::optional<Combiner> combiner;
  Limit vocabulary_size;
  std::optional<std::uint32_t> admit_after;
  std::optional<std::uint64_t> max_pending;
  Limit ttl_steps;
  Limit max_rows;
};

// A learning rate by which one client overrides a table's stored one.
struct OwnLr {
  std::string table;  // The name under which it was last seen.
  double lr = 0;
  // Which table and optimizer it is for. Left empty, they are those of the table's next use.
  std::uint64_t origin = 0;
  std::uint64_t seed = 0;
  std::string optimizer;
  std::uint64_t ended_by = 0;  // The table's id after an alter that ended this rate, if one did.
};

// A handle to whichever table has this name. Cheap to copy, and safe to share between threads.
class Table {
 public:
  Table(std::shared_ptr<ClientState> client, std::string name)
      : client_(std::move(client)), name_(std::move(name)) {}

  const std::string& name() const { return name_; }
  TableSpec spec() const;
  // Comes from this client's cache, so it usually needs no round trip.
  std::uint32_t dim() const;
  std::uint64_t size() const;
  // Counts the shards on all nodes, while the spec's `shards` is the number on one.
  std::uint32_t num_shards() const;
  std::uint64_t steps() const;
  // What this client's pushes use: the stored lr, unless create_table or set_lr has given another
  // since an alter last changed the optimizer's kind or lr.
  double lr() const;
  // The lr by which this client overrides the stored one, if any.
  std::optional<double> own_lr() const;
  void set_lr(std::optional<double> lr) const;

  // What this client has learned of the table since the last rollback. It never asks the node.
  struct Known {
    TableSpec spec;
    double lr = 0;
    bool was_changed = false;  // Whether it was altered or renamed since it was created.
  };
  std::optional<Known> last_known() const;

  // Changes options while training goes on: the calls of all clients follow by themselves. Rows and
  // steps stay, and so do slots if the optimizer's kind does. It is refused if rows would be lost,
  // or would not fit in memory.
  Version alter(const Alteration& options) const;
  // The same with a JSON object, in which null lifts a limit.
  Version alter_from_json(const std::string& options) const;

  // An id that is not stored reads as its initial row. Reading stores nothing.
  Array<float> pull(std::span<const Id> ids) const;
  Rows retrieve(std::span<const Id> ids) const;
  Array<std::uint8_t> contains(std::span<const Id> ids) const;
  Scanner scan(std::optional<std::uint32_t> shard = {}) const;

  // Duplicate ids are summed, and then updated once.
  Version push(std::span<const Id> ids, std::span<const float> grads,
               std::optional<double> lr = {}) const;
  // Slots not given start afresh, and the last duplicate wins. `steps` sets the step count.
  Version assign(std::span<const Id> ids, std::span<const float> rows,
                 const std::map<std::string, std::span<const float>>& slots = {},
                 std::optional<std::uint64_t> steps = {}) const;
  Version remove(std::span<const Id> ids) const;

 private:
  std::shared_ptr<ClientState> client_;
  std::string name_;
};

// A table that is being filled, and that no read sees until Store::publish gives it its name. It is
// dropped with this object, or when its client is gone. For one thread at a time.
class Draft {
 public:
  explicit Draft(std::shared_ptr<DraftState> state) : state_(std::move(state)) {}
  Draft(Draft&&) = default;
  Draft& operator=(Draft&&) = default;

  std::uint64_t id() const;
  // Has the name that the draft is to get.
  const TableSpec& spec() const;

  // As Table::assign.
  Version assign(std::span<const Id> ids, std::span<const float> rows,
                 const std::map<std::string, std::span<const float>>& slots = {},
                 std::optional<std::uint64_t> steps = {}) const;
  // Does nothing if it was published. It waits a few seconds at most, and reports no error.
  void drop() const;

  DraftState& state() const { return *state_; }

 private:
  std::shared_ptr<DraftState> state_;
};

struct DraftToPublish {
  const Draft* draft = nullptr;
  IfTaken if_taken = IfTaken::keep;
  bool keeps_steps = false;  // In a merge: the table's own step count stays.
  std::uint64_t mark = 0;    // For a copy of a table: that table's mark.
  std::string provenance;    // Where the rows come from, in up to 1,024 bytes of UTF-8.
};

struct TableIdentity {
  std::string name;
  std::uint64_t origin = 0;  // Its first id, which stays through alters and renames.
  // Tables with one mark give the same row for every id, in whichever store or checkpoint they are.
  // A push, an assign, a remove or another dtype gives a table a new one.
  std::uint64_t mark = 0;
  std::string provenance;     // As it was published with, or empty.
  bool is_untouched = false;  // Whether it has held nothing but initial rows.
};

struct Identities {
  std::vector<TableIdentity> tables;
  bool is_read_only = false;  // The node is a follower, or the client has the read-only token.
  std::uint64_t epoch = 0;    // It changes when the store is restored or started again.
};

struct LoadOptions {
  // Pairs of a table's name in the checkpoint and its name in the store. Default: all its tables.
  std::optional<std::vector<std::pair<std::string, std::string>>> tables;
  // Without slots only the rows are copied. A new table then starts at step 0, and one that exists
  // keeps its steps and may have any optimizer and combiner.
  bool slots = true;
  // Whether a table that exists becomes the checkpoint's, spec included, or keeps its other rows.
  bool replace = false;
};

// One client of a store. Copies share it, and it is safe to share between threads. It does not
// survive a fork: connect again in the child, and never destroy the parent's there. A thread that
// runs a KJ event loop of its own cannot make calls.
class Store {
 public:
  // "HOST:PORT". Waits for the node until the timeout.
  static Store connect(const std::string& address, ClientOptions options = {});
  // Uses the first of the addresses that answers.
  static Store connect(const std::vector<std::string>& addresses, ClientOptions options = {});

  Store(std::shared_ptr<Transport> transport, ClientOptions options);

  // If the table exists, returns it and takes no version. Only the fields that differ from those of
  // a default TableSpec are compared with it. Another initializer or seed leaves the stored ones,
  // and adds to `warnings`. Another lr is used for this client's pushes. Shards and device are not
  // compared. Any other difference is an error.
  Table create_table(const TableSpec& spec, std::vector<std::string>* warnings = nullptr) const;
  // The same with a JSON object, whose keys are compared even if they have their default values.
  Table create_table_from_json(const std::string& name, const std::string& options,
                               std::vector<std::string>* warnings = nullptr) const;
  Table table(const std::string& name) const;
  // Does not ask the node: if there is no such table, the handle's first call says so.
  Table unchecked_table(const std::string& name) const { return {client_, name}; }
  std::vector<std::string> tables() const;
  // Of the named tables, or of all. It first waits for this client's pushes.
  Identities identities(const std::optional<std::vector<std::string>>& names = {}) const;
  // Grows whenever Table::last_known may have changed for some table.
  std::uint64_t tables_revision() const;
  // The version of this client's latest change, or 0. It does not ask the store.
  Version latest_change() const;
  // These hand the rates of Table::lr from one client to a new one, as after a fork.
  std::vector<OwnLr> own_lrs() const;
  void adopt_lrs(const std::vector<OwnLr>& rates) const;
  Version drop_table(const std::string& name) const;
  // The new name must be free. Rows, slots, steps and initial rows stay.
  Version rename_table(const std::string& name, const std::string& new_name) const;

  // The spec's name need not be free.
  Draft create_draft(const TableSpec& spec) const;
  Draft create_draft_from_json(const std::string& name, const std::string& options) const;
  // Gives all the drafts their names at one version, or none of them.
  Version publish(const std::vector<DraftToPublish>& drafts) const;

  // First waits for the store to reach `min_version`.
  Pulled pull(const std::vector<Lookup>& lookups, Version min_version = 0) const;

  // A push that waits for a round returns when that commits. If an earlier push_async failed and
  // nobody read the error, throws EarlierPushFailed instead of pushing.
  Version push(const Push& push) const;

  // Checks and copies the gradients, and sends them in the background. Pushes keep their order, and
  // one that fails does not cancel later ones.
  PendingPush push_async(const Push& push) const;

  // Creates the dense parameters, unless they exist, and says whether it did. The change takes the
  // larger of `version` and the next version.
  bool init_dense(const std::vector<TensorView>& tensors, const Optimizer& optimizer = {},
                  Version version = 0) const;
  Version assign_dense(const std::vector<TensorView>& tensors) const;
  // Gives nothing if no dense parameter changed after version `since`.
  std::optional<DenseSnapshot> pull_dense(std::optional<Version> since = {},
                                          Version min_version = 0) const;

  // Saves the whole store at one version, with `extra`, while training goes on. It first waits for
  // this client's pushes, and for a checkpoint that is running.
  PendingCheckpoint begin_checkpoint(const Extra& extra, const CheckpointOptions& options) const;
  PendingCheckpoint begin_checkpoint(const Extra& extra = {}, bool full = false) const {
    return begin_checkpoint(extra, CheckpointOptions{full});
  }
  CheckpointInfo checkpoint(const Extra& extra, const CheckpointOptions& options) const {
    return begin_checkpoint(extra, options).wait();
  }
  CheckpointInfo checkpoint(const Extra& extra = {}, bool full = false) const {
    return begin_checkpoint(extra, full).wait();
  }
  // Lets the tag's checkpoint be pruned again. Throws not_found if there is no such tag.
  void untag(const std::string& tag) const;
  // The checkpoints that the store keeps, oldest first. Before them come the abandoned ones that
  // have a tag, or else all abandoned ones, among them those by which a restore can be undone.
  std::vector<CheckpointInfo> checkpoints(bool all_abandoned = false) const;

  // These take a checkpoint by `id`, which may be a tag, or else by its version, or else the
  // newest.
  CheckpointInfo find_checkpoint(std::optional<Version> version = {},
                                 const std::string& id = {}) const;
  // Other clients that saw a later version get rolled_back. If it is damaged, nothing changes.
  // Throws conflict if it would undo a change by another job's client that is still connected.
  CheckpointInfo restore(std::optional<Version> version = {}, const std::string& id = {},
                         const RestoreOptions& options = {}) const;
  Checkpoint at(std::optional<Version> version = {}, const std::string& id = {}) const;

  // Each client is a job of its own until it joins another. The rank of ClientOptions comes first.
  void join_job(const JobIdentity& identity) const;
  Usage usage() const;
  std::vector<TableActivity> activity() const;

  // Copies tables from any checkpoint. They all change at the version that it gives, or none does.
  // A table that keeps its other rows must have the same dim, dtype, combiner and optimizer. If its
  // initializer or seed differs, that adds to `warnings`. The timeout bounds each few MiB.
  Version load(const Checkpoint& checkpoint, const LoadOptions& options = {},
               std::vector<std::string>* warnings = nullptr) const;

  Version version() const;
  // How the newest connection to the address that it was given runs: "shared memory", "tcp" or
  // "tls". Or "embedded".
  std::string transport() const;

  // A JSON object: the version, the settings, and each table's spec, rows and bytes.
  std::string status() const;

  // Waits for the pushes in flight, and throws an error of theirs that nobody read, or
  // EarlierPushFailed if there are several.
  void flush() const;

  // Flushes, and ends all calls. Dropping the last copy does the same, but reports no error.
  void close() const;

 private:
  std::shared_ptr<ClientState> client_;
};

// A checkpoint, read where it lies. While this or its store() lives, it is not pruned. Damage is
// thrown as corrupt_checkpoint when the damaged part is read. Safe to share between threads.
class Checkpoint {
 public:
  // `path` is a checkpoint's directory, or a folder of them, of which it opens the newest. A folder
  // is refused as invalid_argument while its store's log has later changes.
  static Checkpoint open(const std::string& path, ClientOptions options = {});
  // Opens the one of a folder that is named as for Store::at().
  static Checkpoint open(const std::string& path, std::optional<Version> version,
                         const std::string& id, ClientOptions options = {});

  Checkpoint(std::shared_ptr<const CheckpointChain> chain, CheckpointInfo info,
             ClientOptions options)
      : chain_(std::move(chain)), info_(std::move(info)), options_(std::move(options)) {}

  CheckpointInfo info() const { return info_; }
  std::vector<std::string> extra_names() const;
  Extra extra() const;
  // Reads every byte, of its parents too.
  void verify() const;
  // A store over the checkpoint's rows, which serves every read and refuses changes.
  Store store() const;
  // For embank's own commands. Its type is not part of the installed headers.
  const CheckpointChain& chain() const { return *chain_; }

 private:
  std::shared_ptr<const CheckpointChain> chain_;
  CheckpointInfo info_;
  ClientOptions options_;
};

}  // namespace embank
