// What create_table and alter make of a table that exists. An option that a call does not state is
// neither compared nor changed. `stated` is as in CreateTable.
#pragma once

#include <string_view>

#include "core/requests/change.h"

namespace embank {

// What a C++ caller states with a spec: its dim, and the fields that differ from their defaults.
std::string stated_options(const TableSpec& spec);

std::optional<double> stated_lr(const CreateTable& create);

// What keeps `wanted` from being the stored table, such as "dim is 8, not 4". The initializer,
// seed, lr, shards and device do not count.
std::optional<std::string> spec_conflict(const TableSpec& stored, const TableSpec& wanted,
                                         std::string_view stated = {});

// `spec` with the options that decide what the rows and slots of `source` mean. These can be merged
// into a table only if that makes no conflict with its own spec.
TableSpec with_records_of(const TableSpec& source, TableSpec spec);

// What keeps the rows and slots of an imported table from training on as `wanted`.
std::optional<std::string> import_conflict(const TableSpec& imported, const TableSpec& wanted);

// Throws unless the call may take the stored table as the one that it asks for.
void check_same_table(const TableSpec& stored, const CreateTable& create);

// A warning for a stated initializer or seed that the stored table does not have.
std::vector<std::string> kept_differences(const TableSpec& stored, const CreateTable& create);

// The spec after an AlterTable with these options. Throws Error.
TableSpec altered(const TableSpec& stored, std::string_view options);

// The spec that create_table gives an imported table, or nothing if it takes the table as it is.
// It stays imported until an optimizer is stated.
// Throws Error if the table's rows and slots could not train on under it.
std::optional<TableSpec> settled(const TableSpec& imported, const TableSpec& wanted,
                                 std::string_view stated);

// The call that a node makes at its start for one of the settings' tables.
CreateTable configured_table(const StoreSettings& settings, const TableSpec& spec);

// A configuration may state another lr than the stored one, or what has since been altered. The
// node must start all the same, so it leaves that call out, and gives this warning. `stored` is
// null if no table has the name.
std::optional<std::string> overruled_configuration(const CreateTable& create,
                                                   const TableInfo* stored);

}  // namespace embank
