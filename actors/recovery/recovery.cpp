#include "actors/recovery/recovery.h"

#include <set>
#include <thread>

#include "actors/recovery/consent.h"
#include "actors/recovery/log_replay.h"
#include "base/cpu.h"
#include "storage/checkpoint/log_ahead.h"
#include "storage/copy/checkpoint_copy.h"
#include "storage/copy/copy_plan.h"
#include "storage/wal/log_extent.h"

namespace embank {
namespace {

std::uint64_t new_id(const NodeContext& context) {
  return context.draw() | 1U;
}

void write_note(const NodeContext& context, const RestoreNote& note) {
  const Path file = context.checkpoints() / kRestoreNoteName;
  context.files->replace_unsynced(file, bytes_of(to_file_text(note)));
  // The note stands now, so no failure may say that nothing was restored. recover() syncs again
  // before it relies on the note.
  failure_of([&] { context.files->sync_directory(context.checkpoints()); });
}

// The newest checkpoint's chain, and then those of the saves and the tagged ones. All are verified.
std::vector<CheckpointChain> verified_chains(const CopyPlan& plan, Progress& progress) {
  std::vector<CheckpointChain> chains{plan.newest};
  progress.total += 2 * plan.newest.bytes();
  plan.newest.verify(progress);
  for (const auto& open : plan.others) {
    const std::optional<Error> failure = failure_of([&] {
      const CheckpointChain chain = open();
      if (chain.newest().manifest.id == plan.newest.newest().manifest.id) return;
      progress.total += 2 * chain.bytes();
      chains.emplace_back(chain).verify(progress);
    });
    if (!failure) continue;
    throw Error(failure->kind(),
                concat(failure->what(), ". To go without the saves and tagged checkpoints, name ",
                       "the newest: ", printable(plan.newest.newest().directory.string())));
  }
  return chains;
}

// Copies checkpoints into the store's own folder and restores the newest there, so that the source
// may go.
void copy_in(const NodeContext& context, const CopyPlan& plan, Progress& progress) {
  for (const std::string& problem : plan.unreadable) context.warn(problem);
  const std::vector<CheckpointChain> chains = verified_chains(plan, progress);
  FileSystem& files = *context.files;
  const CheckpointFolder folder(files, context.checkpoints());
  // This note keeps the store empty if it crashes before record_restore() has adopted the copies.
  // It also makes new serials follow the source's, so that the store can be backed up there again.
  write_note(context, {.last_serial = std::max(folder.last_serial(), plan.last_serial),
                       .log_segment = folder.origin().log_segment,
                       .abandoned = folder.abandoned()});
  std::set<std::uint64_t> copied;
  for (const CheckpointChain& chain : chains) {
    for (const StoredCheckpoint& link : chain.links()) {
      if (folder.has(link.manifest.id) || !copied.insert(link.manifest.id).second) continue;
      const std::string name =
          CheckpointFolder::directory_name(link.manifest.serial, link.manifest.version);
      if (has_name(files.list(context.checkpoints()), name)) {
        throw invalid_argument(printable((context.checkpoints() / name).string()),
                               " is in the way of the checkpoint to restore: move it aside");
      }
      copy_checkpoint(files, link, files, context.checkpoints() / name, progress);
    }
  }
  if (!plan.tags.empty()) {
    Tags tags = plan.tags;
    tags.insert(folder.tags().begin(), folder.tags().end());
    write_tags(files, context.checkpoints(), tags);
  }
  files.sync_directory(context.checkpoints());
  record_restore(context, &plan.newest.newest().manifest);
}

class Recovery {
 public:
  Recovery(const NodeContext& context, const Layouts& layouts, Progress& progress,
           Occasion occasion)
      : context_(context),
        progress_(progress),
        is_start_(occasion == Occasion::start),
        loader_(context, layouts, epoch_, progress) {}

  // Returns nothing if damaged files were set aside. The caller must then make a new attempt.
  std::optional<StoreState> run() {
    if (storage_.has_checkpoints() && !load()) return std::nullopt;
    state_.log_is_missing = state_.log_is_missing && is_start_;
    if (leads_) {
      if (state_.store == 0) state_.store = new_id(context_);
      state_.history.open({epoch_, state_.sequencer.catalog().version});
    }
    if (!storage_.has_checkpoints()) return std::move(state_);

    if (leads_ && is_start_) {
      state_.folder =
          std::make_shared<OwnFolder>(*context_.files, context_.checkpoints(), new_id(context_));
    }
    state_.folder_id = folder_id(*context_.files, context_.checkpoints());
    if (has_log()) {
      open_log();
    } else if (leads_) {
      // With no log to hold the new epoch, the next start would not know its clients.
      note_.history = state_.history;
      write_note(context_, note_);
    }
    return std::move(state_);
  }

