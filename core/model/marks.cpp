#include "core/model/marks.h"

#include "base/checksum.h"
#include "core/kernels/row_format.h"

namespace embank {

Mark initial_mark(const TableSpec& spec) {
  const InitialRule rule = row_format(spec).initial_row;
  const std::array numbers{rule.offset, rule.scale, rule.lowest, rule.highest};
  const bool is_random = rule.draw != InitialRule::Draw::none;
  const std::array<std::uint64_t, 4> words{spec.dim, static_cast<std::uint64_t>(spec.dtype),
                                           static_cast<std::uint64_t>(rule.draw),
                                           is_random ? rule.key : 0};
  return checksum(std::as_bytes(std::span(numbers)), checksum(std::as_bytes(std::span(words))));
}

Mark mark_under(const TableSpec& now, const TableSpec& before, Mark mark) {
  const Mark initial = initial_mark(now);
  const Mark former = initial_mark(before);
  if (initial == former) return mark;
  return mark == former ? initial : mark_after(mark, initial);
}

std::uint64_t digest_of_rows(std::span<const Id> ids, std::span<const float> rows) {
  return checksum(std::as_bytes(rows), checksum(std::as_bytes(ids))) | 1U;
}

}  // namespace embank
