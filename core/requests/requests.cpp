#include "core/requests/requests.h"

#include "core/kernels/matrix_kernels.h"
#include "core/kernels/row_format.h"
#include "core/model/errors.h"
#include "core/specs/spec_json.h"

namespace embank {

void check_vocabulary(const TableSpec& spec, std::span<const Id> ids) {
  if (!spec.vocabulary_size) return;
  const std::uint64_t size = *spec.vocabulary_size;
  // An id that is negative or too large sets the top bit. With no branch, the loop is vectorized.
  std::uint64_t bits = 0;
  for (const Id id : ids) {
    const auto value = static_cast<std::uint64_t>(id);
    bits |= value | (size - 1 - value);
  }
  if (bits >> 63 == 0) return;
  for (const Id id : ids) {
    if (static_cast<std::uint64_t>(id) >= size) {
      throw table_error(spec.name, "id ", id, " is outside the vocabulary [0, ", size,
                        ") that vocabulary_size sets");
    }
  }
}

void check_shard(const TableSpec& spec, std::uint32_t shard) {
  if (shard < spec.shards) return;
  throw table_error(spec.name, "there is no shard ", shard, ": it has ", spec.shards.value());
}

std::uint64_t reply_bytes_per_id(ReadKind kind, const TableSpec& spec) {
  if (kind == ReadKind::contains) return 1;
  const std::size_t slots = kind == ReadKind::retrieve ? slot_names(spec.optimizer).size() : 0;
  return sizeof(float) * (spec.dim + slots * slot_width(spec.optimizer, spec.dim));
}

void check_matrix(const TableSpec& spec, std::string_view what, std::size_t size, std::size_t rows,
                  std::size_t width) {
  if (size == rows * width) return;
  const Shape given = rows > 0 && size % rows == 0 ? Shape{rows, size / rows} : Shape{size};
  throw table_error(spec.name, "the shape of ", what, " must be ", format_shape({rows, width}),
                    ", not ", format_shape(given), " (dim is ", spec.dim, ")");
}

void check_sendable(const std::string& table, const char* what, std::span<const Id> ids,
                    std::span<const float> values, DType type) {
  if (type == DType::float32) return;
  const float threshold = overflow_threshold(type);
  if (!find_overflow(values, threshold)) return;
  // The lowest such id is named, because their order depends on the shards.
  const std::size_t dim = values.size() / ids.size();
  std::optional<std::pair<Id, float>> lowest;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (lowest && ids[i] >= lowest->first) continue;
    const std::span<const float> row = values.subspan(i * dim, dim);
    if (const auto bad = find_overflow(row, threshold)) lowest = {ids[i], row[*bad]};
  }
  const auto [id, value] = lowest.value();
  throw table_error(table, "the ", what, " for id ", id, " holds ", value,
                    ", which cannot be sent as ", name_of(type), ": use a wider wire_dtype");
}

void charge_reply(const Read& read, const TableSpec& spec, std::size_t ids, std::uint64_t& budget) {
  const std::uint64_t bytes = ids * reply_bytes_per_id(read.kind, spec);
  if (bytes > budget) {
    throw table_error(spec.name, "the reply would be larger than the ",
                      format_bytes(read.max_reply_bytes), " of one message: split the call");
  }
  budget -= bytes;
}

std::size_t check_slot(const TableSpec& spec, const SlotValues& slot, std::size_t rows) {
  const std::vector<std::string> names = slot_names(spec.optimizer);
  const auto name = std::find(names.begin(), names.end(), slot.name);
  if (name == names.end()) {
    throw table_error(spec.name, quote(slot.name), " is not a slot of its optimizer, which has ",
                      names.empty() ? "none" : join(names));
  }
  check_matrix(spec, concat("slot ", quote(slot.name)), slot.values.size(), rows,
               slot_width(spec.optimizer, spec.dim));
  return static_cast<std::size_t>(name - names.begin());
}

std::uint64_t element_count(std::string_view name, const Shape& shape) {
  constexpr std::size_t kMaxRank = 64;
  constexpr std::uint64_t kMaxCount = std::uint64_t{1} << 48;
  if (shape.size() > kMaxRank) throw dense_error(name, "it has more than ", kMaxRank, " axes");
  std::uint64_t count = 1;
  bool empty = false;
  for (const std::uint64_t extent : shape) {
    empty = empty || extent == 0;
    if (extent > kMaxCount / count) {
      throw dense_error(name, "the shape ", format_shape(shape), " is too large");
    }
    count *= std::max<std::uint64_t>(extent, 1);
  }
  return empty ? 0 : count;
}

void check_tensor_size(std::string_view name, const Shape& shape, std::uint64_t size) {
  if (size == element_count(name, shape)) return;
  throw dense_error(name, size, " numbers do not make the shape ", format_shape(shape));
}

void check_finite_tensor(std::string_view name, std::span<const float> values) {
  if (const auto bad = find_overflow(values, overflow_threshold(DType::float32))) {
    throw dense_error(name, "element ", *bad, " is not finite: it is NaN or infinity");
  }
}

Rows allocate_rows(const TableSpec& spec, std::size_t count, bool with_slots) {
  Rows rows{.dim = spec.dim, .rows = Array<float>::uninitialized(count * spec.dim)};
  if (!with_slots) return rows;
  const auto width = static_cast<std::uint32_t>(slot_width(spec.optimizer, spec.dim));
  for (std::string& name : slot_names(spec.optimizer)) {
    rows.slots.push_back({std::move(name), width, Array<float>::uninitialized(count * width)});
  }
  return rows;
}

void keep_first(Rows& rows, std::size_t count) {
  rows.ids = rows.ids.slice(0, count);
  rows.rows = rows.rows.slice(0, count * rows.dim);
  for (Slot& slot : rows.slots) slot.values = slot.values.slice(0, count * slot.width);
}

Rows join_rows(const TableSpec& spec, const std::vector<Rows>& pieces) {
  std::size_t count = 0;
  for (const Rows& piece : pieces) count += piece.ids.size();
  Rows all = allocate_rows(spec, count, true);
  const auto ids = Array<Id>::uninitialized(count);
  std::size_t row = 0;
  for (const Rows& piece : pieces) {
    std::ranges::copy(piece.ids, ids.data() + row);
    std::ranges::copy(piece.rows, all.rows.data() + row * all.dim);
    for (std::size_t s = 0; s < all.slots.size(); ++s) {
      std::ranges::copy(piece.slots[s].values,
                        all.slots[s].values.data() + row * all.slots[s].width);
    }
    row += piece.ids.size();
  }
  all.ids = ids;
  return all;
}

}  // namespace embank
