#include "actors/shard/gradients.h"

#include "core/kernels/matrix_kernels.h"

namespace embank {

Array<const std::uint32_t> sum_counts(const std::vector<Piece>& pieces, const Distinct& distinct) {
  const auto sums = Array<std::uint32_t>::uninitialized(distinct.ids.size());
  std::ranges::fill(sums, 0);
  const std::uint32_t* number = distinct.numbers.data();
  for (const Piece& piece : pieces) {
    const Batch batch = piece.batch();
    for (std::size_t i = 0; i < batch.size(); ++i, ++number) {
      sums[*number] += std::min(batch.count(i), kMaxAdmitAfter - sums[*number]);
    }
  }
  return sums;
}

Distinct distinct_ids(const std::vector<Piece>& pieces) {
  std::vector<std::span<const Id>> batches;
  batches.reserve(pieces.size());
  for (const Piece& piece : pieces) batches.emplace_back(piece.routed.ids);
  return find_distinct(batches);
}

std::vector<Piece> merge_duplicates(std::vector<Piece> pieces, std::size_t dim, bool with_counts) {
  const Distinct distinct = distinct_ids(pieces);
  if (!distinct.had_duplicates()) return pieces;

  const auto merged = Array<float>::uninitialized(distinct.ids.size() * dim);
  GradientSums sums(merged.data(), distinct.ids.size(), dim);
  const std::uint32_t* numbers = distinct.numbers.data();
  for (const Piece& piece : pieces) {
    add_gradients(sums, numbers, piece.routed.selection(), {piece.values.data(), dim});
    numbers += piece.routed.ids.size();
  }
  sums.finish();
  Piece all{.routed = {distinct.ids}, .values = merged};
  if (with_counts) all.counts = sum_counts(pieces, distinct);
  return {all};
}

}  // namespace embank
