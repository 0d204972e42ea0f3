#include "actors/commit/writers.h"

namespace embank {

Writers::Writer& Writers::record_of(std::uint64_t key, const CallState& call) {
  auto found = writers_.find(key);
  if (found == writers_.end()) {
    if (writers_.size() >= sweep_at_) {
      std::erase_if(writers_,
                    [&](const auto& each) { return !each.second.presence.is_there(now_); });
      sweep_at_ = kFirstSweep + 2 * writers_.size();
    }
    const std::shared_ptr<const ClientLink> link = call.connection.lock();
    found = writers_
                .emplace(key, Writer{.is_anonymous = call.author.client == 0,
                                     .address = link ? link->address : "",
                                     .last_change = call.author.changed})
                .first;
  }
  Writer& writer = found->second;
  writer.identity = call.author.identity;
  writer.presence.note(call);
  return writer;
}

void Writers::note_call(const CallState& call) {
  if (call.author.client != 0 && call.author.changed.epoch != 0)
    record_of(call.author.client, call);
}

void Writers::note_change(const CallState& call, ClientId client, Version version,
                          std::optional<std::uint32_t> rank, const TableSteps& steps) {
  std::uint64_t key = call.author.client != 0 ? call.author.client : client;
  if (key == 0) key = reinterpret_cast<std::uintptr_t>(call.connection.lock().get());
  Writer& writer = record_of(key, call);
  if (rank) writer.identity.rank = rank;
  writer.first_change =
      writer.last_change.epoch == 0 ? version : std::min(writer.first_change, version);
  // The answer to a retry may come after those to later changes.
  if (writer.last_change.epoch == node_.epoch() && writer.last_change.version > version) return;
  if (writer.last_change.epoch != node_.epoch()) writer.pushed_to.clear();
  writer.last_change = {node_.epoch(), version};
  for (const auto& [table, step] : steps) writer.pushed_to.insert(table);
}

void Writers::note_succession(TableId predecessor, TableId successor, const Author* adopter) {
  for (auto& [key, writer] : writers_) {
    const bool is_adopter = adopter != nullptr && key == adopter->client;
    if (writer.pushed_to.erase(predecessor) > 0 || is_adopter) writer.pushed_to.insert(successor);
  }
}

const Writers::Writer* Writers::trainer_of_other_job(TableId table, const Author& caller) const {
  for (const Writer* writer : others(caller)) {
    if (writer->pushed_to.contains(table) && node_.identity.history.contains(writer->last_change) &&
        !is_of_job(*writer, caller, {&caller.identity.group, 1})) {
      return writer;
    }
  }
  return nullptr;
}

bool Writers::is_of_job(const Writer& writer, const Author& caller,
                        std::span<const std::uint64_t> kin) const {
  // Clients that do not say who they are may well be the ranks of one job.
  if (caller.client == 0) return writer.is_anonymous;
  const JobIdentity& own = caller.identity;
  const JobIdentity& other = writer.identity;
  const auto is_kin = [&](std::uint64_t id) {
    return id != 0 && (id == own.job || std::ranges::count(kin, id) > 0);
  };
  if (is_kin(other.job)) return true;
  // A job has each rank once. A second client with that rank is some other program, such as an
  // evaluator that has inherited the trainer's environment.
  if (!own.rank || !other.rank || *own.rank == *other.rank) return false;
  const TrainingSettings& training = node_.settings.training;
  return is_kin(other.group) || (training.mode == TrainingMode::sync &&
                                 std::max(*own.rank, *other.rank) < training.grads_to_wait);
}

std::vector<const Writers::Writer*> Writers::others(const Author& caller) const {
  std::vector<const Writer*> found;
  for (const auto& [key, writer] : writers_) {
    if (key != caller.client && writer.presence.is_there(now_)) found.push_back(&writer);
  }
  return found;
}

std::vector<TableActivity> Writers::activity(const Author& caller) const {
  const History& history = node_.identity.history;
  std::map<TableId, std::chrono::milliseconds> silence_of_trainers;
  for (const Writer* writer : others(caller)) {
    if (!history.contains(writer->last_change)) continue;
    for (const TableId table : writer->pushed_to) {
      const std::chrono::milliseconds silence = silence_of(*writer);
      auto& least = silence_of_trainers.try_emplace(table, silence).first->second;
      least = std::min(least, silence);
    }
  }
  const Version seeded_at = history.seeded_at();
  std::vector<TableActivity> all;
  const auto add = [&](const Catalog::Entry& entry, TableId origin, Version changed_at) {
    const Version pushed_at = entry.history.latest();
    const auto trainers = silence_of_trainers.find(entry.info.id);
    const bool is_in_training = trainers != silence_of_trainers.end();
    all.push_back({entry.info.spec.name, origin, changed_at, pushed_at > seeded_at ? pushed_at : 0,
                   is_in_training,
                   is_in_training ? static_cast<std::uint64_t>(trainers->second.count()) : 0});
  };
  const Catalog& catalog = node_.catalog;
  for (const TableInfo* table : catalog.tables()) {
    const Catalog::Entry& entry = catalog.entry(table->ref());
    add(entry, table->origin, entry.changed_at);
  }
  if (catalog.has_dense()) add(catalog.dense_entry(), 0, catalog.dense().changed_at);
  return all;
}

}  // namespace embank
