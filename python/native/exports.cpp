// What an export reads a checkpoint's tables through.
#include <nanobind/stl/string.h>

#include "base/cpu.h"
#include "core/model/errors.h"
#include "python/native/arrays.h"
#include "python/native/bindings.h"
#include "storage/checkpoint/checkpoint_table.h"

namespace embank::python {
namespace {

// Unlike Table::scan, it can leave the rows or the slots unread, and frees its index when it goes.
Scanner scan_parts(const Checkpoint& checkpoint, const std::string& name,
                   CheckpointTable::Parts parts) {
  const std::vector<StoredTable>& all = checkpoint.chain().newest().manifest.tables;
  const auto stored =
      std::ranges::find_if(all, [&](const StoredTable& each) { return each.spec.name == name; });
  if (stored == all.end()) throw table_error(name, "it is not in the checkpoint");
  const auto table = std::make_shared<CheckpointTable>(checkpoint.chain(), *stored);
  // The copy of the checkpoint keeps its chain.
  return Scanner([checkpoint, table, parts, next = 0UL]() mutable -> std::optional<Rows> {
    const StandardFloatMode float_mode;
    while (next < table->chunk_count()) {
      if (Rows rows = table->read_chunk(next++, parts); !rows.ids.empty()) return rows;
    }
    return std::nullopt;
  });
}

}  // namespace

void bind_exports(nb::module_& module) {
  nb::enum_<CheckpointTable::Parts>(module, "Parts")
      .value("ids", CheckpointTable::Parts::ids)
      .value("rows", CheckpointTable::Parts::rows)
      .value("rows_and_slots", CheckpointTable::Parts::rows_and_slots);
  module.def("scan_parts", scan_parts);
  module.def("pooled_bytes", [](std::size_t size) {
    return to_numpy(Array<std::uint8_t>::uninitialized(size), {size});
  });
}

}  // namespace embank::python
