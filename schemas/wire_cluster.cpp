#include "core/model/errors.h"
#include "schemas/wire.h"

namespace embank::wire {

void write(schema::Ticket::Builder to, const PartTicket& ticket) {
  to.setNode(ticket.node);
  to.setNumber(ticket.number);
  to.setSeal(ticket.seal);
}

PartTicket read(schema::Ticket::Reader from) {
  return {from.getNode(), from.getNumber(), from.getSeal()};
}

void write(schema::NodeStatus::Builder to, const NodeStatus& node) {
  to.setState(static_cast<schema::NodeStatus::State>(node.state));
  to.setProblem(text(node.problem));
  to.setShards(node.shards);
  to.setVersion(node.version);
}

NodeStatus read(schema::NodeStatus::Reader from) {
  return {
      static_cast<NodeStatus::State>(std::min(from.getState(), schema::NodeStatus::State::BROKEN)),
      read(from.getProblem()), from.getShards(), from.getVersion()};
}

void write(schema::Routing::Builder to, const Change& change) {
  to.setPortion(static_cast<schema::Routing::Portion>(change.portion));
  write_all(to.initTickets(change.parts.size()), change.parts);
  if (change.refusal) write(to.initRefusal(), {}, change.refusal);
}

void read(schema::Routing::Reader from, Change& change) {
  if (from.getNodes() <= 1) return;
  if (from.getPortion() > schema::Routing::Portion::OUTLINE ||
      from.getTickets().size() > kMaxNodes) {
    throw invalid_argument("the routing has an unknown portion, or more tickets than nodes");
  }
  change.portion = static_cast<Portion>(from.getPortion());
  change.parts = read_all(from.getTickets());
  change.refusal = failure_of([&] { read(from.getRefusal()); });
}

}  // namespace embank::wire
