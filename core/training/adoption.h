// How a table that follows its trainer gets an optimizer: a framework has it adopt the model's, and
// it goes on following; or a create_table states one, and it no longer does.
#pragma once

#include <string_view>

#include "core/requests/change.h"

namespace embank {

// An AlterTable with the options {"adopt": OPTIMIZER, "restart": BOOL}.
struct Adoption {
  Optimizer optimizer;
  bool restart = false;  // The slots start afresh, even if the optimizer's kind stays.
};

// Nothing if it is an alter of the usual kind. Throws Error.
std::optional<Adoption> adoption_of(const AlterTable& alter);
AlterTable as_alter(const std::string& table, const Adoption& adoption);

struct Adopted {
  TableSpec spec;
  bool starts_afresh = false;  // No slot keeps its values, and the step count goes back to 0.
};

// Nothing if the table stays as it is: it does not follow, or its optimizer serves. So all ranks of
// a job may ask for the same. Throws Error if imported slots would be lost.
std::optional<Adopted> adopted(const TableInfo& stored, const Adoption& adoption);

// Whether the table follows, and still has the default optimizer and no step. No trainer relies on
// such a table's optimizer, so a create_table or the merge of a draft may replace it.
bool awaits_optimizer(const TableInfo& table);

// The spec after a create_table that states an optimizer for a table that awaits one. It is nothing
// in any other case, and if the call conflicts with the table.
std::optional<TableSpec> with_stated_optimizer(const TableInfo& stored, const CreateTable& create);

}  // namespace embank
