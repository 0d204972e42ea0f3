#include "core/requests/change.h"

#include <utility>

#include "core/model/errors.h"
#include "core/model/marks.h"
#include "core/requests/requests.h"

namespace embank {
namespace {

void check_pending(const TableSpec& spec, const TablePart& part) {
  if (!part.values.empty() || !part.slots.empty())
    throw table_error(spec.name, "pending ids have no rows or slots");
  const auto fits = [&](std::uint32_t count) { return count > 0 && count < spec.admit_after; };
  if (part.counts.size() != part.ids.size() || !std::ranges::all_of(part.counts, fits))
    throw table_error(spec.name, "each pending id needs a count above 0 and below admit_after");
}

}  // namespace

Operation empty_operation(ChangeKind kind) {
  const std::array<Operation, std::variant_size_v<Operation>> all{
      PushGradients(), AssignRows(),  RemoveRows(), CreateTable(), DropTable(),
      InitDense(),     AssignDense(), AlterTable(), RenameTable(), PublishDrafts()};
  return all.at(static_cast<std::size_t>(kind));
}

std::span<const TablePart> Change::tables() const {
  const auto tables_of = [](const auto& typed) -> std::span<const TablePart> {
    if constexpr (requires { typed.tables; }) return typed.tables;
    return {};
  };
  return std::visit(tables_of, operation);
}

std::span<const DensePart> Change::dense() const {
  const auto dense_of = [](const auto& typed) -> std::span<const DensePart> {
    if constexpr (requires { typed.dense; }) return typed.dense;
    return {};
  };
  return std::visit(dense_of, operation);
}

void Change::set_parts(std::vector<TablePart> tables, std::vector<DensePart> dense) {
  const auto take = [&](auto& typed) {
    if constexpr (requires { typed.tables; }) typed.tables = std::exchange(tables, {});
    if constexpr (requires { typed.dense; }) typed.dense = std::exchange(dense, {});
  };
  std::visit(take, operation);
  if (!tables.empty()) throw invalid_argument("a dense change takes no tables");
  if (!dense.empty()) throw invalid_argument("an assign or a remove takes exactly one table");
}

std::uint64_t digest_of_assign(const Change& assign) {
  const auto has_no_ids = [](const TablePart& part) { return part.ids.empty(); };
  if (assign.portion == Portion::whole && std::ranges::all_of(assign.tables(), has_no_ids))
    return kDigestOfNoRows;
  return std::get<AssignRows>(assign.operation).digest;
}

Change commit_request_of(const Change& change) {
  std::vector<TablePart> tables;
  for (const TablePart& part : change.tables())
    tables.push_back({part.table, {}, {}, {}, part.step});
  std::vector<DensePart> dense;
  for (const DensePart& part : change.dense()) {
    const bool goes_on = part.offset > 0 && change.portion != Portion::commit_request;
    if (!goes_on) dense.push_back({part.name, part.shape});
  }
  // Of a push's dense gradients, the lead needs to know only that there are some.
  if (change.kind() == ChangeKind::push && !dense.empty()) dense.resize(1);
  Change request{change.operation, change.id, Portion::commit_request};
  request.set_parts(std::move(tables), std::move(dense));
  if (auto* const assign = request.as<AssignRows>()) assign->digest = digest_of_assign(change);
  return request;
}

std::uint64_t payload_bytes(const TablePart& part) {
  std::uint64_t bytes = part.ids.size_bytes() + part.values.size_bytes() +
                        part.counts.size_bytes() + part.last_steps.size_bytes();
  for (const SlotValues& slot : part.slots) bytes += slot.values.size_bytes();
  return bytes;
}

std::uint64_t payload_bytes(std::span<const TablePart> tables, std::span<const DensePart> dense) {
  std::uint64_t bytes = 0;
  for (const TablePart& part : tables) bytes += payload_bytes(part);
  for (const DensePart& part : dense) {
    bytes += part.values.size_bytes() + (part.rows ? part.rows->size_bytes() : 0);
  }
  return bytes;
}

std::uint64_t payload_bytes(const Change& change) {
  return payload_bytes(change.tables(), change.dense());
}

std::uint64_t payload_bytes(std::span<const MovedRows> moved) {
  std::uint64_t bytes = 0;
  for (const MovedRows& some : moved) {
    bytes += some.ids.size_bytes() + some.rows.size_bytes() + some.last_steps.size_bytes() +
             some.pending.size_bytes() + some.since.size_bytes() + some.counts.size_bytes();
    for (const Array<const float>& slot : some.slots) bytes += slot.size_bytes();
  }
  return bytes;
}

std::uint64_t host_bytes(const Change& change) {
  std::uint64_t bytes = payload_bytes(change);
  for (const TablePart& part : change.tables()) bytes -= part.device ? payload_bytes(part) : 0;
  return bytes;
}

std::optional<Round> round_of(const Change& change, const TrainingSettings& training) {
  const auto* const push = change.as<PushGradients>();
  return push != nullptr ? training.round_for(push->round, push->rank) : std::nullopt;
}

void check_round(const Round& round, const TrainingSettings& training) {
  if (round.size == 0 || round.size > kMostRanks)
    throw invalid_argument("a round has from 1 to ", kMostRanks, " ranks, not ", round.size);
  if (round.rank >= round.size)
    throw invalid_argument("a round of ", round.size, " ranks has no rank ", round.rank);
  if (training.mode == TrainingMode::sync && round.size != training.grads_to_wait) {
    throw invalid_argument("this job has ", round.size, " ranks, but the node's file says mode = ",
                           "\"sync\" with grads_to_wait = ", training.grads_to_wait,
                           ". Make them equal, or take both keys out of the file: each job then ",
                           "gets rounds of its own size");
  }
}

void check_push_size(std::uint64_t bytes, const StoreSettings& settings) {
  if (bytes <= settings.max_push_bytes) return;
  throw invalid_argument("this change has ", bytes, " bytes, and max_push_bytes allows ",
                         settings.max_push_bytes, " (", format_bytes(settings.max_push_bytes),
                         "): send smaller batches, or raise max_push_bytes under [limits]");
}

void check_values(const TableSpec& spec, ChangeKind kind, const TablePart& part) {
  if (!part.last_steps.empty()) {
    if (kind != ChangeKind::assign || !spec.has_retention())
      throw table_error(spec.name, "only an assign to a table with retention takes last steps");
    if (part.last_steps.size() != part.ids.size())
      throw table_error(spec.name, "there must be a last step for each id");
    if (!part.counts.empty()) return check_pending(spec, part);
  }
  check_matrix(spec, kind == ChangeKind::push ? "the gradients" : "the rows", part.values.size(),
               part.ids.size(), kind == ChangeKind::remove ? 0 : spec.dim);
  if (part.counts.empty()) return;
  if (kind != ChangeKind::push) throw table_error(spec.name, "only a push takes counts");
  if (part.counts.size() != part.ids.size() || std::ranges::count(part.counts, 0U) > 0) {
    throw table_error(spec.name, "counts must have a number above 0 for each id");
  }
}

}  // namespace embank
