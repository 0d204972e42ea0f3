#include "node/rpc/method_rights.h"

#include <capnp/schema.h>

#include "base/text.h"
#include "schemas/embank.capnp.h"

namespace embank {

Rights rights_needed(std::uint16_t method) {
  static const std::vector<Rights> needed = [] {
    const capnp::InterfaceSchema store = capnp::Schema::from<schema::Store>();
    std::vector<Rights> all(store.getMethods().size(), Rights::write);
    for (const char* name : {"login", "greet", "prove"}) {
      all[store.getMethodByName(name).getOrdinal()] = Rights::none;
    }
    // Not readCheckpoint, which keeps a checkpoint from being pruned. The handlers of hello and
    // createTable change nothing for a reader.
    for (const char* name : {"hello", "describe", "pull", "retrieve", "contains", "scan",
                             "pullDense", "moreDense", "checkpoints", "createTable", "inspect"}) {
      all[store.getMethodByName(name).getOrdinal()] = Rights::read;
    }
    return all;
  }();
  return method < needed.size() ? needed[method] : Rights::write;
}

Error read_only_error(std::string_view what) {
  return {ErrorKind::unauthorized, concat("the token is read-only, and does not allow ", what)};
}

Error read_only_error(std::uint16_t method) {
  const auto methods = capnp::Schema::from<schema::Store>().getMethods();
  return read_only_error(method < methods.size() ? methods[method].getProto().getName().cStr()
                                                 : "that");
}

}  // namespace embank
