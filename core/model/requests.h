// What a client asks of a node, and the answers, as plain values. The RPC front and the in-process
// transport both speak these. schemas/embank.capnp says what each field means.
#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "core/kernels/matrix_kernels.h"
#include "core/model/checkpoint_requests.h"
#include "core/model/device.h"
#include "core/model/routing.h"
#include "core/model/settings.h"
#include "embank/data.h"
#include "embank/error.h"
#include "embank/spec.h"

namespace embank {

using Clock = std::chrono::steady_clock;

// Never reused within a store. 0 stands for whichever table has the name.
using TableId = std::uint64_t;
using ClientId = std::uint64_t;

// Names a prepared change on its node.
using Ticket = std::uint64_t;

// The numbers of one optimizer step, as the lead fixed them.
struct Step {
  std::uint64_t number = 0;
  double lr = 0;
  std::uint32_t ranks = 1;  // Dense gradients are divided by this.
};

struct TableRef {
  std::string name;
  TableId id = 0;
  std::optional<std::uint32_t> partition_bits;  // For routing in a cluster. Never sent.
};

// The ids that came and went in a shard since it was loaded. Only tables with retention count them.
struct Turnover {
  std::uint64_t admissions = 0;
  std::uint64_t evictions = 0;
  std::uint64_t expirations = 0;
};

struct ShardUsage {
  std::uint64_t rows = 0;
  std::uint64_t bytes = 0;
  Device device = kCpu;
  std::uint64_t pending = 0;
  Turnover turnover;
};

struct TableInfo {
  TableId id = 0;
  TableSpec spec;
  std::uint64_t steps = 0;
  std::vector<ShardUsage> shards;   // Only if usage was asked for.
  std::vector<Device> devices;      // Of each shard. Known only within the node's process.
  std::uint64_t steps_rewound = 0;  // By assigns, in a table with retention. The same.

  // What rows age by. Unlike the step count, it never goes back.
  std::uint64_t clock() const { return steps + steps_rewound; }

  TableRef ref() const { return {spec.name, id, partition_bits(spec)}; }
};

struct Welcome {
  Stamp stamp;
  ClientId client = 0;
  StoreSettings settings;
};

struct Hello {
  using Reply = Welcome;
  bool layout_only = false;  // A node of a cluster then answers by itself, and gives no client id.
};

struct DenseShape {
  std::string name;
  Shape shape;
};

// Of the host's memory, in bytes.
struct MemoryStatus {
  std::uint64_t limit = 0;
  std::uint64_t used = 0;
};

struct NodeStatus {
  enum class State : std::uint8_t { up, waiting, down, broken };

  State state = State::up;
  std::string problem;  // Unless it is up.
  std::uint32_t shards = 0;
  Version version = 0;
  MemoryStatus memory;  // Filled in by the client.

  const char* state_name() const {
    return std::array{"up", "waiting", "down", "broken"}.at(static_cast<std::size_t>(state));
  }
};

struct Description {
  Stamp stamp;
  StoreSettings settings;
  std::vector<TableInfo> tables;
  std::vector<DenseShape> dense;  // Only if `everything` was asked for.
  std::uint64_t dense_steps = 0;
  std::uint64_t waiting_pushes = 0;
  std::optional<StorageStatus> storage;  // Only if `everything` was asked for.
  std::vector<NodeStatus> nodes;         // The same, and only in a cluster.
  MemoryStatus memory;
  std::optional<FollowerStatus> follower;
  std::string problem;  // Why a shard of the node that answered no longer serves, if one does not.

