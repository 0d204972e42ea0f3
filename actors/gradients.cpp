#include "actors/gradients.h"

#include "core/distinct.h"
#include "core/matrix_kernels.h"

namespace embank {

std::vector<Piece> merge_duplicates(std::vector<Piece> pieces, std::size_t dim) {
  std::vector<std::span<const Id>> batches;
  batches.reserve(pieces.size());
  for (const Piece& piece : pieces) batches.emplace_back(piece.share.ids);
  const Distinct distinct = find_distinct(batches);
  if (!distinct.had_duplicates()) return pieces;

  const auto merged = Array<float>::uninitialized(distinct.ids.size() * dim);
  GradientSums sums(merged.data(), distinct.ids.size(), dim);
  const std::uint32_t* numbers = distinct.numbers.data();
  for (const Piece& piece : pieces) {
    add_gradients(sums, numbers, piece.share.selection(), piece.values.data());
    numbers += piece.share.ids.size();
  }
  sums.finish();
  return {Piece{.share = {distinct.ids}, .values = merged}};
}

}  // namespace embank
