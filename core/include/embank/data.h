// The values that a store hands out.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "embank/array.h"
#include "embank/error.h"

namespace embank {

// Any 64-bit value is an id.
using Id = std::int64_t;

// A stable id for a text: XXH3-64 of its bytes, with no seed.
Id hash_id(std::string_view text);

// A GPU by its number, and one of its CUDA streams. 0 is the default stream.
struct DeviceStream {
  int device = 0;
  std::uintptr_t handle = 0;

  bool operator==(const DeviceStream&) const = default;
};

// One piece of the optimizer's state: `width` numbers for each row.
struct Slot {
  std::string name;
  std::uint32_t width = 0;
  Array<float> values;
};

// Rows with their optimizer state. Matrices are row-major, in the order of `ids`.
struct Rows {
  Array<const Id> ids;
  std::uint32_t dim = 0;
  Array<float> rows;
  std::vector<Slot> slots;
};

using Shape = std::vector<std::uint64_t>;

// A dense parameter, row-major. A scalar has an empty shape and one value.
struct Tensor {
  std::string name;
  Shape shape;
  Array<float> values;
};

// Bytes that are kept with a checkpoint, by name: the dense model, the position in the data.
using Extra = std::map<std::string, Array<const std::byte>>;

// Why a checkpoint was written. The setting `keep` counts each kind apart.
enum class CheckpointPurpose : std::uint8_t {
  plain,
  save,    // A job can resume from it. No other checkpoint pushes out a job's newest save.
  backup,  // It is about to be copied, and pushes out only earlier backups.
  undo,    // A restore wrote it, to keep the state that it abandons.
};

// A table that the job which wrote a save was using.
struct SavedTable {
  std::uint64_t origin = 0;  // It stays through an alter or a rename. 0 if there was no such table.
  std::string name;          // Empty for the dense parameters.
  bool trained = false;      // Whether the job pushed to it.
};

struct CheckpointInfo {
  std::string id;
  Version version = 0;
  std::string path;         // Of its directory, on the node.
  std::uint64_t bytes = 0;  // Of its own files, without its parents'.
  bool full = false;
  bool automatic = false;
  std::string created;  // ISO 8601, in UTC.
  CheckpointPurpose purpose = CheckpointPurpose::plain;
  std::vector<SavedTable> saved_tables;  // Of a save.
  std::vector<std::string> tags;
  bool abandoned = false;       // A restore has left it behind.
  bool is_newest_save = false;  // Of its job.
  std::uint64_t serial = 0;  // Counts the store's checkpoints. Unlike versions, it never goes back.
};

}  // namespace embank
