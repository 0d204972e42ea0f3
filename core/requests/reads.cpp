#include "core/requests/reads.h"

#include "core/model/errors.h"

namespace embank {

void describe(const Describe& request, Description& reply,
              const std::function<Contents()>& contents,
              const std::function<TableInfo(const std::string&)>& find) {
  for (const std::string& name : request.tables) reply.tables.push_back(find(name));
  if (!request.everything) return;
  Contents all = contents();
  reply.tables.clear();
  for (const std::string& name : all.tables) reply.tables.push_back(find(name));
  reply.dense = std::move(all.dense);
  reply.dense_steps = all.dense_steps;
}

ReadAllocator::ReadAllocator(const Read& read, ReadReply& reply)
    : read_(read), reply_(reply), budget_(read.max_reply_bytes) {
  reply.oldest_version = reply.stamp.version;
  reply.parts.reserve(read.parts.size());
}

const ReadResult& ReadAllocator::add(const ReadPart& part, const TableSpec& spec) {
  ReadResult& result = reply_.parts.emplace_back();
  const std::size_t count = part.ids.size();
  // The host cannot read ids that lie on a GPU. The client library has checked those.
  if (!part.device) {
    if (count > kMaxBatchIds) throw table_error(spec.name, "too many ids");
    check_vocabulary(spec, part.ids);
    charge_reply(read_, spec, count, budget_);
    if (read_.kind == ReadKind::contains) {
      return result = {.present = Array<std::uint8_t>::uninitialized(count)};
    }
    if (part.out.empty())
      return result = {allocate_rows(spec, count, read_.kind == ReadKind::retrieve)};
    check_matrix(spec, "out", part.out.size(), count, spec.dim);
  }
  return result = {{.dim = spec.dim, .rows = part.out}};
}

ScanPage allocate_page(const Scan& scan, ScanReply& reply, const TableSpec& spec, std::uint32_t tag,
                       std::size_t row_index_end, std::size_t page_bytes) {
  const std::uint64_t upper_half = std::uint64_t{tag} << 32;
  const std::uint64_t cursor = scan.cursor & ~upper_half;
  const std::size_t end = cursor == 0 ? row_index_end : std::min(cursor, row_index_end);
  const std::size_t row_bytes = sizeof(Id) + reply_bytes_per_id(ReadKind::retrieve, spec);
  const std::size_t count = std::min(end, page_bytes / row_bytes);
  const auto ids = Array<Id>::uninitialized(count);
  reply.rows = allocate_rows(spec, count, true);
  reply.rows.ids = ids;
  reply.cursor = end > count ? upper_half | (end - count) : 0;
  return {end - count, count, ids.data()};
}

}  // namespace embank
