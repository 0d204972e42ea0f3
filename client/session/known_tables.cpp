#include "client/session/known_tables.h"

#include <utility>

namespace embank {

KnownTables::Entry* KnownTables::find(const std::string& name, std::uint64_t generation) {
  const auto entry = entries_.find(name);
  return entry != entries_.end() && entry->second.generation == generation ? &entry->second
                                                                           : nullptr;
}

KnownTable KnownTables::get(const std::string& name, const CallContext& context) {
  {
    const std::lock_guard lock(mutex_);
    const Entry* const known = find(name, context.generation);
    if (known != nullptr && !known->is_expired) return known->table;
  }
  const Description reply = describe(name, context, false);
  return learn(reply.tables.at(0), reply.stamp, context.generation);
}

TableInfo KnownTables::fetch(const std::string& name, const CallContext& context, bool usage) {
  const Description reply = describe(name, context, usage);
  learn(reply.tables.at(0), reply.stamp, context.generation);
  return reply.tables[0];
}

Description KnownTables::describe(const std::string& name, const CallContext& context, bool usage) {
  try {
    return session_.call(Describe{.tables = {name}, .usage = usage}, context);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::not_found) expire(name);
    throw;
  }
}

std::optional<KnownTable> KnownTables::last_known(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const Entry* const known = find(name, session_.generation());
  return known != nullptr ? std::optional(known->table) : std::nullopt;
}

bool KnownTables::knows(const std::string& name, std::uint64_t generation) {
  const std::lock_guard lock(mutex_);
  const Entry* const known = find(name, generation);
  return known != nullptr && !known->is_expired;
}

void KnownTables::refresh(const std::vector<std::string>& names, const CallContext& context) {
  for (const std::string& name : std::set(names.begin(), names.end())) {
    if (knows(name, context.generation)) fetch(name, context);
  }
}

CallContext KnownTables::catch_up(const std::vector<std::string>& names,
                                  const CallContext& context) {
  CallContext fresh = context.having_seen(session_.call(Describe(), context).stamp);
  refresh(names, fresh);
  return fresh;
}

KnownTable KnownTables::learn(const TableInfo& table, Stamp stamp, std::uint64_t generation) {
  session_.note_use(table.spec.name);
  const std::lock_guard lock(mutex_);
  if (Entry* const known = find(table.spec.name, generation)) {
    // Replies can overtake each other. Ids give no order: a draft may be published long after.
    if (known->stamp.epoch == stamp.epoch && known->stamp.version > stamp.version)
      return known->table;
    if (known->table.info->id == table.id) {
      known->stamp = stamp;
      known->is_expired = false;
      return known->table;
    }
    ++corrections_;
  }
  KnownTable now{std::make_shared<TableInfo>(table),
                 {own_lrs_.look_up(table, generation), latest_pull(table, generation)},
                 next_revision()};
  entries_[table.spec.name] = {generation, stamp, false, now};
  return now;
}

std::optional<Version> KnownTables::latest_pull(const TableInfo& table, std::uint64_t generation) {
  std::optional<Version> latest;
  if (table.origin == table.id) return latest;
  // The table may have been known under other names.
  for (const auto& [name, entry] : entries_) {
    if (entry.generation != generation || entry.table.info->origin != table.origin) continue;
    latest = std::max(latest, entry.table.step.base_version);
  }
  return latest;
}

void KnownTables::expire(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const auto entry = entries_.find(name);
  if (entry != entries_.end() && !std::exchange(entry->second.is_expired, true)) ++corrections_;
}

void KnownTables::relearn(const std::string& name, const CallContext& context) {
  constexpr auto kBrief = std::chrono::seconds(1);
  expire(name);
  try {
    get(name, context.briefly(kBrief));
  } catch (const Error& error) {
    // After any other error the change stands, and the table's next call asks again.
    if (error.kind() == ErrorKind::rolled_back) throw;
  }
}

void KnownTables::forget(const std::string& name) {
  const std::lock_guard lock(mutex_);
  corrections_ += entries_.erase(name);
  own_lrs_.remove(name);
}

void KnownTables::set_lr(const std::string& name, std::optional<double> lr) {
  const std::lock_guard lock(mutex_);
  own_lrs_.remove(name);
  if (lr) own_lrs_.adopt({name, *lr});
  update_lr(name);
}

void KnownTables::set_lr(const TableInfo& table, std::optional<double> lr,
                         std::uint64_t generation) {
  const std::lock_guard lock(mutex_);
  own_lrs_.set(table, lr, generation);
  update_lr(table.spec.name);
}

std::vector<OwnLr> KnownTables::own_lrs() {
  const std::lock_guard lock(mutex_);
  return own_lrs_.all();
}

void KnownTables::adopt_lrs(const std::vector<OwnLr>& rates) {
  const std::lock_guard lock(mutex_);
  for (const OwnLr& own : rates) own_lrs_.adopt(own);
  for (const OwnLr& own : rates) update_lr(own.table);
}

void KnownTables::update_lr(const std::string& name) {
  const auto known = entries_.find(name);
  if (known == entries_.end()) return;
  Entry& entry = known->second;
  const std::optional<double> lr = own_lrs_.look_up(*entry.table.info, entry.generation);
  if (std::exchange(entry.table.step.lr, lr) != lr) entry.table.revision = next_revision();
}

void KnownTables::note_pull(const TableInfo& table, std::uint64_t generation, Version version) {
  const std::lock_guard lock(mutex_);
  Entry* const known = find(table.spec.name, generation);
  if (known == nullptr || known->table.info->origin != table.origin) return;
  std::optional<Version>& latest = known->table.step.base_version;
  latest = std::max(latest.value_or(0), version);
}

std::optional<Version> KnownTables::latest_dense_pull(std::uint64_t generation) {
  const std::lock_guard lock(mutex_);
  return dense_generation_ == generation ? std::optional(dense_pull_) : std::nullopt;
}

void KnownTables::note_dense_pull(std::uint64_t generation, Version version) {
  const std::lock_guard lock(mutex_);
  if (generation < dense_generation_) return;
  if (dense_generation_ == 0) session_.note_use("");
  dense_pull_ = generation > dense_generation_ ? version : std::max(dense_pull_, version);
  dense_generation_ = generation;
}

}  // namespace embank
