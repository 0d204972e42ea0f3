#include "core/model/settings.h"

#include "base/text.h"

namespace embank {

std::string StoreSettings::describe_node(NodeNumber number) const {
  const NodeAddress& each = nodes.at(number);
  return concat("node ", quote(each.name), " (", printable(each.address), ")");
}

}  // namespace embank
