// The sequencer's state, to and from a checkpoint's manifest.
#include "actors/commit/sequencer.h"

namespace embank {

Manifest Sequencer::manifest() const {
  Manifest manifest;
  manifest.version = catalog_.version;
  manifest.last_table_id = catalog_.last_id;
  for (const TableInfo* table : catalog_.tables()) {
    const Catalog::Entry& entry = catalog_.entry(table->ref());
    manifest.tables.push_back(
        {table->id, table->spec, entry.shards_asked, table->steps, entry.history});
    manifest.tables.back().steps_rewound = table->steps_rewound;
    manifest.tables.back().shards.resize(table->devices.size());
  }
  if (catalog_.has_dense()) {
    const Catalog::Entry& entry = catalog_.dense_entry();
    manifest.dense = StoredDense{entry.info.spec.optimizer, entry.info.steps, entry.history,
                                 catalog_.dense().changed_at};
    manifest.dense->imported = catalog_.dense().imported;
    for (const auto& [name, shape] : catalog_.dense().shapes) {
      manifest.dense->parameters.push_back({name, shape});
    }
  }
  records_.save(manifest);
  return manifest;
}

void Sequencer::restore(const Manifest& manifest) {
  catalog_.version = manifest.version;
  catalog_.last_id = manifest.last_table_id;
  records_.restore(manifest);
  if (!manifest.dense) return;
  catalog_.add_dense(manifest.dense->optimizer);
  Catalog::Entry& entry = catalog_.entry(TableRef{"", kDenseTable});
  entry.info.steps = manifest.dense->steps;
  entry.history = manifest.dense->recent_steps;
  catalog_.dense().changed_at = manifest.dense->changed_at;
  catalog_.dense().imported = manifest.dense->imported;
  for (const auto& [name, shape] : manifest.dense->parameters)
    catalog_.dense().shapes[name] = shape;
}

const TableInfo& Sequencer::restore_table(const StoredTable& stored, TableSpec spec,
                                          const std::vector<Device>& devices, bool shards_asked) {
  Catalog::Entry& entry = catalog_.add_table(std::move(spec), devices, stored.id);
  entry.info.steps = stored.steps;
  entry.info.steps_rewound = stored.steps_rewound;
  entry.history = stored.recent_steps;
  entry.shards_asked = shards_asked;
  return entry.info;
}

}  // namespace embank
