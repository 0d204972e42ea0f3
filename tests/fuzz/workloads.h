// What the targets do with a store: to write their seeds, and to see that one that opened works.
#pragma once

#include "tests/fuzz/archive.h"
#include "tests/fuzz/threadless_node.h"

namespace embank::fuzz {

inline constexpr std::array<Id, 6> kSampleIds{0, 1, 2, 3, 1 << 20, -1};

// Of `count` of those ids.
Change change_of(ChangeKind kind, const TableSpec& spec, std::size_t first, std::size_t count);
DensePart whole_tensor(const std::string& name, const Shape& shape);

// As text. Between them they have every optimizer, dtype and kind of retention.
const std::vector<std::string>& sample_specs();

// The files of small stores that made every kind of change, one for each of those specs.
enum class Saved : std::uint8_t { in_log, in_checkpoints };
std::vector<Archive> sample_stores(Saved saved);

// Reads and changes every table and the dense parameters.
void use_store(ThreadlessNode& node);

// After a kill, with the same version and numbers.
void check_comes_back(ThreadlessNode& node, const testing::MemoryFiles& files,
                      const StoreSettings& settings);

// Opens the store and uses it. By the variant, it must then come back the same from its files.
void open_and_use(const Archive& archive, StoreSettings settings);

// Of tests/python/samples/format-1-cluster.
StoreSettings sample_cluster_settings(NodeNumber node);

}  // namespace embank::fuzz