 private:
  bool has_log() const { return !storage_.data_dir.empty(); }

  bool load() {
    if (leads_) {
      CheckpointFolder::clear_partial(*context_.files, context_.checkpoints());
      context_.files->sync_directory(context_.checkpoints());
    }
    const bool trusts_log = leads_ || is_start_;
    const StoreIdentity identity = trusts_log ? identity_in_log(context_) : StoreIdentity();
    const CheckpointFolder folder(*context_.files, context_.checkpoints(), identity);
    CheckpointFolder::Origin origin;
    if (!reads_checkpoint(folder, [&] { origin = folder.origin(); })) return false;
    for (const std::string& problem : folder.problems()) context_.warn(problem);
    if (!origin.warning.empty()) context_.warn(origin.warning);
    note_ = {.last_serial = folder.last_serial(),
             .log_segment = origin.log_segment,
             .abandoned = folder.abandoned()};
    state_.history = origin.history;
    if (has_log() && is_start_) {
      check_log_is_own(context_, origin.checkpoint != nullptr
                                     ? std::optional(origin.checkpoint->manifest.store)
                                     : std::nullopt);
    }
    if (leads_ && is_start_) check_log_goes_on(context_, origin);
    if (origin.checkpoint != nullptr &&
        !reads_checkpoint(folder, [&] { load_checkpoint(*origin.checkpoint); })) {
      return false;
    }
    if (has_log()) {
      const std::optional<Replayed> replayed =
          replay_log(context_, origin, loader_, progress_, may_lose_);
      if (!replayed) return false;
      replayed_ = *replayed;
      replayed_.next.origin = origin.key;
      // On the lead, check_log_goes_on() has made sure that a checkpoint covers earlier segments.
      abandons_log_ = !replayed_.began_with_cut && (origin.is_restore() || !leads_) &&
                      may_hold_changes(context_.log(), replayed_.first_segment);
    }
    // A member must name its log's store, or the lead would take another store's log for empty.
    if (!leads_ && state_.store == 0) state_.store = identity.id;
    return true;
  }

  void load_checkpoint(const StoredCheckpoint& checkpoint) {
    const CheckpointChain chain(context_.files, checkpoint.directory);
    progress_.total += chain.bytes();
    // Only the lead can give a checkpoint up, so it must find the damage in the members' files too.
    if (may_lose_ && leads_ && !context_.settings.cluster.is_single()) {
      progress_.total += chain.bytes();
      chain.verify(progress_, CheckpointChain::Scope::rows);
      chain.dense();
    }
    loader_.load(chain);
    state_.base = Base::of(chain);
    note_.checkpoint = chain.newest().manifest.id;
  }

  // Runs `work`, which reads the newest checkpoint. If that is damaged, this throws an error that
  // names the remedies or, with the user's consent, sets the checkpoint aside and returns false.
  template <class Work>
  bool reads_checkpoint(const CheckpointFolder& folder, Work work) const {
    try {
      work();
      return true;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::corrupt_checkpoint || !is_start_) throw;
      const std::optional<std::string> name = folder.newest_name();
      if (!name) throw Error(error.kind(), concat(error.what(), ". ", kCheckBothFolders));
      if (!may_lose_ || !leads_) {
        throw Error(
            error.kind(),
            concat(error.what(), ". Put back what is missing or damaged. Or, to go back to ",
                   "the newest checkpoint that is whole, and give up ", printable(*name),
                   " and whatever came after it, start ",
                   context_.settings.cluster.is_single() ? "" : "the lead ", "once with ",
                   kAcceptLoss));
      }
      give_up_checkpoint(context_, *name, error);
      return false;
    }
  }

  void open_log() {
    const LogFolder log = context_.log();
    SegmentStart next = replayed_.next;
    next.store = state_.store;
    next.epoch = epoch_;
    next.version = state_.sequencer.catalog().version;
    next.has_changes = storage_.logs_changes();
    next.node_rank = context_.settings.node_rank();
    // Old segments are deleted first, because the disk may have no room for the new one.
    if (leads_ && !abandons_log_) log.remove_before(replayed_.first_segment);
    state_.log_id = log.ensure_id(new_id(context_));
    state_.log = std::make_shared<WalWriter>(log, next, context_.settings, state_.undecided);
    if (abandons_log_) state_.log->abandon_before(replayed_.first_segment);
    if (!state_.folder || !storage_.logs_changes()) return;
    LogLink link{state_.log_id, log.path()};
    if (context_.settings.cluster.is_single() && !state_.log->blocked()) {
      link.segment = next.number;
      link.epoch = epoch_;
    }
    state_.folder->link_log(link);
    // A full disk must not keep the store from the checkpoint that frees it.
    failure_of([&] { remember_folder(*context_.files, log.path(), context_.checkpoints()); });
  }

