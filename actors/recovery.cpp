#include "actors/recovery.h"

#include <thread>

#include "core/cpu.h"
#include "core/hash.h"
#include "storage/damage.h"

namespace embank {
namespace {

std::uint64_t new_id() {
  return random_bits() | 1U;
}

// Replays the segments from the origin's on. Each must take up exactly where the last one ended.
class LogReplay {
 public:
  LogReplay(const Site& site, Loader& loader, Progress& progress)
      : site_(site),
        log_(site.log()),
        loader_(loader),
        state_(loader.state()),
        progress_(progress) {}

  // Gives the number of the next segment, and where the last one ended.
  SegmentStart run(const CheckpointFolder::Origin& origin) {
    const std::uint64_t first = std::max<std::uint64_t>(origin.log_segment, 1);
    const std::uint64_t newest = log_.newest();
    if (newest == 0 && origin.checkpoint != nullptr) {
      site_.warn(concat("there is no log in ", printable(log_.path().string()),
                        ", so the store starts from the checkpoint of version ", version()));
    }
    for (std::uint64_t number = first; number <= newest; ++number) {
      try {
        replay(number, number == first);
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::corrupt_checkpoint) throw;
        throw Error(error.kind(), concat(error.what(), ". ", advice(origin)));
      }
    }
    if (torn_) {
      site_.warn(concat(printable(last_path_.string()), " ends in a record that is not whole, as ",
                        "after a crash. It is left out: the store is at version ", version()));
    }
    return {.number = std::max(newest + 1, first), .previous_end = end_};
  }

 private:
  Version version() const { return state_.lead.catalog().version; }

  std::string advice(const CheckpointFolder::Origin& origin) const {
    const std::string start_over =
        concat("move ", printable(log_.path().string()), " aside, and the store will start ",
               origin.checkpoint != nullptr
                   ? concat("from the checkpoint of version ", origin.checkpoint->manifest.version)
                   : "empty");
    if (last_path_.empty())
      return "Put back what is missing or damaged. Failing that, " + start_over;
    return concat("To go on from version ", version(), ", keep a copy of the log, cut ",
                  printable(last_path_.string()), " to ", end_,
                  " bytes and remove the files with higher numbers. Or ", start_over);
  }

  void replay(std::uint64_t number, bool is_first) {
    const Path path = log_.segment(number);
    SegmentReader reader(*site_.files, path);
    check_start(path, reader.start(), number, is_first);
    last_path_ = path;
    std::map<Ticket, LoggedChange> staged;
    for (end_ = reader.offset(); const auto record = reader.next(); end_ = reader.offset()) {
      reading(path, [&] { replay(*record, staged); });
      state_.log_bytes += record->body.size();
      progress_.advance(record->body.size());
    }
    const SegmentReader::Rest rest = reader.rest();
    if (rest == SegmentReader::Rest::more_records) throw damaged(path, "is damaged at byte ", end_);
    torn_ = rest == SegmentReader::Rest::torn;
    // What a killed process wrote may not be on the disk yet, and it is about to be served.
    if (site_.settings.storage.durability == Durability::fsync) site_.files->reopen(path)->sync();
  }

  void check_start(const Path& path, const SegmentStart& start, std::uint64_t number,
                   bool is_first) {
    if (state_.store == 0) state_.store = start.store;
    if (start.store != state_.store) throw damaged(path, "is of another store");
    if (start.number != number) throw damaged(path, "is segment ", start.number, " of the log");
    if (!is_first && start.previous_end != end_) {
      throw damaged(last_path_, "is damaged or cut short: its records end at byte ", end_, ", but ",
                    printable(path.string()), " says ", start.previous_end);
    }
    const bool same_epoch = start.epoch == state_.history.current();
    if (start.version != version() && (start.has_changes || !same_epoch)) {
      throw damaged(path, "starts at version ", start.version,
                    ", but what comes before it ends at ", version());
    }
    if (!same_epoch) state_.history.open({start.epoch, version()});
  }

  void replay(const SegmentReader::Record& record, std::map<Ticket, LoggedChange>& staged) {
    if (record.type == RecordType::change) {
      LoggedChange logged = decode_change(record.body);
      staged[logged.ticket] = std::move(logged);
      return;
    }
    if (record.type == RecordType::discard) return void(staged.erase(decode_discard(record.body)));
    expect(record.type == RecordType::commit, "a record is of an unknown type");
    const LoggedCommit commit = decode_commit(record.body);
    std::vector<LoggedChange> changes;
    for (const Ticket ticket : commit.tickets) {
      auto found = staged.extract(ticket);
      expect(!found.empty(), "a commit names a change that is not there");
      changes.push_back(std::move(found.mapped()));
    }
    loader_.replay(changes, commit);
  }

