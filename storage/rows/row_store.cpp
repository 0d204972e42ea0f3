#include "storage/rows/row_store.h"

#include "core/model/errors.h"
#include "core/specs/spec_rules.h"

namespace embank {

void check_assigned(const TableSpec& spec, Selection batch, Columns<const float> in) {
  if (const auto bad =
          find_overflowing_row(in.rows, batch, spec.dim, overflow_threshold(spec.dtype))) {
    throw table_error(spec.name, "the row for id ", batch.ids[*bad],
                      " has a NaN, an infinity or a value too large for the table's dtype");
  }
  const std::vector<std::string> names = slot_names(spec.optimizer);
  const std::size_t width = slot_width(spec.optimizer, spec.dim);
  for (std::size_t slot = 0; slot < names.size(); ++slot) {
    const float* const values = in.slots.at(slot);
    if (values == nullptr) continue;
    const auto refuse = [&](std::size_t i, const char* what) {
      return table_error(spec.name, "slot ", quote(names[slot]), " of id ", batch.ids[i], what);
    };
    if (const auto bad =
            find_overflowing_row(values, batch, width, overflow_threshold(DType::float32))) {
      throw refuse(*bad, " has a NaN or an infinity");
    }
    if (!is_second_moment(names[slot])) continue;
    for (std::size_t i = 0; i < batch.size(); ++i) {
      const float* const row = values + batch.position(i) * width;
      if (std::any_of(row, row + width, [](float value) { return value < 0; })) {
        throw refuse(i, " is negative, but it holds squares");
      }
    }
  }
}

std::span<Id> scan_now(RowStore& store, std::size_t first, std::size_t most, RowStore::Page out) {
  std::size_t found = 0;
  out.found = &found;
  store.scan(first, std::min(most, store.row_index_end() - first), {}, out);
  finish_work(store);
  return {out.ids, found};
}

}  // namespace embank
