#include "client/pull.h"

#include "base/parallel.h"
#include "client/device/device_pull.h"
#include "client/summed_gradient.h"
#include "core/cluster/routing.h"

namespace embank {
namespace {

struct Fetch {
  // If set, one part asks for these ids. Otherwise each feature is its own part of the read.
  std::optional<Distinct> distinct;
  std::size_t first_part = 0;
};

// A large read goes one message at a time. Unsorted, each message keeps all shards busy.
bool goes_sorted(const FeatureGroup& group, const Distinct& distinct, const Session& session) {
  constexpr std::size_t kMostSortedBytes = std::size_t{16} << 20;
  const std::size_t bytes = distinct.ids.size() * group.spec().dim * sizeof(float);
  return session.is_in_process() || bytes <= kMostSortedBytes * session.nodes();
}

bool needs_distinct(const FeatureGroup& group, const std::vector<Lookup>& lookups,
                    const Session& session) {
  if (std::ranges::any_of(group.features, [](auto* each) { return each->offsets.has_value(); }))
    return true;
  if (session.is_in_process()) return false;
  // If the reply is the whole result, sending a few rows twice costs less than copying all of them.
  return lookups.size() > 1 || lookups[0].out || !seem_distinct(group.ids.front());
}

Fetch plan_fetch(const FeatureGroup& group, const std::vector<Lookup>& lookups,
                 const Session& session) {
  for (const std::size_t member : group.members) {
    if (Numbering* const numbering = lookups[member].numbering)
      *numbering = {group.shards(session.nodes()), partition_bits(group.spec())};
  }
  Numbering* const kept = group.members.size() == 1 ? lookups[group.members[0]].numbering : nullptr;
  const bool is_needed = needs_distinct(group, lookups, session);
  if (!is_needed && kept == nullptr) return {};
  Distinct distinct = find_distinct(group.ids);
  if (goes_sorted(group, distinct, session)) {
    distinct = group.by_shard(std::move(distinct), session.nodes());
    if (kept != nullptr) kept->distinct = distinct;
  }
  // Copying a row costs less than finding it in its table.
  const bool has_many_repeats = distinct.ids.size() * 3 < distinct.numbers.size() * 2;
  return is_needed || has_many_repeats ? Fetch{distinct} : Fetch();
}

Array<float> borrowed_out(const Lookup& lookup) {
  return lookup.out ? Array<float>::borrow(*lookup.out) : Array<float>();
}

void spread_rows(const FeatureGroup& group, const std::vector<Lookup>& lookups,
                 const Distinct& distinct, const float* rows, Writes writes,
                 std::vector<Matrix>& matrices) {
  const std::uint32_t dim = group.spec().dim;
  const std::uint32_t* numbers = distinct.numbers.data();
  for (const std::size_t member : group.members) {
    const Feature& feature = lookups[member].feature;
    const Array<float> out = lookups[member].out
                                 ? borrowed_out(lookups[member])
                                 : Array<float>::uninitialized(feature.rows() * dim);
    if (feature.offsets) {
      pool_rows(rows, numbers, bag_layout(feature, group.spec().combiner), dim, out.data());
    } else {
      expand_rows(rows, {numbers, feature.ids.size()}, dim, out.data(), writes);
    }
    matrices[member] = {dim, out};
    numbers += feature.ids.size();
  }
}

}  // namespace

Pulled pull(const std::vector<Lookup>& lookups, Version min_version, Session& session,
            KnownTables& tables, const CallContext& context) {
  std::vector<const Feature*> features;
  features.reserve(lookups.size());
  for (const Lookup& lookup : lookups) features.push_back(&lookup.feature);
  const GroupedFeatures grouped = group_by_table(features, tables, context);
  const std::vector<FeatureGroup>& groups = grouped.groups;

  const bool has_work = !session.is_in_process() || std::ranges::any_of(lookups, [](auto& each) {
    return each.feature.offsets || each.numbering != nullptr;
  });
  const std::size_t work = has_work ? grouped.row_bytes : 0;
  std::vector<Fetch> fetches(groups.size());
  parallel_for(groups.size(), work,
               [&](std::size_t i) { fetches[i] = plan_fetch(groups[i], lookups, session); });

  Read read{.min_version = min_version, .sent_as = session.options().wire_dtype};
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const TableSpec& spec = groups[i].spec();
    const TableRef table = groups[i].table.info->ref();
    const std::size_t row_bytes = reply_bytes_per_id(ReadKind::pull, spec);
    const std::optional<Distinct>& distinct = fetches[i].distinct;
    fetches[i].first_part = read.parts.size();
    if (distinct) read.parts.push_back({table, distinct->ids, {}, row_bytes, true});
    for (const std::size_t member : groups[i].members) {
      const Lookup& lookup = lookups[member];
      if (lookup.out)
        check_matrix(spec, "out", lookup.out->size(), lookup.feature.rows(), spec.dim);
      if (distinct) continue;
      read.parts.push_back(
          {table, Array<const Id>::borrow(lookup.feature.ids), borrowed_out(lookup), row_bytes});
    }
  }

  std::vector<DevicePull> on_devices;
  for (DeviceGroups& stream : group_by_stream(grouped, session, context)) {
    on_devices.emplace_back(std::move(stream), lookups, read);
  }

  const ReadReply reply = session.call(read, context);
  for (DevicePull& pull : on_devices) pull.finish(reply);
  Pulled pulled{std::vector<Matrix>(lookups.size()), reply.oldest_version, reply.stamp.version};
  parallel_for(groups.size(), work, [&](std::size_t i) {
    const ReadResult* part = &reply.parts[fetches[i].first_part];
    if (const std::optional<Distinct>& distinct = fetches[i].distinct) {
      return spread_rows(groups[i], lookups, *distinct, part->rows.rows.data(),
                         writes_for(grouped.row_bytes), pulled.matrices);
    }
    for (const std::size_t member : groups[i].members) {
      pulled.matrices[member] = {groups[i].spec().dim, (part++)->rows.rows};
    }
  });
  for (const FeatureGroup& group : groups)
    tables.note_pull(*group.table.info, context.generation, reply.oldest_version);
  for (const FeatureGroup& group : grouped.on_devices) {
    tables.note_pull(*group.table.info, context.generation, reply.oldest_version);
    for (const std::size_t member : group.members) {
      pulled.matrices[member] = {group.spec().dim, borrowed_out(lookups[member])};
    }
  }
  return pulled;
}

}  // namespace embank
