#pragma once

#include <map>
#include <vector>

#include "embank/spec.h"

namespace embank {

// The shards and devices that are wished for tables that are being loaded, found by name.
class LayoutWishes {
 public:
  // Of two specs with one name, the later overrides what it states.
  explicit LayoutWishes(const std::vector<TableSpec>& specs) {
    for (const TableSpec& spec : specs) copy_layout(spec, wishes_[spec.name]);
  }

  void apply_to(TableSpec& spec) const {
    if (const auto wish = wishes_.find(spec.name); wish != wishes_.end()) {
      copy_layout(wish->second, spec);
    }
  }

 private:
  static void copy_layout(const TableSpec& from, TableSpec& to) {
    if (from.shards) to.shards = from.shards;
    if (from.device != "auto") to.device = from.device;
  }

  std::map<std::string, TableSpec> wishes_;
};

}  // namespace embank
