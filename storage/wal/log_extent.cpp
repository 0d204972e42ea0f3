#include "storage/wal/log_extent.h"

#include "storage/fs/damage.h"

namespace embank {
namespace {

std::optional<Version> version_made_by(const SegmentReader::Record& record) {
  if (record.type == RecordType::commit) return decode_commit(record.body).version;
  if (record.type == RecordType::decision) return decode_decision(record.body).version;
  return std::nullopt;
}

void extend(LogExtent& extent, const LogFolder& log, std::uint64_t number) {
  const Path path = log.segment(number);
  SegmentReader reader(log.files(), path);
  if (reader.start().has_changes) extent.version = std::max(extent.version, reader.start().version);
  while (true) {
    while (const auto record = reader.next()) {
      const std::optional<Version> version =
          reading(path, [&] { return version_made_by(*record); });
      if (!version) continue;
      extent.version = std::max(extent.version, *version);
      extent.last_change = {reader.start().epoch, *version};
    }
    const std::uint64_t gap = reader.offset();
    if (reader.rest() != SegmentReader::Rest::more_records) return;
    // What looks like damage may be a record that a running store has finished meanwhile.
    if (SegmentReader(reader).next()) continue;
    if (!extent.damage) extent.damage = damaged(path, "is damaged at byte ", gap);
    if (!reader.skip_damage()) return;
  }
}

}  // namespace

std::uint64_t first_segment_after(const CheckpointFolder::Origin& origin, const LogFolder& log,
                                  bool is_of_lead) {
  if (is_of_lead) return std::max<std::uint64_t>(origin.log_segment, 1);
  // A checkpoint names only the lead's segment.
  for (const std::uint64_t number : log.segments()) {
    if (SegmentReader(log.files(), log.segment(number)).start().origin == origin.key) return number;
  }
  return log.newest() + 1;
}

LogExtent extent_of(const LogFolder& log, std::uint64_t first) {
  LogExtent extent;
  std::vector<std::uint64_t> numbers = log.segments();
  const std::uint64_t newest = log.newest();
  if (newest > 0 && (numbers.empty() || numbers.back() < newest)) numbers.push_back(newest);
  for (const std::uint64_t number : numbers) {
    if (number < first) continue;
    const std::optional<Error> failure = failure_of([&] { extend(extent, log, number); });
    if (failure && failure->kind() != ErrorKind::corrupt_checkpoint) throw Error(*failure);
    if (!extent.damage) extent.damage = failure;
  }
  return extent;
}

bool may_hold_changes(const LogFolder& log, std::uint64_t end) {
  for (const std::uint64_t number : log.segments()) {
    if (number >= end) break;
    try {
      SegmentReader reader(log.files(), log.segment(number));
      while (const auto record = reader.next()) {
        if (record->type == RecordType::commit || record->type == RecordType::decision) return true;
      }
      if (reader.rest() == SegmentReader::Rest::more_records) return true;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::corrupt_checkpoint) throw;
      return true;
    }
  }
  return false;
}

}  // namespace embank
