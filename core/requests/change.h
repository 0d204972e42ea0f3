// The requests that change a store, as plain values. schemas/embank.capnp says what the fields
// mean.
#pragma once

#include <memory>
#include <span>
#include <variant>

#include "core/kernels/matrix_kernels.h"
#include "core/kernels/update_rule.h"
#include "core/model/history.h"
#include "core/model/settings.h"
#include "core/model/table_info.h"
#include "core/training/hyperparameters.h"

namespace embank {

using ClientId = std::uint64_t;

// Names a prepared change on its node.
using Ticket = std::uint64_t;

// Names a change, so that a retry is applied once. Client 0 goes without that protection.
struct ChangeId {
  ClientId client = 0;
  std::uint64_t sequence = 0;
  // The earlier sequence numbers whose outcome the client still wants. It confirms all others.
  std::vector<std::uint64_t> unconfirmed;

  bool names_same_change(const ChangeId& other) const {
    return client != 0 && client == other.client && sequence == other.sequence;
  }
};

inline constexpr std::size_t kMaxUnconfirmed = 1024;

// What a client asks of one optimizer step.
struct StepOptions {
  std::optional<double> lr;
  std::optional<Version> base_version;
  StepHyperparameters hyperparameters;
};

// The numbers of one optimizer step, as the sequencer fixed them.
struct Step {
  std::uint64_t number = 0;
  double lr = 0;
  std::uint32_t ranks = 1;  // Dense gradients are divided by this.
  StepHyperparameters hyperparameters;

  UpdateRule rule_for(const Optimizer& optimizer) const {
    return update_rule(optimizer, lr, number, hyperparameters.get());
  }
};

struct SlotValues {
  std::string name;
  Array<const float> values;
};

// Says that a part's arrays lie on a GPU. The client library in this process has checked them, and
// has sorted the ids so that all belong to one shard. Never set by RPC.
struct DevicePart {
  OnDevice arrays;
  std::uint32_t shard = 0;
  std::optional<BagLayout> bags;  // In a pull: pool the rows into these.
};

// Several parts may name one table. They count as one batch, in their order.
struct TablePart {
  TableRef table;
  Array<const Id> ids;
  Array<const float> values;  // Gradients for a push, rows for an assign.
  std::vector<SlotValues> slots;
  StepOptions step;
  std::optional<DevicePart> device;
  Array<const std::uint32_t> counts;  // In a push: how many ids each stands for. Default: 1.
  // In an assign to a draft with retention: the clock at each row's last change. With `counts`, the
  // ids are pending instead. They have no values then, and this is when each was first counted.
  Array<const std::uint64_t> last_steps;
};

// A tensor, or a stretch of one that starts `offset` numbers in.
struct DensePart {
  std::string name;
  Shape shape;
  std::uint64_t offset = 0;
  Array<const float> values;
  std::optional<Array<const Id>> rows;  // If set, this is a gradient for these rows alone.
};

struct PushGradients {
  std::vector<TablePart> tables;
  std::vector<DensePart> dense;
  StepOptions dense_step;
  std::optional<std::uint32_t> rank;
  std::optional<Round> round;
  // The client library in this process made the gradients distinct and finite. Never set by RPC.
  bool gradients_checked = false;
  DType sent_as = DType::float32;  // How the tables' gradients travel over RPC.
};

struct AssignRows {
  std::vector<TablePart> tables;  // All parts name the same table.
  std::optional<std::uint64_t> steps;
  std::uint64_t digest = 0;  // From digest_of_rows, or 0. It goes into the table's mark.
};

struct RemoveRows {
  std::vector<TablePart> tables;  // All parts name the same table.
};

struct CreateTable {
  TableSpec spec;
  Placement placement{{kCpu}};  // Each node sets this for itself.
  // A JSON object of the options that the caller gave, of which `spec` was made. Only these are
  // compared with a table that exists. If it is empty, all of `spec` counts as given.
  std::string stated;
  // A draft is a table that does not have its name yet. Only an assign, a drop or a publish that
  // gives its id reaches it, and it is dropped when its client goes.
  bool is_draft = false;
};

struct DropTable {
  std::string name;
  TableId draft = 0;  // If not 0, the draft with this id is dropped, and not the table.
};

struct AlterTable {
  std::string name;
  std::string options;  // A JSON object of the options that change. Null lifts a limit.
};

struct RenameTable {
  std::string name;
  std::string new_name;
};

struct Publication {
  TableRef draft;
  IfTaken if_taken = IfTaken::keep;
  bool keeps_steps = false;  // In a merge: the table's own step count stays.
  Mark mark = 0;             // If not 0, it takes the place of the draft's own.
  std::string provenance;
};

// Gives drafts their names, all at one version.
struct PublishDrafts {
  std::vector<Publication> drafts;
};

// Rows that an alter moves to another node, with all that a shard keeps of them. There is a matrix
// for the rows, and one for each slot that keeps its values through the alter.
struct MovedRows {
  Array<const Id> ids;
  Array<const float> rows;
  std::vector<Array<const float>> slots;
  Array<const std::uint64_t> last_steps;  // The clock at each row's last change, if it is known.
  // The ids that are counted for admission, with the clock when each was first counted.
  Array<const Id> pending;
  Array<const std::uint64_t> since;
  Array<const std::uint32_t> counts;
};

// Moved rows travel between the nodes in one message, so an alter that would move more is refused.
inline constexpr std::uint64_t kMostMovedBytes = std::uint64_t{64} << 20;

struct InitDense {
  std::vector<DensePart> dense;
  Optimizer optimizer;
  Version min_version = 0;
};

struct AssignDense {
  std::vector<DensePart> dense;
};

// The order of Operation's types and of ChangeKind's values is part of the log's format.
using Operation = std::variant<PushGradients, AssignRows, RemoveRows, CreateTable, DropTable,
                               InitDense, AssignDense, AlterTable, RenameTable, PublishDrafts>;
enum class ChangeKind : std::uint8_t {
  push,
  assign,
  remove,
  create_table,
  drop_table,
  init_dense,
  assign_dense,
  alter_table,
  rename_table,
  publish_drafts,
};

// Whether such a change adds, drops or replaces tables, and so brings no rows.
inline bool changes_tables(ChangeKind kind) {
  return kind == ChangeKind::create_table || kind == ChangeKind::drop_table ||
         kind >= ChangeKind::alter_table;
}

Operation empty_operation(ChangeKind kind);

// A change is made in two phases. Each node that holds some of its rows prepares its `part`, and
// gives a ticket for it. Then the lead gets the `commit_request`: the change without its ids and
// numbers, and with those tickets. A node that is alone takes a `whole` change, and does both.
enum class Portion : std::uint8_t { whole, part, commit_request };

struct PartTicket {
  NodeNumber node = 0;
  Ticket number = 0;
  std::uint64_t seal = 0;  // See Sealer.
};

struct ChangeReply {
  Stamp stamp;
  Version version = 0;
  // False if there was nothing to do: the table or the dense parameters were there already.
  bool applied = false;
  std::shared_ptr<const TableInfo> table;  // For create_table.
  PartTicket ticket;                       // For a part.
  std::optional<std::uint64_t> staleness;  // Of a push, in steps. Known only within the lead.
};

struct Change {
  using Reply = ChangeReply;
  Operation operation;
  ChangeId id;
  Portion portion = Portion::whole;
  // A commit request's tickets. A part that has a ticket only renews that ticket's lease.
  std::vector<PartTicket> parts;
  std::optional<Error> refusal;  // In a commit request: a part was refused, so abort the change.