  const NodeContext& context_;
  const StorageSettings& storage_ = context_.settings.storage;
  bool leads_ = context_.settings.leads();
  Progress& progress_;
  bool is_start_;
  bool may_lose_ = is_start_ && storage_.accept_loss;
  std::uint64_t epoch_ = new_id(context_);
  Loader loader_;
  StoreState& state_ = loader_.state();
  RestoreNote note_;
  Replayed replayed_;
  bool abandons_log_ = false;
};

CopyPlan open_source(const NodeContext& context, const StoreState& empty) {
  try {
    const Path path = context.settings.storage.restore;
    locate_current_checkpoint(*context.files, path);  // This refuses a folder whose log is ahead.
    return plan_copy(context.files, normal_path(path));
  } catch (const Error&) {
    // The store has served no call, so its log holds nothing that the next start must find.
    if (empty.folder && !empty.folder->was_linked())
      failure_of([&] { empty.folder->unlink_log(); });
    throw;
  }
}

// Why the setting `restore` does not apply to this store, or an empty string if it does.
std::string reason_not_to_restore(const NodeContext& context, const StoreState& state) {
  if (!context.settings.leads()) return "only the lead of a cluster takes it";
  const Version version = state.sequencer.catalog().version;
  if (version == 0) return "";
  return concat("that applies only to an empty store, and this one is at version ", version);
}

}  // namespace

std::vector<std::shared_ptr<void>> lock_directories(const NodeContext& context) {
  const StorageSettings& storage = context.settings.storage;
  std::vector<std::shared_ptr<void>> locks;
  for (const auto& [directory, name] :
       {std::pair(storage.data_dir, "lock"), std::pair(storage.checkpoint_dir, kFolderLockName)}) {
    if (directory.empty()) continue;
    if (directory == storage.checkpoint_dir && !context.settings.leads()) continue;
    context.files->make_directories(directory);
    // A process that has just been killed may take a moment to release its lock.
    for (int tries = 0; !locks.emplace_back(context.files->lock(Path(directory) / name)); ++tries) {
      if (tries == 100) {
        throw Error(
            ErrorKind::unavailable,
            concat(printable(directory), " is in use by another store: close that one first"));
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
  }
  if (!storage.data_dir.empty()) context.files->make_directories(context.log().path());
  return locks;
}

void record_restore(const NodeContext& context, const Manifest* manifest, const History& running) {
  const CheckpointFolder folder(*context.files, context.checkpoints(),
                                {manifest != nullptr ? manifest->store : 0});
  RestoreNote note{{}, folder.last_serial()};
  const Version version = manifest != nullptr ? manifest->version : 0;
  if (manifest != nullptr) {
    note.checkpoint = manifest->id;
    // Epochs that began at this very version stay: a client that saw only that has lost nothing.
    note.history = running.contains(manifest->stamp()) ? running : manifest->history;
    std::erase_if(note.history.epochs, [&](const Epoch& epoch) { return epoch.start > version; });
  }
  note.history.open({new_id(context), version, true, running.epochs.empty()});
  note.abandoned = manifest != nullptr
                       ? folder.abandoned_after(note.history, context.settings.storage.keep)
                       : folder.abandoned();
  if (!context.settings.storage.data_dir.empty()) note.log_segment = context.log().newest() + 1;
  write_note(context, note);
}

StoreState recover(const NodeContext& context, const Layouts& layouts, Progress& progress,
                   Occasion occasion) {
  const StandardFloatMode float_mode;
  while (true) {
    if (auto state = Recovery(context, layouts, progress, occasion).run()) return std::move(*state);
  }
}

StoreState open_store(const NodeContext& context, Progress& progress) {
  const StorageSettings& storage = context.settings.storage;
  Layouts layouts{context.settings.tables};
  StoreState state = recover(context, layouts, progress, Occasion::start);
  if (storage.restore.empty()) return state;
  if (const std::string reason = reason_not_to_restore(context, state); !reason.empty()) {
    context.warn(concat(printable(storage.restore), " is not restored: ", reason));
    return state;
  }

  layouts.node_shards_win = true;
  const CopyPlan plan = open_source(context, state);
  if (storage.has_checkpoints()) {
    copy_in(context, plan, progress);
    StoreState restored = recover(context, layouts, progress, Occasion::reload);
    restored.folder = state.folder;
    return restored;
  }
  const CheckpointChain& chain = plan.newest;
  const StandardFloatMode float_mode;
  const std::uint64_t epoch = new_id(context);
  Loader loader(context, layouts, epoch, progress);
  progress.total += chain.bytes();
  loader.load(chain);
  chain.extra();  // Read only so that damage in these files is reported too.
  loader.state().history = chain.newest().manifest.history;
  loader.state().history.open({epoch, chain.newest().manifest.version, true, true});
  return std::move(loader.state());
}

}  // namespace embank
