#pragma once

#include "storage/rows/row_store.h"

namespace embank {

// Throws unless the table can store these rows, and train on from the slots that are given.
void check_assigned(const TableSpec& spec, Selection batch, Columns<const float> in);

}  // namespace embank
