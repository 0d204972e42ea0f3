#include <utility>

#include "client/push.h"
#include "client/session/client_state.h"
#include "core/specs/options.h"
#include "core/specs/spec_json.h"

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

// An alter gives rows new places, so a scan cannot go on in the altered table.
ScanReply next_page(ClientState& client, const Scan& scan, TableId origin,
                    const CallContext& context) {
  try {
    return client.session().call(scan, context);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found) throw;
    const std::string& name = scan.table.name;
    const CallContext fresh = client.tables().catch_up({name}, context);
    if (client.tables().get(name, fresh).info->origin != origin) throw;
    throw Error(ErrorKind::unavailable,
                concat("table ", quote(name), " was altered during the scan: scan again"));
  }
}

Json options_of(const Alteration& options) {
  Json all = Json::object();
  if (options.optimizer) all["optimizer"] = as_json(*options.optimizer);
  if (options.dtype) all["dtype"] = name_of(*options.dtype);
  if (options.combiner) all["combiner"] = name_of(*options.combiner);
  if (options.vocabulary_size) all["vocabulary_size"] = or_null(*options.vocabulary_size);
  if (options.admit_after) all["admit_after"] = *options.admit_after;
  if (options.max_pending) all["max_pending"] = *options.max_pending;
  if (options.ttl_steps) all["ttl_steps"] = or_null(*options.ttl_steps);
  if (options.max_rows) all["max_rows"] = or_null(*options.max_rows);
  return all;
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
  return client_->run([&](const CallContext& context) {
    client_->tables().refresh({name_}, context);
    const KnownTable table = client_->tables().get(name_, context);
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

std::optional<Table::Known> Table::last_known() const {
  const std::optional<KnownTable> table = client_->tables().last_known(name_);
  if (!table) return std::nullopt;
  const TableInfo& info = *table->info;
  return Known{info.spec, table->step.lr.value_or(info.spec.optimizer.lr), info.origin != info.id};
}

Version Table::alter(const Alteration& options) const {
  return alter_from_json(to_text(options_of(options)));
}

Version Table::alter_from_json(const std::string& options) const {
  return client_->run_on(name_, [&](const KnownTable&, const CallContext& context) {
    const ChangeReply reply = client_->commit({AlterTable{name_, options}}, context);
    // The alter may have waited for a checkpoint until long after the call's first deadline.
    const Deadline deadline = client_->session().deadline();
    client_->tables().relearn(name_, context.having_seen(reply.stamp).until(deadline));
    return reply.version;
  });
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
  return Scanner([client = client_, next = Scan{table.ref(), shard.value_or(0)},
                  origin = table.origin, end, seen, generation,
                  begun = false]() mutable -> std::optional<Rows> {
    while (next.shard < end) {
      ScanReply page =
          next_page(*client, next, origin, {seen, client->session().deadline(), generation});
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
    return client_->commit(prepare_assign(*table.info, ids, rows, slots, steps), context).version;
  });
}

Version Table::remove(std::span<const Id> ids) const {
  return client_->run_on(name_, [&](const KnownTable& table, const CallContext& context) {
    const TablePart part{table.info->ref(), Array<const Id>::copy_of(ids)};
    return client_->commit({RemoveRows{{part}}}, context).version;
  });
}

}  // namespace embank
