#include "node/dispatch/call_costs.h"

namespace embank {

constexpr std::uint64_t kBytesForPart = 512;

std::uint64_t held_bytes(std::span<const TablePart> tables, std::span<const DensePart> dense,
                         std::uint64_t message_bytes) {
  // An array either keeps its whole message alive, or is a float32 copy of 16-bit numbers.
  std::uint64_t bytes = std::max(message_bytes, payload_bytes(tables, dense));
  for (const TablePart& part : tables) {
    bytes += kBytesForPart + part.table.name.size();
    for (const SlotValues& slot : part.slots) bytes += sizeof slot + slot.name.size();
  }
  for (const DensePart& part : dense) {
    bytes += kBytesForPart + part.name.size() + std::span(part.shape).size_bytes();
  }
  return bytes;
}

std::uint64_t likely_bytes(const AnyCall& call, std::uint64_t message_bytes,
                           const ReplySizes& sizes, std::uint32_t ranks, bool is_relayed) {
  if (const auto* const read = request_of<Read>(call)) {
    // A relayed call may name a table that this node has not heard of yet.
    const std::uint64_t row = std::max<std::uint64_t>(sizes.widest_row, is_relayed ? 1024 : 0);
    const std::uint64_t reply = count_of(call).ids * (read->kind == ReadKind::contains ? 1 : row);
    std::uint64_t bytes = message_bytes + std::min(reply, read->max_reply_bytes);
    for (const ReadPart& part : read->parts) bytes += kBytesForPart + part.table.name.size();
    return bytes;
  }
  if (const auto* const change = request_of<Change>(call)) {
    // A push counts for its share of a round, since one client may have every rank in flight.
    return held_bytes(change->tables(), change->dense(), message_bytes) /
           (change->kind() == ChangeKind::push ? ranks : 1);
  }
  if (const auto* const describe = request_of<Describe>(call)) {
    const std::uint64_t for_table =
        ReplySizes::kForName + (describe->usage ? kMaxShards * ReplySizes::kForShard : 0);
    return message_bytes + describe->tables.size() * for_table +
           (describe->everything ? sizes.description.load() : 0);
  }
  if (const auto* const file = request_of<ReadCheckpoint>(call)) {
    return message_bytes + std::min(file->size, ReadCheckpoint::kMostBytes);
  }
  if (request_of<Scan>(call)) return message_bytes + ReadCheckpoint::kMostBytes;
  return message_bytes + (request_of<ReadDense>(call) ? sizes.dense.load() : 0);
}

CallCount count_of(const AnyCall& call) {
  CallCount count;
  if (request_of<Scan>(call)) count.method = Traffic::scan;
  if (request_of<ReadDense>(call)) count.method = Traffic::pull_dense;
  if (const auto* const read = request_of<Read>(call)) {
    constexpr std::array kMethods{Traffic::pull, Traffic::retrieve, Traffic::contains};
    count.method = kMethods.at(static_cast<std::size_t>(read->kind));
    for (const ReadPart& part : read->parts) count.ids += part.ids.size();
  }
  if (const auto* const change = request_of<Change>(call)) {
    if (change->kind() == ChangeKind::push) count.method = Traffic::push;
    if (change->kind() == ChangeKind::assign) count.method = Traffic::assign;
    if (change->kind() == ChangeKind::remove) count.method = Traffic::remove;
    // A part that has a ticket only renews its lease.
    if (change->portion == Portion::part && !change->parts.empty()) count.method = Traffic::other;
    if (change->portion == Portion::commit_request) count.method = Traffic::commit;
    if (change->kind() == ChangeKind::alter_table) count.method = Traffic::alter;
    for (const TablePart& part : change->tables()) count.ids += part.ids.size();
  }
  return count;
}

}  // namespace embank
