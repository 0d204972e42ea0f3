#include "actors/durability/restore_guard.h"

#include <set>

namespace embank {
namespace {

std::string join_first_few(std::vector<std::string> texts) {
  constexpr std::size_t kMostNamed = 8;
  if (texts.size() <= kMostNamed) return join(texts);
  const std::size_t rest = texts.size() - kMostNamed;
  texts.resize(kMostNamed);
  return concat(join(texts), " and ", rest, " more");
}

// The last version of each epoch, in a history that ends at `version`.
std::map<std::uint64_t, Version> epoch_ends(const History& history, Version version) {
  std::map<std::uint64_t, Version> ends;
  for (auto epoch = history.epochs.rbegin(); epoch != history.epochs.rend(); ++epoch) {
    ends[epoch->id] = version;
    version = std::min(version, epoch->start);
  }
  return ends;
}

}  // namespace

Version RestoreGuard::shared_version() const {
  const auto ours = epoch_ends(node_.identity.history, node_.version());
  Version shared = 0;
  for (const auto& [epoch, end] : epoch_ends(target_->history, target_->version)) {
    if (const auto own = ours.find(epoch); own != ours.end())
      shared = std::max(shared, std::min(end, own->second));
  }
  return shared;
}

std::vector<RestoreGuard::Obstacle> RestoreGuard::other_jobs() const {
  const History& history = node_.identity.history;
  const Version shared = shared_version();
  std::vector<Obstacle> found;
  for (const Writers::Writer* writer : writers_.others(caller_)) {
    // What an earlier restore or a crash has taken back cannot be undone a second time.
    const Stamp last = writer->last_change;
    const Version kept =
        std::min({last.version, node_.version(),
                  history.contains(last) ? last.version : history.went_back_to(last)});
    if (kept <= shared || kept < writer->first_change ||
        writers_.is_of_job(*writer, caller_, options_.kin))
      continue;
    found.push_back({writer, kept});
  }
  return found;
}

std::chrono::milliseconds RestoreGuard::silence() const {
  std::vector<std::chrono::milliseconds> all;
  for (const Obstacle& each : other_jobs()) all.push_back(writers_.silence_of(*each.writer));
  return all.empty() ? std::chrono::milliseconds(0) : std::ranges::min(all);
}

std::vector<RestoreGuard::Difference> RestoreGuard::differences() const {
  const Catalog& catalog = node_.catalog;
  const Version shared = shared_version();
  const RestoreScope scope = options_.scope.value_or(RestoreScope());
  const std::set<std::string> own(scope.tables.begin(), scope.tables.end());
  const std::set<std::string> empty(scope.empty_tables.begin(), scope.empty_tables.end());
  const auto is_in_scope = [&](const std::string& name, Version changed_at) {
    return own.contains(name) || (empty.contains(name) && changed_at <= scope.empty_at);
  };
  std::map<TableId, const StoredTable*> unmatched;
  for (const StoredTable& table : target_->tables) unmatched[table.origin] = &table;

  std::vector<Difference> found;
  for (const TableInfo* table : catalog.tables()) {
    const std::string& name = table->spec.name;
    const Version changed_at = catalog.entry(table->ref()).changed_at;
    const StoredTable* stored = nullptr;
    // Two branches of a history give out the same ids, so across them the name must agree too.
    if (const auto same = unmatched.find(table->origin);
        same != unmatched.end() &&
        (shared == target_->version || same->second->spec.name == name)) {
      stored = unmatched.extract(same).mapped();
    }
    if (stored != nullptr && std::max(changed_at, stored->changed_at) <= shared) continue;
    const std::string how = stored == nullptr      ? "not in the checkpoint"
                            : changed_at <= shared ? "different in the checkpoint"
                                                   : concat("changed at version ", changed_at);
    found.push_back(
        {concat("table ", quote(name), " (", how, ")"),
         stored != nullptr ? own.contains(stored->spec.name) : is_in_scope(name, changed_at)});
  }
  for (const auto& [origin, stored] : unmatched) {
    const std::string& name = stored->spec.name;
    found.push_back({concat("table ", quote(name), " (dropped)"), own.contains(name)});
  }
  const Version dense_at = std::max(catalog.has_dense() ? catalog.dense().changed_at : 0,
                                    target_->dense ? target_->dense->changed_at : 0);
  if (dense_at > shared) {
    found.push_back(
        {concat("the dense parameters (changed at version ", dense_at, ")"), own.contains("")});
  }
  return found;
}

std::vector<std::string> RestoreGuard::foreign_changes() const {
  std::vector<std::string> texts;
  if (!options_.scope) return texts;
  for (const Difference& each : differences()) {
    if (!each.is_in_scope) texts.push_back(each.text);
  }
  return texts;
}

std::optional<Error> RestoreGuard::refusal() const {
  std::vector<std::string> clients;
  for (const auto& [writer, last_change] : other_jobs()) {
    clients.push_back(concat(writer->address.empty() ? "a client" : "the client at ",
                             writer->address, " (changes up to version ", last_change, ")"));
  }
  std::vector<std::string> tables = foreign_changes();
  if (clients.empty() && tables.empty()) return std::nullopt;
  std::string text = concat("nothing was restored, because going back from version ",
                            node_.version(), " to ", target_->version, " would undo other work. ");
  if (!clients.empty()) text += "Another job is still connected: " + join_first_few(clients) + ". ";
  if (!tables.empty()) {
    text += "The job that saved did not use " + join_first_few(tables) + ". ";
  } else {
    for (const Difference& each : differences()) tables.push_back(each.text);
    for (const auto& [id, draft] : node_.catalog.drafts())
      tables.push_back(concat("table ", quote(draft.info.spec.name), " (being loaded)"));
    if (!tables.empty()) text += "At stake: " + join_first_few(tables) + ". ";
  }
  text +=
      "To read the checkpoint, use embank.torch.read_state or store.at. To take back only your own "
      "tables, use store.load(checkpoint, tables, replace=True). To go back all the same, pass "
      "force=True";
  // The first release's clients would take a kind that they do not know for `unavailable`.
  return Error(caller_.client != 0 ? ErrorKind::conflict : ErrorKind::invalid_argument, text);
}

}  // namespace embank
