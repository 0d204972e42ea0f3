#include <utility>

#include "client/session/client_state.h"

namespace embank {
namespace {

ReadResult read(ClientState& client, const std::string& name, ReadKind kind,
                std::span<const Id> ids) {
  return client.run_on(name, [&](const KnownTable& table, const CallContext& context) {
    const ReadPart part{table.info->ref(),
                        Array<const Id>::borrow(ids),
                        {},
                        reply_bytes_per_id(kind, table.info->spec)};
    return client.session().call(Read{kind, {part}}, context).parts.at(0);
  });
}

Error rows_have_moved(const std::string& table) {
  return {ErrorKind::unavailable,
          concat("table ", quote(table),
                 ": the store was restarted or restored during the scan: scan again")};
}

TableInfo fetch(ClientState& client, const std::string& name, bool usage = false) {
  return client.run(
      [&](const CallContext& context) { return client.tables().fetch(name, context, usage); });
}

}  // namespace

TableSpec Table::spec() const {
  return fetch(*client_, name_).spec;
}

std::uint32_t Table::dim() const {
  return client_->run_on(
      name_, [](const KnownTable& table, const CallContext&) { return table.info->spec.dim; });
}

std::uint64_t Table::size() const {
  return total_usage(fetch(*client_, name_, true)).rows;
}

std::uint32_t Table::num_shards() const {
  return static_cast<std::uint32_t>(fetch(*client_, name_, true).shards.size());
}

std::uint64_t Table::steps() const {
  return fetch(*client_, name_).steps;
}

double Table::lr() const {
  return client_->run_on(name_, [](const KnownTable& table, const CallContext&) {
    return table.step.lr.value_or(table.info->spec.optimizer.lr);
  });
}

std::optional<double> Table::own_lr() const {
  return client_->run_on(name_,
                         [](const KnownTable& table, const CallContext&) { return table.step.lr; });
}

void Table::set_lr(std::optional<double> lr) const {
  client_->tables().set_lr(name_, lr);
}

Array<float> Table::pull(std::span<const Id> ids) const {
  return client_->pull({Lookup{{name_, ids}}}, 0).matrices[0].values;
}

Rows Table::retrieve(std::span<const Id> ids) const {
  Rows rows = read(*client_, name_, ReadKind::retrieve, ids).rows;
  rows.ids = Array<const Id>::copy_of(ids);
  return rows;
}

Array<std::uint8_t> Table::contains(std::span<const Id> ids) const {
  return read(*client_, name_, ReadKind::contains, ids).present;
}

Scanner Table::scan(std::optional<std::uint32_t> shard) const {
  Stamp seen;
  std::uint64_t generation = 0;
  TableInfo table = client_->run([&](const CallContext& context) {
    seen = context.seen;
    generation = context.generation;
    return client_->tables().fetch(name_, context, true);
  });
  table.spec.shards = static_cast<std::uint32_t>(table.shards.size());
  if (shard) check_shard(table.spec, *shard);
  const std::uint32_t end = shard ? *shard + 1 : table.spec.shards.value();
  return Scanner([client = client_, next = Scan{table.ref(), shard.value_or(0)}, end, seen,
                  generation, begun = false]() mutable -> std::optional<Rows> {
    while (next.shard < end) {
      ScanReply page =
          client->session().call(next, {seen, client->session().deadline(), generation});
      // A restart or a restore reorders the rows, so the cursor no longer holds.
      if (std::exchange(begun, true) && page.stamp.epoch != seen.epoch)
        throw rows_have_moved(next.table.name);
      seen = page.stamp;
      next.cursor = page.cursor;
      if (next.cursor == 0) ++next.shard;
      if (!page.rows.ids.empty()) return std::move(page.rows);
    }
    return std::nullopt;
  });
}

Version Table::push(std::span<const Id> ids, std::span<const float> grads,
                    std::optional<double> lr) const {
  return client_->push({.gradients = {Gradient{{name_, ids}, grads}}, .lr = {lr}});
}

Version Table::assign(std::span<const Id> ids, std::span<const float> rows,
                      const std::map<std::string, std::span<const float>>& slots,
                      std::optional<std::uint64_t> steps) const {
  return client_->run_on(name_, [&](const KnownTable& table, const CallContext& context) {
    const TableSpec& spec = table.info->spec;
    check_matrix(spec, "the rows", rows.size(), ids.size(), spec.dim);
    TablePart part{table.info->ref(), Array<const Id>::copy_of(ids),
                   Array<const float>::copy_of(rows)};
    for (const auto& [name, values] : slots) {
      part.slots.push_back({name, Array<const float>::copy_of(values)});
      check_slot(spec, part.slots.back(), ids.size());
    }
    return client_->commit({AssignRows{{std::move(part)}, steps}}, context).version;
  });
}

Version Table::remove(std::span<const Id> ids) const {
  return client_->run([&](const CallContext& context) {
    const TablePart part{TableRef{name_}, Array<const Id>::copy_of(ids)};
    return client_->commit({RemoveRows{{part}}}, context).version;
  });
}

}  // namespace embank
