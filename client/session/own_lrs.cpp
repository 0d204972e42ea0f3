#include "client/session/own_lrs.h"

#include <algorithm>

#include "core/specs/options.h"
#include "core/specs/spec_json.h"

namespace embank {

std::string rate_key(const Optimizer& optimizer) {
  const Json options = as_json(optimizer);
  return to_text(Json::array({options.at("kind"), options.at("lr")}));
}

std::vector<OwnLr*> OwnLrs::claim(const TableInfo& table, std::uint64_t generation) {
  const std::uint64_t seed = table.spec.seed.value_or(0);
  // After a rollback or in another store, ids may be those of other tables. The seed tells.
  const auto is_same_table = [&](const Rate& rate) {
    return rate.own.origin == table.origin &&
           (rate.generation == generation || rate.own.seed == seed);
  };
  const auto has_its_name = [&](const Rate& rate) {
    return rate.generation != generation && rate.own.table == table.spec.name;
  };
  const bool is_known = std::ranges::any_of(rates_, is_same_table);
  std::vector<OwnLr*> found;
  for (Rate& rate : rates_) {
    if (!(is_known ? is_same_table(rate) : has_its_name(rate))) continue;
    rate.generation = generation;
    OwnLr& own = *found.emplace_back(&rate.own);
    own.table = table.spec.name;
    own.origin = table.origin;
    own.seed = seed;
    if (own.optimizer.empty()) own.optimizer = rate_key(table.spec.optimizer);
  }
  return found;
}

void OwnLrs::set(const TableInfo& table, std::optional<double> lr, std::uint64_t generation) {
  claim(table, generation);
  const std::string key = rate_key(table.spec.optimizer);
  std::erase_if(rates_, [&](const Rate& rate) {
    return rate.generation == generation && rate.own.origin == table.origin &&
           rate.own.optimizer == key;
  });
  if (!lr) return;
  rates_.push_back(
      {{table.spec.name, *lr, table.origin, table.spec.seed.value_or(0), key}, generation});
}

void OwnLrs::remove(const std::string& name) {
  std::erase_if(rates_, [&](const Rate& rate) { return rate.own.table == name; });
}

std::optional<double> OwnLrs::look_up(const TableInfo& table, std::uint64_t generation) {
  std::optional<double> lr;
  for (OwnLr* const own : claim(table, generation)) {
    // An id from before the alter shows that a rollback has undone it.
    if (own->ended_by != 0 && table.id >= own->ended_by) continue;
    const bool holds = own->optimizer == rate_key(table.spec.optimizer);
    own->ended_by = holds ? 0 : table.id;
    if (holds) lr = own->lr;
  }
  return lr;
}

std::vector<OwnLr> OwnLrs::all() const {
  std::vector<OwnLr> all;
  all.reserve(rates_.size());
  for (const Rate& rate : rates_) all.push_back(rate.own);
  return all;
}

}  // namespace embank
