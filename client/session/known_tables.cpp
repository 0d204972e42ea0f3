#include "client/session/known_tables.h"

namespace embank {

KnownTable* KnownTables::find(const std::string& name, std::uint64_t generation) {
  const auto entry = entries_.find(name);
  return entry != entries_.end() && entry->second.generation == generation ? &entry->second.table
                                                                           : nullptr;
}

KnownTable KnownTables::get(const std::string& name, const CallContext& context) {
  std::unique_lock lock(mutex_);
  KnownTable table;
  if (const KnownTable* known = find(name, context.generation)) {
    table = *known;
  } else {
    lock.unlock();
    table.info = std::make_shared<TableInfo>(fetch(name, context));
    lock.lock();
  }
  if (const auto found = own_lrs_.find(name); found != own_lrs_.end()) {
    OwnLr& own = found->second;
    if (own.generation != context.generation) own = {own.lr, context.generation, table.info->id};
    if (own.table == table.info->id) table.step.lr = own.lr;
  }
  return table;
}

TableInfo KnownTables::fetch(const std::string& name, const CallContext& context, bool usage) {
  try {
    const Description reply = session_.call(Describe{.tables = {name}, .usage = usage}, context);
    learn(reply.tables.at(0), context.generation);
    return reply.tables[0];
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::not_found) forget(name);
    throw;
  }
}

bool KnownTables::refresh(const std::vector<std::string>& names, const CallContext& context) {
  bool replaced = false;
  for (const std::string& name : std::set(names.begin(), names.end())) {
    std::unique_lock lock(mutex_);
    const KnownTable* const known = find(name, context.generation);
    if (known == nullptr) continue;
    const TableId id = known->info->id;
    lock.unlock();
    replaced = fetch(name, context).id != id || replaced;
  }
  return replaced;
}

void KnownTables::learn(const TableInfo& table, std::uint64_t generation) {
  const std::lock_guard lock(mutex_);
  const KnownTable* const known = find(table.spec.name, generation);
  if (known != nullptr && known->info->id >= table.id) return;
  entries_[table.spec.name] = {generation, {std::make_shared<TableInfo>(table)}};
}

void KnownTables::forget(const std::string& name) {
  const std::lock_guard lock(mutex_);
  entries_.erase(name);
}

void KnownTables::set_lr(const std::string& name, std::optional<double> lr,
                         std::uint64_t generation, TableId table) {
  const std::lock_guard lock(mutex_);
  own_lrs_.erase(name);
  if (lr) own_lrs_[name] = {*lr, generation, table};
}

void KnownTables::note_pull(const TableRef& table, std::uint64_t generation, Version version) {
  const std::lock_guard lock(mutex_);
  KnownTable* const known = find(table.name, generation);
  if (known == nullptr || known->info->id != table.id) return;
  known->step.base_version = std::max(known->step.base_version.value_or(0), version);
}

std::optional<Version> KnownTables::latest_dense_pull(std::uint64_t generation) {
  const std::lock_guard lock(mutex_);
  return dense_generation_ == generation ? std::optional(dense_pull_) : std::nullopt;
}

void KnownTables::note_dense_pull(std::uint64_t generation, Version version) {
  const std::lock_guard lock(mutex_);
  if (generation < dense_generation_) return;
  dense_pull_ = generation > dense_generation_ ? version : std::max(dense_pull_, version);
  dense_generation_ = generation;
}

}  // namespace embank
