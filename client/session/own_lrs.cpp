#include "client/session/own_lrs.h"

#include <algorithm>

#include "core/model/spec_json.h"

namespace embank {

OwnLr own_lr_for(const TableInfo& table, double lr) {
  return {lr, table.origin, table.spec.seed.value_or(0), to_text(table.spec.optimizer)};
}

void OwnLrs::add(const std::string& name, OwnLr own, std::uint64_t generation) {
  rates_.emplace(name, Rate{std::move(own), generation});
}

OwnLrs::Rates::iterator OwnLrs::find(const TableInfo& table, std::uint64_t generation) {
  // After a rollback or in another store, ids may be those of other tables. The seed tells.
  const auto is_same_table = [&](const Rates::value_type& each) {
    const auto& [own, known_in] = each.second;
    return own.origin == table.origin && (known_in == generation || own.seed == table.spec.seed);
  };
  const auto [first, last] = rates_.equal_range(table.spec.name);
  if (const auto same = std::find_if(first, last, is_same_table); same != last) return same;
  if (table.origin != table.id) {
    if (const auto renamed = std::ranges::find_if(rates_, is_same_table); renamed != rates_.end())
      return renamed;
  }
  const auto by_name =
      std::find_if(first, last, [&](auto& each) { return each.second.generation != generation; });
  return by_name != last ? by_name : rates_.end();
}

void OwnLrs::remove(const TableInfo& table, std::uint64_t generation) {
  for (auto rate = find(table, generation); rate != rates_.end(); rate = find(table, generation))
    rates_.erase(rate);
}

std::optional<double> OwnLrs::look_up(const TableInfo& table, std::uint64_t generation) {
  const auto found = find(table, generation);
  if (found == rates_.end()) return std::nullopt;
  const OwnLr was = std::move(rates_.extract(found).mapped().own);
  const OwnLr now = own_lr_for(table, was.lr);
  if (!was.optimizer.empty() && was.optimizer != now.optimizer) return std::nullopt;
  add(table.spec.name, now, generation);
  return now.lr;
}

}  // namespace embank
