#include "node/dispatch/call_costs.h"

#include "actors/reply_sizes.h"

namespace embank {
namespace {

constexpr std::uint64_t kBytesForPart = 512;

}  // namespace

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

std::uint64_t LikelyBytes::operator()(const Read& read) const {
  std::uint64_t ids = 0;
  std::uint64_t bytes = message_bytes;
  for (const ReadPart& part : read.parts) {
    ids += part.ids.size();
    bytes += kBytesForPart + part.table.name.size();
  }
  const std::uint64_t width = read.kind == ReadKind::contains ? 1 : widest_row;
  return bytes + std::min<std::uint64_t>(ids * width, read.max_reply_bytes);
}

// A push counts for its share of a round, since one client may have every rank in flight.
std::uint64_t LikelyBytes::operator()(const Change& change) const {
  return held_bytes(change.tables(), change.dense(), message_bytes) /
         (change.kind() == ChangeKind::push ? ranks : 1);
}

std::uint64_t LikelyBytes::operator()(const Describe& describe) const {
  const std::uint64_t named =
      describe.tables.size() *
      (ReplySizes::kForName + (describe.usage ? kMaxShards * ReplySizes::kForShard : 0));
  return message_bytes + named + (describe.everything ? description : 0);
}

std::uint64_t LikelyBytes::operator()(const Scan&) const {
  return message_bytes + ReadCheckpoint::kMostBytes;
}

std::uint64_t LikelyBytes::operator()(const ReadDense&) const {
  return message_bytes + dense;
}

std::uint64_t LikelyBytes::operator()(const ReadCheckpoint& read) const {
  return message_bytes + std::min(read.size, ReadCheckpoint::kMostBytes);
}

CallCount count_of(const Read& read) {
  CallCount count{std::array{Traffic::pull, Traffic::retrieve, Traffic::contains}.at(
      static_cast<std::size_t>(read.kind))};
  for (const ReadPart& part : read.parts) count.ids += part.ids.size();
  return count;
}

CallCount count_of(const Change& change) {
  CallCount count;
  if (change.kind() == ChangeKind::push) count.method = Traffic::push;
  if (change.kind() == ChangeKind::assign) count.method = Traffic::assign;
  if (change.kind() == ChangeKind::remove) count.method = Traffic::remove;
  if (change.portion == Portion::part && !change.parts.empty()) count.method = Traffic::other;
  if (change.portion == Portion::commit_request) count.method = Traffic::commit;
  for (const TablePart& part : change.tables()) count.ids += part.ids.size();
  return count;
}

}  // namespace embank
