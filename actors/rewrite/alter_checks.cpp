#include "actors/rewrite/alter_checks.h"

#include "storage/retention/eviction_queue.h"

namespace embank {
namespace {

bool is_tighter(std::optional<std::uint64_t> limit, std::optional<std::uint64_t> earlier) {
  return limit && (!earlier || *limit < *earlier);
}

void check_stored_ids(const TableSpec& to, std::span<const Id> ids) {
  for (const Id id : ids) {
    if (is_in_vocabulary(to, id)) continue;
    throw table_error(to.name, "it has a row for id ", id,
                      ", which is outside a vocabulary_size of ", *to.vocabulary_size,
                      ". Remove such rows first", id < 0 ? "" : ", or choose a larger size");
  }
}

void check_ages(const AlterPlan& plan, const RowPage& page) {
  const TableSpec& to = plan.to;
  for (std::size_t i = 0; i < page.ids.size(); ++i) {
    const std::uint64_t age = plan.clock - page.ages.last_steps[i];
    if (age < *to.ttl_steps) continue;
    throw table_error(to.name, "with a ttl_steps of ", *to.ttl_steps,
                      ", rows would expire at once: that of id ", page.ids[i], " was last touched ",
                      age, " steps ago. Remove such rows first, or choose a larger ttl_steps");
  }
}

void check_values(const TableSpec& to, const RowPage& page) {
  const auto bad =
      find_overflowing_row(page.columns.rows, {page.ids}, to.dim, overflow_threshold(to.dtype));
  if (!bad) return;
  throw table_error(to.name, "the row for id ", page.ids[*bad],
                    " has a NaN, an infinity or a value too large for the new dtype. Assign or ",
                    "remove such rows first, or keep a dtype with a wider range");
}

}  // namespace

PartitionSizes::PartitionSizes(const AlterPlan& plan) : bits_(partition_bits(plan.to)) {
  const TableSpec& to = plan.to;
  if (is_tighter(to.max_rows, plan.from.max_rows) || (to.max_rows && plan.moves_rows()))
    sizes_.resize(std::size_t{1} << bits_);
}

void PartitionSizes::add(std::span<const Id> ids) {
  if (!is_needed()) return;
  for (const Id id : ids) ++sizes_[partition_among(id, bits_)];
}

void PartitionSizes::add(const PartitionSizes& other) {
  for (std::size_t i = 0; i < sizes_.size(); ++i) sizes_[i] += other.sizes_[i];
}

void PartitionSizes::check(const TableSpec& to) const {
  for (std::uint32_t partition = 0; partition < sizes_.size(); ++partition) {
    const std::uint64_t share = share_of_limit(*to.max_rows, bits_, partition);
    if (sizes_[partition] <= share) continue;
    throw table_error(to.name, "a max_rows of ", *to.max_rows, " would evict rows",
                      bits_ == 0 ? ""
                                 : concat(": it is split among ", sizes_.size(),
                                          " partitions, and one holds more than its ", share),
                      ". Remove rows first, or choose a larger max_rows");
  }
}

void check_rows(const AlterPlan& plan, RowStore& rows, PartitionSizes& sizes) {
  const TableSpec& from = plan.from;
  const TableSpec& to = plan.to;
  const bool ids = is_tighter(to.vocabulary_size, from.vocabulary_size);
  // Without retention, rows have no ages yet.
  const bool ages = from.has_retention() && is_tighter(to.ttl_steps, from.ttl_steps);
  const bool values = overflow_threshold(to.dtype) < overflow_threshold(from.dtype);
  if (!ids && !ages && !values && !sizes.is_needed()) return;
  for_each_page(rows, from, values ? PageColumns::rows : PageColumns::none,
                [&](const RowPage& page) {
                  if (ids) check_stored_ids(to, page.ids);
                  if (ages) check_ages(plan, page);
                  if (values) check_values(to, page);
                  sizes.add(page.ids);
                });
}

}  // namespace embank
