#include "core/training/adoption.h"

#include "core/kernels/row_format.h"
#include "core/specs/options.h"
#include "core/specs/spec_changes.h"
#include "core/specs/spec_json.h"

namespace embank {

std::optional<Adoption> adoption_of(const AlterTable& alter) {
  return for_table(alter.name, [&]() -> std::optional<Adoption> {
    const Json given = parse_json(alter.options);
    if (!given.contains("adopt")) return std::nullopt;
    Adoption adoption{within("adopt", [&] { return optimizer_from_json(given.at("adopt")); })};
    Options(given, {"adopt", "restart"}).read("restart", adoption.restart);
    return adoption;
  });
}

AlterTable as_alter(const std::string& table, const Adoption& adoption) {
  return {table,
          to_text(Json{{"adopt", as_json(adoption.optimizer)}, {"restart", adoption.restart}})};
}

std::optional<Adopted> adopted(const TableInfo& stored, const Adoption& adoption) {
  if (!stored.spec.follows_trainer) return std::nullopt;
  const Optimizer& was = stored.spec.optimizer;
  const Optimizer& wanted = adoption.optimizer;
  // With no step since, a restart has been made already, perhaps by another rank.
  const bool restarts = adoption.restart && stored.steps > 0 && !slot_names(was).empty();
  if (serves(was, wanted) && !restarts) {
    // A new table takes the trainer's numbers all the same, so that its spec shows them.
    const bool is_new = stored.steps == 0 && !stored.spec.imported;
    if (!is_new || as_json(was) == as_json(wanted)) return std::nullopt;
  }
  TableSpec spec = stored.spec;
  spec.optimizer = wanted;
  const std::size_t kept_slots = count_kept_slots(was, wanted);
  if (spec.imported && !restarts && kept_slots < slot_names(was).size()) {
    throw table_error(spec.name, "it was imported, and its slots (", join(slot_names(was)),
                      ") are those of the optimizer ", to_text(was),
                      ". They would be lost with the trainer's, which is ", to_text(wanted),
                      ". To train on with them, give the layer that kind as optimizer=. To drop ",
                      "them, call table.alter(optimizer=...)");
  }
  spec.imported.reset();
  return Adopted{std::move(spec), restarts || was.kind != wanted.kind};
}

bool awaits_optimizer(const TableInfo& table) {
  const TableSpec& spec = table.spec;
  return spec.follows_trainer && !spec.imported && table.steps == 0 &&
         as_json(spec.optimizer) == as_json(Optimizer());
}

std::optional<TableSpec> with_stated_optimizer(const TableInfo& stored, const CreateTable& create) {
  if (create.spec.follows_trainer || !awaits_optimizer(stored)) return std::nullopt;
  TableSpec spec = stored.spec;
  spec.follows_trainer = false;
  spec.optimizer = create.spec.optimizer;
  if (spec_conflict(spec, create.spec, create.stated)) return std::nullopt;
  return spec;
}

}  // namespace embank