  // Of the node that answered.
  NodeStatus own_status() const {
    return {problem.empty() ? NodeStatus::State::up : NodeStatus::State::broken, problem,
            settings.shards, stamp.version, memory};
  }
};

struct Describe {
  using Reply = Description;
  std::vector<std::string> tables;
  bool everything = false;
  bool usage = false;
};

enum class ReadKind : std::uint8_t { pull, retrieve, contains };

// A part whose arrays lie on a GPU. The client library in this process has checked it, and sorted
// its ids to one shard. Never set by RPC.
struct DevicePart {
  OnDevice arrays;
  std::uint32_t shard = 0;
  std::optional<BagLayout> bags;  // In a pull: pool the rows into these.
};

struct ReadPart {
  TableRef table;
  Array<const Id> ids;
  Array<float> out;              // If not empty, the rows go here.
  std::size_t bytes_per_id = 0;  // Of the reply. A client splits a large read by this.
  bool short_lived = false;      // The result may then keep a whole message alive, to spare a copy.
  std::optional<DevicePart> device;
};

struct ReadResult {
  Rows rows;                    // Without ids. Empty for `contains`.
  Array<std::uint8_t> present;  // Only for `contains`.
};

struct ReadReply {
  Stamp stamp;
  Version oldest_version = 0;  // Below stamp.version only if the read was split.
  std::vector<ReadResult> parts;
};

struct Read {
  using Reply = ReadReply;
  ReadKind kind = ReadKind::pull;
  std::vector<ReadPart> parts;
  Version min_version = 0;
  std::uint64_t max_reply_bytes = ~std::uint64_t{0};  // The RPC front sets what a message holds.
  DType sent_as = DType::float32;                     // How the rows travel over RPC.
};

struct ScanReply {
  Stamp stamp;
  Rows rows;
  std::uint64_t cursor = 0;  // 0 when the shard has no more.
};

struct Scan {
  using Reply = ScanReply;
  TableRef table;
  std::uint32_t shard = 0;
  std::uint64_t cursor = 0;
};

struct DenseReply {
  Stamp stamp;
  bool changed = false;
  std::vector<Tensor> tensors;
  std::optional<Version> oldest_version;  // If the nodes were at different ones.
};

struct ReadDense {
  using Reply = DenseReply;
  std::optional<Version> since;
  Version min_version = 0;
};

enum class ChangeKind : std::uint8_t {
  push,
  assign,
  remove,
  create_table,
  drop_table,
  init_dense,
  assign_dense,
};

// Names a change, so that a retry is applied once. Client 0 goes without that protection.
struct ChangeId {
  ClientId client = 0;
  std::uint64_t sequence = 0;
  // The earlier sequence numbers whose outcome the client still wants. It confirms all others.
  std::vector<std::uint64_t> unconfirmed;
};

inline constexpr std::size_t kMaxUnconfirmed = 1024;

struct StepOptions {
  std::optional<double> lr;
  std::optional<Version> base_version;
};

struct SlotValues {
  std::string name;
  Array<const float> values;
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
};

// A tensor, or a stretch of one that starts `offset` numbers in.
struct DensePart {
  std::string name;
  Shape shape;
  std::uint64_t offset = 0;
  Array<const float> values;
  std::optional<Array<const Id>> rows;  // If set, this is a gradient for these rows alone.
};

// In a cluster, each owner prepares its part of a change. The lead then commits the commit request:
// the change without its ids and numbers, and with the parts' tickets.
enum class Portion : std::uint8_t { whole, part, commit_request };

struct PartTicket {
  NodeNumber node = 0;
  Ticket number = 0;
  std::uint64_t seal = 0;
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
  ChangeKind kind = ChangeKind::push;
  ChangeId id;
  std::vector<TablePart> tables;
  std::vector<DensePart> dense;
  StepOptions dense_step;
  std::optional<std::uint32_t> rank;   // push
  std::optional<std::uint64_t> steps;  // assign
  TableSpec spec;                      // create_table; the name alone for drop_table
  std::optional<Placement> placement;  // create_table: set by the engine. Default: the CPU.
  Optimizer dense_optimizer;           // init_dense
  Version min_version = 0;             // init_dense
  // The client library in this process made the gradients distinct and finite. Never set by RPC.
  bool gradients_checked = false;
  DType sent_as = DType::float32;  // push: how the tables' gradients travel over RPC.
  Portion portion = Portion::whole;
  std::vector<PartTicket> parts;  // commit request
  std::optional<Error>
      refusal;  // commit request: a part was refused, so the change is to be aborted.
};

// Asks for a change's outcome, and aborts it for good if it has none yet.
struct Resolve {
  using Reply = ChangeReply;
  ChangeId id;
};

// The bytes of ids and numbers, which is what max_push_bytes limits.
std::uint64_t payload_bytes(const TablePart& part);
std::uint64_t payload_bytes(const std::vector<TablePart>& tables,
                            const std::vector<DensePart>& dense);
std::uint64_t payload_bytes(const Change& change);

// Of those, the bytes that do not lie on a GPU.
std::uint64_t host_bytes(const Change& change);

// Throws the error that names max_push_bytes.
void check_push_size(std::uint64_t bytes, const StoreSettings& settings);

// Throws if the table has a vocabulary and an id is outside it.
void check_vocabulary(const TableSpec& spec, std::span<const Id> ids);

// Throws if the table has no such shard.
void check_shard(const TableSpec& spec, std::uint32_t shard);

std::uint64_t reply_bytes_per_id(ReadKind kind, const TableSpec& spec);

// Throws unless `size` numbers make `rows` rows of `width`.
void check_matrix(const TableSpec& spec, std::string_view what, std::size_t size, std::size_t rows,
                  std::size_t width);

// Throws unless the part has as many numbers as that kind of change needs for its ids.
void check_values(const TableSpec& spec, ChangeKind kind, const TablePart& part);

// Throws if a row of `values` would be infinite as that type. `what` is "row" or "gradient".
void check_sendable(const std::string& table, const char* what, std::span<const Id> ids,
                    std::span<const float> values, DType type);

// Takes the reply for that many ids off the budget, or throws if it is too large.
void charge_reply(const Read& read, const TableSpec& spec, std::size_t ids, std::uint64_t& budget);

// Throws unless the optimizer has this slot, and the values are that slot of `rows` rows.
// Returns the slot's number.
std::size_t check_slot(const TableSpec& spec, const SlotValues& slot, std::size_t rows);

// The numbers in a tensor of this shape. Throws if the shape is beyond reason.
std::uint64_t element_count(std::string_view name, const Shape& shape);

// These throw unless `size` numbers fill the shape, and unless all values are finite.
void check_tensor_size(std::string_view name, const Shape& shape, std::uint64_t size);
void check_finite_tensor(std::string_view name, std::span<const float> values);

// Room for `count` rows of a table, and for their slots if asked.
Rows allocate_rows(const TableSpec& spec, std::size_t count, bool with_slots);

void keep_first(Rows& rows, std::size_t count);

// A copy of rows with all their slots, laid end to end.
Rows join_rows(const TableSpec& spec, const std::vector<Rows>& pieces);

}  // namespace embank