  ChangeKind kind() const { return static_cast<ChangeKind>(operation.index()); }
  template <class Type>
  const Type* as() const {
    return std::get_if<Type>(&operation);
  }
  template <class Type>
  Type* as() {
    return std::get_if<Type>(&operation);
  }

  // These are empty for an operation that has none.
  std::span<const TablePart> tables() const;
  std::span<const DensePart> dense() const;
  // Throws invalid_argument if the operation cannot have such parts.
  void set_parts(std::vector<TablePart> tables, std::vector<DensePart> dense);
};

// Asks for a change's outcome, and aborts it for good if it has none yet.
struct Resolve {
  using Reply = ChangeReply;
  ChangeId id;
};

// What an assign's rows do to its table's mark. Only a whole assign shows that it has no ids.
std::uint64_t digest_of_assign(const Change& assign);

// The commit request for a change, still without tickets.
Change commit_request_of(const Change& change);

// The bytes of ids and numbers, which is what max_push_bytes limits.
std::uint64_t payload_bytes(const TablePart& part);
std::uint64_t payload_bytes(std::span<const TablePart> tables, std::span<const DensePart> dense);
std::uint64_t payload_bytes(const Change& change);
std::uint64_t payload_bytes(std::span<const MovedRows> moved);

std::uint64_t host_bytes(const Change& change);

// The round that a change waits for, if it is a push and does.
std::optional<Round> round_of(const Change& change, const TrainingSettings& training);

// Throws unless a push may name that round.
void check_round(const Round& round, const TrainingSettings& training);

// Throws the error that names max_push_bytes.
void check_push_size(std::uint64_t bytes, const StoreSettings& settings);

// Throws unless the part has as many numbers as that kind of change needs for its ids.
void check_values(const TableSpec& spec, ChangeKind kind, const TablePart& part);

}  // namespace embank
