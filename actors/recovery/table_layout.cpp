#include "actors/recovery/table_layout.h"

#include "actors/commit/change_plan.h"
#include "actors/node_context.h"

namespace embank {
namespace {

void copy_layout(const TableSpec& from, TableSpec& to) {
  if (from.shards) to.shards = from.shards;
  if (from.device != "auto") to.device = from.device;
}

}  // namespace

LayoutChooser::LayoutChooser(const NodeContext& context, const Layouts& layouts)
    : context_(context), node_shards_win_(layouts.node_shards_win) {
  for (const TableSpec& spec : layouts.tables) copy_layout(spec, requested_[spec.name]);
}

LayoutChooser::Layout LayoutChooser::choose(const StoredTable& stored) const {
  TableSpec spec = stored.spec;
  if (!stored.shards_asked) spec.shards.reset();
  const Placement placement = place(spec);
  if (!spec.shards) spec.shards = default_shards(placement, context_.settings);
  return {spec, placement.devices, stored.shards_asked && spec.shards == stored.spec.shards};
}

Placement LayoutChooser::place(TableSpec& spec) const {
  if (node_shards_win_ && context_.settings.shards_given) spec.shards.reset();
  if (requested_.contains(spec.name)) copy_layout(requested_.at(spec.name), spec);
  return context_.place(spec);
}

}  // namespace embank