  const Site& site_;
  LogFolder log_;
  Loader& loader_;
  StoreState& state_;
  Progress& progress_;
  Path last_path_;
  std::uint64_t end_ = 0;
  bool torn_ = false;
};

StoreIdentity identity_in_log(const Site& site) {
  if (site.settings.storage.data_dir.empty()) return {};
  for (const std::uint64_t number : site.log().segments()) {
    try {
      const Path path = site.log().segment(number);
      const std::uint64_t store = SegmentReader(*site.files, path).start().store;
      return {store, path};
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::corrupt_checkpoint)
        throw;  // If it matters, the replay will say.
    }
  }
  return {};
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
  const Path partial = to.string() + ".partial";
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
  record_restore(site, newest);
}

}  // namespace

std::vector<std::shared_ptr<void>> lock_directories(const Site& site) {
  const StorageSettings& storage = site.settings.storage;
  std::vector<std::shared_ptr<void>> locks;
  for (const auto& [directory, name] :
       {std::pair(storage.data_dir, "lock"), std::pair(storage.checkpoint_dir, ".lock")}) {
    if (directory.empty()) continue;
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

void record_restore(const Site& site, const Manifest& manifest, const History& running) {
  RestoreNote note{manifest.id, CheckpointFolder(*site.files, site.checkpoints()).last_serial()};
  // Epochs that began at this very version stay, for the clients that saw no more of them.
  note.history = running.contains(manifest.stamp()) ? running : manifest.history;
  std::erase_if(note.history.epochs,
                [&](const Epoch& epoch) { return epoch.start > manifest.version; });
  note.history.open({new_id(), manifest.version, true});
  if (!site.settings.storage.data_dir.empty()) note.log_segment = site.log().newest() + 1;
  write_note(site, note);
}

StoreState recover(const Site& site, Layouts layouts, Progress& progress) {
  const StandardFloatMode float_mode;
  const StorageSettings& storage = site.settings.storage;
  const std::uint64_t epoch = new_id();
  Loader loader(site, std::move(layouts), epoch, progress);
  StoreState& state = loader.state();
  SegmentStart next;
  RestoreNote note;
  if (storage.has_checkpoints()) {
    CheckpointFolder::clear_partial(*site.files, site.checkpoints());
    site.files->sync_directory(site.checkpoints());
    const CheckpointFolder folder(*site.files, site.checkpoints(), identity_in_log(site));
    const CheckpointFolder::Origin origin = folder.origin();
    for (const std::string& problem : folder.problems()) site.warn(problem);
    if (!origin.warning.empty()) site.warn(origin.warning);
    note = {.last_serial = folder.last_serial(), .log_segment = origin.log_segment};
    state.history = origin.history;
    if (origin.checkpoint != nullptr) {
      const CheckpointChain chain(site.files, origin.checkpoint->directory);
      progress.total += chain.bytes();
      loader.load(chain);
      state.base = Base::of(chain);
      note.checkpoint = chain.newest().manifest.id;
    }
    if (!storage.data_dir.empty()) next = LogReplay(site, loader, progress).run(origin);
  }
  if (state.store == 0) state.store = new_id();
  const Version version = state.lead.catalog().version;
  state.history.open({epoch, version});
  if (!storage.data_dir.empty()) {
    next = {state.store, next.number, epoch, version, next.previous_end, storage.logs_changes()};
    site.log().remove_before(note.log_segment);  // First, in case the disk is full.
    state.log = std::make_shared<LogKeeper>(site.log(), next, storage.durability);
  } else if (storage.has_checkpoints()) {
    // With no log to hold the new epoch, the next start would not know its clients.
    note.history = state.history;
    write_note(site, note);
  }
  return std::move(state);
}

StoreState open_store(const Site& site, Progress& progress) {
  const StorageSettings& storage = site.settings.storage;
  Layouts layouts{site.settings.tables};
  StoreState state = recover(site, layouts, progress);
  if (storage.restore.empty() || state.lead.catalog().version > 0) return state;

  layouts.node_shards_win = true;
  const CheckpointChain chain(site.files, locate_checkpoint(*site.files, storage.restore));
  if (storage.has_checkpoints()) {
    progress.total += 2 * chain.bytes();
    copy_in(site, chain, progress);
    return recover(site, layouts, progress);
  }
  const StandardFloatMode float_mode;
  const std::uint64_t epoch = new_id();
  Loader loader(site, layouts, epoch, progress);
  progress.total += chain.bytes();
  loader.load(chain);
  chain.extra();  // Unused, but damage anywhere is to be told.
  loader.state().history = chain.newest().manifest.history;
  loader.state().history.open({epoch, chain.newest().manifest.version, true});
  return std::move(loader.state());
}

}  // namespace embank
