#pragma once

#include <map>

#include "storage/checkpoint/manifest.h"

namespace embank {

struct NodeContext;

// The shards and devices that the user asks for, for tables that are loaded. Where nothing is asked
// for, a table keeps what create_table gave it explicitly, and takes the node's defaults otherwise.
struct Layouts {
  // Only their names, shards and devices count. Of two with one name, the later overrides.
  std::vector<TableSpec> tables;
  // Whether a number of shards in the node's settings overrides the one given to create_table.
  bool node_shards_win = false;
};

// Chooses the shards and devices of tables that come from a checkpoint or from the log, for a store
// and for a follower alike. A device that the node lacks gives a warning and the node's defaults.
class LayoutChooser {
 public:
  struct Layout {
    TableSpec spec;  // With its number of shards.
    std::vector<Device> devices;
    bool shards_asked = false;  // Whether that number is still the one given to create_table.
  };

  // The context must outlive it.
  LayoutChooser(const NodeContext& context, const Layouts& layouts);

  Layout choose(const StoredTable& stored) const;

  // For a create_table that is replayed. Sets the spec's device, and its shards unless they are to
  // be the default.
  Placement place(TableSpec& spec) const;

 private:
  const NodeContext& context_;
  bool node_shards_win_;
  std::map<std::string, TableSpec> requested_;
};

}  // namespace embank
