// The part of wire.h that tells jobs apart.
#include <utility>

#include "schemas/wire.h"

namespace embank::wire {
namespace {

void write_names(capnp::List<capnp::Text>::Builder to, const std::vector<std::string>& names) {
  for (unsigned i = 0; i < to.size(); ++i) to.set(i, text(names[i]));
}

}  // namespace

void write(schema::Author::Builder to, const Author& author) {
  to.setClient(author.client);
  to.setJob(author.identity.job);
  to.setGroup(author.identity.group);
  to.setRank(or_minus_one(author.identity.rank));
  to.setChangedEpoch(author.changed.epoch);
  to.setChangedVersion(author.changed.version);
}

Author read(schema::Author::Reader from) {
  Author author{from.getClient(),
                {from.getJob(), from.getGroup()},
                {from.getChangedEpoch(), from.getChangedVersion()}};
  if (std::in_range<std::uint32_t>(from.getRank()))
    author.identity.rank = static_cast<std::uint32_t>(from.getRank());
  return author;
}

void write(schema::Round::Builder to, const Round& round) {
  to.setJob(round.job);
  to.setRank(round.rank);
  to.setSize(round.size);
}

Round read(schema::Round::Reader from) {
  return {from.getJob(), from.getRank(), from.getSize()};
}

void write(schema::RestoreOptions::Builder to, const RestoreOptions& options) {
  to.setForce(options.force);
  to.setKin(kj::arrayPtr(options.kin.data(), options.kin.size()));
  if (!options.scope) return;
  auto scope = to.initScope();
  write_names(scope.initTables(options.scope->tables.size()), options.scope->tables);
  write_names(scope.initEmptyTables(options.scope->empty_tables.size()),
              options.scope->empty_tables);
  scope.setEmptyAt(options.scope->empty_at);
}

RestoreOptions read(schema::RestoreOptions::Reader from) {
  RestoreOptions options{from.getForce()};
  check_list_size(from.getKin().size());
  options.kin.reserve(from.getKin().size());
  for (const std::uint64_t id : from.getKin()) options.kin.push_back(id);
  if (!from.hasScope()) return options;
  const auto scope = from.getScope();
  options.scope = RestoreScope{read_all(scope.getTables()), read_all(scope.getEmptyTables()),
                               scope.getEmptyAt()};
  return options;
}

void write(schema::TableActivity::Builder to, const TableActivity& activity) {
  to.setName(text(activity.name));
  to.setOrigin(activity.origin);
  to.setChangedAt(activity.changed_at);
  to.setPushedAt(activity.pushed_at);
  to.setInTraining(activity.is_in_training);
  to.setSilentMillis(activity.silent_millis);
}

TableActivity read(schema::TableActivity::Reader from) {
  return {read(from.getName()), from.getOrigin(),     from.getChangedAt(),
          from.getPushedAt(),   from.getInTraining(), from.getSilentMillis()};
}

}  // namespace embank::wire
