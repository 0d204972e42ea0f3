#include "actors/recovery.h"

#include <thread>

#include "actors/log_replay.h"
#include "core/cpu.h"
#include "core/hash.h"
#include "storage/damage.h"

namespace embank {
namespace {

std::uint64_t new_id(const Site& site) {
  return site.draw() | 1U;
}

void write_note(const Site& site, const RestoreNote& note) {
  const Path file = site.checkpoints() / kRestoreNoteName;
  const std::string text = to_file_text(note);
  const std::optional<Error> failure =
      failure_of([&] { site.files->replace(file, bytes_of(text)); });
  // If only the last sync failed, the note stands. recover() syncs again before it relies on it.
  std::string found;
  if (failure && failure_of([&] { found = site.files->read_all(file); }).has_value()) found.clear();
  if (failure && found != text) throw Error(*failure);
}

void copy_checkpoint(FileSystem& files, const StoredCheckpoint& from, const Path& to,
                     Progress& progress) {
  const Path partial = to.string() + kPartial;
  files.make_directory(partial);
  std::vector<std::string> names{kManifestName};
  for (const FileRecord& file : from.manifest.files()) names.push_back(file.name);
  std::vector<std::byte> buffer(kChunkBytes);
  for (const std::string& name : names) {
    const auto copy = files.create(partial / name);
    std::uint64_t offset = 0;
    while (const std::size_t size = files.read(from.directory / name, offset, buffer)) {
      const Bytes piece(buffer.data(), size);
      copy->write(std::exchange(offset, offset + size), {&piece, 1});
      progress.advance(size);
    }
    copy->sync();
  }
  files.sync_directory(partial);
  files.rename(partial, to);
}

// So that the store no longer depends on where it came from.
void copy_in(const Site& site, const CheckpointChain& chain, Progress& progress) {
  chain.verify(progress);
  const Manifest& newest = chain.newest().manifest;
  const CheckpointFolder folder(*site.files, site.checkpoints());
  // Until the second note, the copies are on no history, and the store is still empty.
  write_note(site, {.last_serial = std::max(folder.last_serial(), newest.serial),
                    .log_segment = folder.origin().log_segment});
  for (const StoredCheckpoint& link : chain.links()) {
    if (folder.has(link.manifest.id)) continue;
    const std::string name =
        CheckpointFolder::directory_name(link.manifest.serial, link.manifest.version);
    copy_checkpoint(*site.files, link, site.checkpoints() / name, progress);
  }
  site.files->sync_directory(site.checkpoints());
  record_restore(site, &newest);
}

}  // namespace

std::vector<std::shared_ptr<void>> lock_directories(const Site& site) {
  const StorageSettings& storage = site.settings.storage;
  std::vector<std::shared_ptr<void>> locks;
  for (const auto& [directory, name] :
       {std::pair(storage.data_dir, "lock"), std::pair(storage.checkpoint_dir, ".lock")}) {
    if (directory.empty()) continue;
    if (directory == storage.checkpoint_dir && !site.settings.seat().leads()) continue;
    site.files->make_directories(directory);
    // A process that has just been killed may take a moment to let go.
    for (int tries = 0; !locks.emplace_back(site.files->lock(Path(directory) / name)); ++tries) {
      if (tries == 100) {
        throw Error(
            ErrorKind::unavailable,
            concat(printable(directory), " is in use by another store: close that one first"));
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
  }
  if (!storage.data_dir.empty()) site.files->make_directories(site.log().path());
  return locks;
}

void record_restore(const Site& site, const Manifest* manifest, const History& running) {
  RestoreNote note{{}, CheckpointFolder(*site.files, site.checkpoints()).last_serial()};
  const Version version = manifest != nullptr ? manifest->version : 0;
  if (manifest != nullptr) {
    note.checkpoint = manifest->id;
    // Epochs that began at this very version stay, for the clients that saw no more of them.
    note.history = running.contains(manifest->stamp()) ? running : manifest->history;
    std::erase_if(note.history.epochs, [&](const Epoch& epoch) { return epoch.start > version; });
  }
  note.history.open({new_id(site), version, true});
  if (!site.settings.storage.data_dir.empty()) note.log_segment = site.log().newest() + 1;
  write_note(site, note);
}

StoreState recover(const Site& site, Layouts layouts, Progress& progress, Occasion occasion) {
  const StandardFloatMode float_mode;
  const StorageSettings& storage = site.settings.storage;
  const Seat seat = site.settings.seat();
  const std::uint64_t epoch = new_id(site);
  Loader loader(site, std::move(layouts), epoch, progress);
  StoreState& state = loader.state();
  SegmentStart next;
  RestoreNote note;
  // A cluster may go back for no better reason than a mistyped data_dir.
  bool keeps_abandoned_log = false;
  if (storage.has_checkpoints()) {
    if (seat.leads()) {
      CheckpointFolder::clear_partial(*site.files, site.checkpoints());
      site.files->sync_directory(site.checkpoints());
    }
    const bool trusts_log = seat.leads() || occasion == Occasion::start;
    const StoreIdentity identity = trusts_log ? identity_in_log(site) : StoreIdentity();
    const CheckpointFolder folder(*site.files, site.checkpoints(), identity);
    const CheckpointFolder::Origin origin = folder.origin();
    for (const std::string& problem : folder.problems()) site.warn(problem);
    if (!origin.warning.empty()) site.warn(origin.warning);
    note = {.last_serial = folder.last_serial(), .log_segment = origin.log_segment};
    state.history = origin.history;
    if (!storage.data_dir.empty() && occasion == Occasion::start) {
      check_log_is_own(site, origin.checkpoint != nullptr
                                 ? std::optional(origin.checkpoint->manifest.store)
                                 : std::nullopt);
    }
    if (origin.checkpoint != nullptr) {
      const CheckpointChain chain(site.files, origin.checkpoint->directory);
      progress.total += chain.bytes();
      loader.load(chain);
      state.base = Base::of(chain);
      note.checkpoint = chain.newest().manifest.id;
    }
    if (!storage.data_dir.empty()) next = replay_log(site, origin, loader, progress);
    next.origin = origin.key;
    if (!seat.is_alone()) {
      if (seat.leads()) ensure_folder_id(*site.files, site.checkpoints(), new_id(site));
      state.folder_id = folder_id(*site.files, site.checkpoints());
    }
    keeps_abandoned_log = !seat.is_alone() && storage.logs_changes() && origin.is_restore();
    // So that the lead refuses the directory of another store, and does not take it for empty.
    if (!seat.leads() && state.store == 0) state.store = identity.id;
  }
  state.log_is_missing = state.log_is_missing && occasion == Occasion::start;
  const Version version = state.lead.catalog().version;
  if (seat.leads()) {
    if (state.store == 0) state.store = new_id(site);
    state.history.open({epoch, version});
  }
  if (!storage.data_dir.empty()) {
    next = {state.store, next.number,       epoch,
            version,     next.previous_end, storage.logs_changes(),
            seat,        next.origin,       next.follows};
    if (seat.leads() && keeps_abandoned_log) site.log().set_aside_before(note.log_segment);
    if (seat.leads())
      site.log().remove_before(note.log_segment);  // First, in case the disk is full.
    state.log = std::make_shared<LogKeeper>(site.log(), next, storage.durability, state.undecided);
    if (!seat.leads() && keeps_abandoned_log) state.log->abandon_on_joining(state.first_segment);
  } else if (storage.has_checkpoints() && seat.leads()) {
    // With no log to hold the new epoch, the next start would not know its clients.
    note.history = state.history;
    write_note(site, note);
  }
  return std::move(state);
}

StoreState open_store(const Site& site, Progress& progress) {
  const StorageSettings& storage = site.settings.storage;
  Layouts layouts{site.settings.tables};
  StoreState state = recover(site, layouts, progress, Occasion::start);
  const bool is_empty = state.lead.catalog().version == 0;
  if (storage.restore.empty() || !is_empty || !site.settings.seat().leads()) return state;

  layouts.node_shards_win = true;
  const CheckpointChain chain(site.files, locate_checkpoint(*site.files, storage.restore));
  if (storage.has_checkpoints()) {
    progress.total += 2 * chain.bytes();
    copy_in(site, chain, progress);
    return recover(site, layouts, progress, Occasion::reload);
  }
  const StandardFloatMode float_mode;
  const std::uint64_t epoch = new_id(site);
  Loader loader(site, layouts, epoch, progress);
  progress.total += chain.bytes();
  loader.load(chain);
  chain.extra();  // Unused, but damage anywhere is to be told.
  loader.state().history = chain.newest().manifest.history;
  loader.state().history.open({epoch, chain.newest().manifest.version, true});
  return std::move(loader.state());
}

}  // namespace embank
