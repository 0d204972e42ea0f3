// What a client asks of a node, and the answers, as plain values. The RPC server and the in-process
// transport both speak these. schemas/embank.capnp says what each field means.
#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "core/model/settings.h"
#include "core/requests/author.h"
#include "core/requests/change.h"
#include "core/requests/checkpoint_requests.h"
#include "embank/data.h"
#include "embank/error.h"
#include "embank/spec.h"

namespace embank {

using Clock = std::chrono::steady_clock;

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
  std::vector<TableInfo> drafts;         // Only if `everything` was asked for. Oldest first.
  std::optional<StorageStatus> storage;  // Only if `everything` was asked for.
  std::vector<NodeStatus> nodes;         // The same, and only in a cluster.
  MemoryStatus memory;
  std::optional<FollowerStatus> follower;
  std::string problem;  // Why a shard of the node that answered no longer serves, if one does not.
  std::vector<TableActivity> activity;  // Only if it was asked for, and only from the lead.
  bool is_read_only = false;            // Whether the caller can change nothing. Only set over RPC.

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
  bool activity = false;
};

enum class ReadKind : std::uint8_t { pull, retrieve, contains };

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
  std::uint64_t max_reply_bytes = ~std::uint64_t{0};  // The RPC server sets what a message holds.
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

// Throws if the table has a vocabulary and an id is outside it.
void check_vocabulary(const TableSpec& spec, std::span<const Id> ids);

void check_shard(const TableSpec& spec, std::uint32_t shard);

std::uint64_t reply_bytes_per_id(ReadKind kind, const TableSpec& spec);

// Throws unless `size` numbers make `rows` rows of `width`.
void check_matrix(const TableSpec& spec, std::string_view what, std::size_t size, std::size_t rows,
                  std::size_t width);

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
