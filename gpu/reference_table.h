#pragma once

#include <map>

#include "core/kernels/accelerator.h"
#include "core/kernels/row_format.h"
#include "core/kernels/update_rule.h"

namespace embank::gpu {

// The answers that a GPU must give, for the self-check: a map, and core's arithmetic one number at
// a time. Unlike the host's RowStore, it needs no library. All arrays are on the host.
class ReferenceTable {
 public:
  explicit ReferenceTable(const TableSpec& spec);

  std::size_t size() const { return records_.size(); }
  std::vector<float> read(std::span<const Id> ids) const;
  std::vector<float> read_slot(std::span<const Id> ids, std::size_t slot) const;
  std::vector<float> pool(std::span<const Id> ids, const BagLayout& bags) const;

  void assign(std::span<const Id> ids, std::span<const float> rows);
  void push(const std::vector<DeviceFeature>& features, UpdateRule rule);
  void remove(std::span<const Id> ids);

 private:
  struct Record {
    std::vector<float> row;
    std::vector<float> slots;
  };

  Record initial(Id id) const;
  Record record(Id id) const;
  void update(Id id, const std::vector<float>& grad, const UpdateRule& rule);

  RowFormat format_;
  std::uint64_t seed_;
  std::map<Id, Record> records_;
};

}  // namespace embank::gpu
