// A table's mark says which rows it holds: two tables with one mark give the same row for every id,
// whichever stores they are in. It is a hash of how the rows came about, not of the rows, so the
// same training in two stores gives two marks. These hashes are part of the format.
#pragma once

#include "core/kernels/hash.h"
#include "embank/data.h"
#include "embank/spec.h"

namespace embank {

using Mark = std::uint64_t;

inline constexpr std::size_t kMaxProvenanceBytes = 1024;

// The mark of a table that holds only initial rows. The spec must have its defaults filled in.
Mark initial_mark(const TableSpec& spec);

// `change` names what was done: it is a digest of the rows, or is unique to that change.
inline Mark mark_after(Mark before, std::uint64_t change) {
  return derive_key(before, change);
}

// For rows that go on under another spec, which may round them or give other initial rows.
Mark mark_under(const TableSpec& now, const TableSpec& before, Mark mark);

// The digest that a node gives an assign without ids, which leaves the mark as it is.
inline constexpr std::uint64_t kDigestOfNoRows = ~std::uint64_t{1};

// Stands for an assign of these rows. It is odd, and so neither 0 nor kDigestOfNoRows.
std::uint64_t digest_of_rows(std::span<const Id> ids, std::span<const float> rows);

}  // namespace embank
