#include "client/routing/by_node.h"

#include <cstring>

#include "base/parallel.h"
#include "core/model/errors.h"

namespace embank {
namespace {

Array<const float> rows_of(const Array<const float>& matrix, const TablePart& part,
                           const RoutedIds& routed) {
  if (matrix.empty()) return {};
  if (part.ids.empty() || matrix.size() % part.ids.size() != 0) {
    throw table_error(part.table.name, matrix.size(), " numbers do not make ", part.ids.size(),
                      " rows");
  }
  const std::size_t width = matrix.size() / part.ids.size();
  const std::size_t count = routed.ids.size();
  if (count == 0) return {};
  // Summed gradients come sorted by node, so a node's rows are one stretch and need no copy.
  if (routed.positions[count - 1] - routed.positions[0] == count - 1) {
    return matrix.slice(routed.positions[0] * width, count * width);
  }
  const auto rows = Array<float>::uninitialized(count * width);
  expand_rows(matrix.data(), routed.positions, width, rows.data(), Writes::cached);
  return rows;
}

// For an array that is empty, or has one number for each id.
template <class T>
Array<const T> numbers_of(const Array<const T>& all, const RoutedIds& routed) {
  if (all.empty()) return {};
  const auto own = Array<T>::uninitialized(routed.ids.size());
  for (std::size_t i = 0; i < own.size(); ++i) own[i] = all[routed.positions[i]];
  return own;
}

std::vector<RoutedIds> route_to_nodes(const TableRef& table, const Array<const Id>& ids,
                                      const ClusterMap& cluster) {
  if (ids.size() > kMaxBatchIds) throw table_error(table.name, "too many ids");
  return cluster.route_to_nodes(ids, table.partition_bits.value_or(kPartitionBits));
}

template <class T>
void scatter(const Array<T>& from, const RoutedIds& routed, std::size_t width, std::size_t total,
             Array<T>& to) {
  if (to.empty()) to = Array<T>::uninitialized(total * width);
  if (from.size() != routed.ids.size() * width || to.size() != total * width) {
    throw Error(ErrorKind::unavailable, "the nodes' replies do not fit together");
  }
  for (std::size_t i = 0; i < routed.ids.size(); ++i) {
    std::memcpy(&to[routed.positions[i] * width], &from[i * width], width * sizeof(T));
  }
}

}  // namespace

TablePart part_for(const TablePart& whole, const RoutedIds& some) {
  TablePart part{whole.table, some.ids, rows_of(whole.values, whole, some), {}, whole.step};
  part.counts = numbers_of(whole.counts, some);
  part.last_steps = numbers_of(whole.last_steps, some);
  for (const SlotValues& slot : whole.slots) {
    const Array<const float> values = rows_of(slot.values, whole, some);
    part.slots.push_back({slot.name, values});
  }
  return part;
}

std::vector<PartOnNode> parts_of(const Change& change, const ClusterMap& cluster) {
  std::vector tables(cluster.size(), std::vector<TablePart>(change.tables().size()));
  std::vector<std::vector<DensePart>> dense(cluster.size());
  parallel_for(change.tables().size(), payload_bytes(change.tables(), {}), [&](std::size_t i) {
    const TablePart& whole = change.tables()[i];
    const std::vector<RoutedIds> routed = route_to_nodes(whole.table, whole.ids, cluster);
    for (NodeNumber node = 0; node < cluster.size(); ++node)
      tables[node][i] = part_for(whole, routed[node]);
  });
  for (const DensePart& part : change.dense()) {
    dense[cluster.holder_of_dense(part.name)].push_back(part);
  }
  Change bare{change.operation, {change.id.client, change.id.sequence}, Portion::part};
  bare.set_parts({}, {});
  std::vector<PartOnNode> parts;
  for (NodeNumber node = 0; node < cluster.size(); ++node) {
    if (dense[node].empty() && payload_bytes(tables[node], {}) == 0) continue;
    parts.emplace_back(PartOnNode{node, bare})
        .change.set_parts(std::move(tables[node]), std::move(dense[node]));
  }
  return parts;
}

ReadByNode::ReadByNode(const Read& read, const ClusterMap& cluster) : read_(read) {
  for (const ReadPart& part : read.parts)
    routed_.push_back(route_to_nodes(part.table, part.ids, cluster));
  const auto add_leg = [&](NodeNumber node) {
    Read request{read.kind, {}, read.min_version};
    request.sent_as = read.sent_as;
    for (std::size_t i = 0; i < read.parts.size(); ++i) {
      const ReadPart& part = read.parts[i];
      request.parts.push_back({part.table, routed_[i][node].ids, {}, part.bytes_per_id, true});
    }
    legs_.push_back({node, std::move(request)});
  };
  for (NodeNumber node = 0; node < cluster.size(); ++node) {
    const auto has_ids = [&](const std::vector<RoutedIds>& routed) {
      return !routed[node].ids.empty();
    };
    if (std::ranges::any_of(routed_, has_ids)) add_leg(node);
  }
  if (legs_.empty()) add_leg(cluster.lead());
}

ReadResult ReadByNode::join(std::size_t part) const {
  const std::size_t total = read_.parts[part].ids.size();
  ReadResult joined{{.rows = read_.parts[part].out}};
  for (const Leg& leg : legs_) {
    const RoutedIds& routed = routed_[part][leg.node];
    const ReadResult& reply = leg.reply.parts.at(part);
    if (read_.kind == ReadKind::contains) {
      scatter(reply.present, routed, 1, total, joined.present);
      continue;
    }
    joined.rows.dim = reply.rows.dim;
    scatter(reply.rows.rows, routed, reply.rows.dim, total, joined.rows.rows);
    joined.rows.slots.resize(reply.rows.slots.size());
    for (std::size_t i = 0; i < reply.rows.slots.size(); ++i) {
      const Slot& slot = reply.rows.slots[i];
      joined.rows.slots[i].name = slot.name;
      joined.rows.slots[i].width = slot.width;
      scatter(slot.values, routed, slot.width, total, joined.rows.slots[i].values);
    }
  }
  return joined;
}

ReadReply ReadByNode::join() const {
  ReadReply reply{.parts = std::vector<ReadResult>(read_.parts.size())};
  std::size_t bytes = 0;
  for (const ReadPart& part : read_.parts) bytes += part.ids.size() * part.bytes_per_id;
  parallel_for(reply.parts.size(), bytes, [&](std::size_t i) { reply.parts[i] = join(i); });
  return reply;
}

}  // namespace embank
