#include "client/retargeting.h"

#include "client/device/device_groups.h"
#include "client/gradient_sums.h"

namespace embank {
namespace {

// A shard trusts arrays on a GPU to have been checked and routed by the spec that it has now.
void move_to_host(TablePart& part, const Session& session, const CallContext& context) {
  const auto batch =
      begin_batch(*session.options().accelerator, part.device.value().arrays.stream, context);
  part.ids = batch->on_host<Id>(part.ids);
  part.values = batch->on_host<float>(part.values);
  part.device.reset();
}

}  // namespace

bool retarget(PushGradients& push, std::vector<PartSource>& sources, Session& session,
              KnownTables& tables, const CallContext& context) {
  std::vector<std::string> names;
  names.reserve(push.tables.size());
  for (const TablePart& part : push.tables) names.push_back(part.table.name);
  const CallContext fresh = tables.catch_up(names, context);

  bool was_altered = false;
  for (std::size_t i = 0; i < push.tables.size(); ++i) {
    TablePart& part = push.tables[i];
    PartSource& source = sources.at(i);
    const KnownTable now = tables.get(part.table.name, fresh);
    if (now.info->id == part.table.id) continue;
    const TableSpec& spec = now.info->spec;
    if (now.info->origin != source.table->origin || spec.dim != source.table->spec.dim)
      return false;
    was_altered = true;
    if (source.is_lr_for_optimizer &&
        rate_key(spec.optimizer) != rate_key(source.table->spec.optimizer)) {
      part.step.lr = now.step.lr;
      part.step.hyperparameters = nullptr;
    }
    source.table = now.info;
    part.table = now.info->ref();
    if (part.device) move_to_host(part, session, context);
    if (spec.admit_after > 1 && !source.positions.empty())
      part.counts = count_each(source.positions, part.ids.size());
  }
  return was_altered;
}

}  // namespace embank
