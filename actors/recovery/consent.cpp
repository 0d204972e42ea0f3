#include "actors/recovery/consent.h"

#include "storage/wal/log_extent.h"

namespace embank {
namespace {

using Origin = CheckpointFolder::Origin;

constexpr const char* kUseLastDataDir = "Start with the data_dir that the store last had";

Version version_of(const Origin& origin) {
  return origin.checkpoint != nullptr ? origin.checkpoint->manifest.version : 0;
}

std::string describe_origin(const NodeContext& context, const Origin& origin) {
  return origin.checkpoint != nullptr
             ? "the checkpoint " + printable(origin.checkpoint->directory.string())
             : "the empty store in " + printable(context.checkpoints().string());
}

Loss loss_of_linked_log(const NodeContext& context, const Origin& origin, const LogLink& link) {
  const bool has_log = !context.settings.storage.data_dir.empty();
  const std::string own =
      has_log ? concat(printable(context.log().id_file().string()),
                       context.log().id() == 0 ? " is missing" : " is of another log")
              : "this store has no data_dir";
  return {concat("the log that goes on from version ", version_of(origin),
                 " is not here: ", printable((context.checkpoints() / kLogLinkName).string()),
                 " says that a store with its log in ", printable(link.log.string()),
                 " was not stopped cleanly, and ", own),
          "Start with the data_dir that has that log, or if this is another store, give it a "
          "[checkpoint] dir of its own",
          version_of(origin)};
}

// Detects a stale copy of the log. It has the right id, but not the segment of the last start.
std::optional<Loss> loss_by_copy(const NodeContext& context, const Origin& origin,
                                 const LogLink& link) {
  const LogFolder log = context.log();
  if (link.segment == 0 || link.segment < origin.log_segment) return std::nullopt;
  const Path began = log.segment(link.segment);
  bool is_copy = log.newest() < link.segment;
  failure_of([&] { is_copy = SegmentReader(*context.files, began).start().epoch != link.epoch; });
  if (!is_copy) return std::nullopt;
  return Loss{concat("the store has run on another copy of this log: ", printable(began.string()),
                     " is not the segment that ",
                     printable((context.checkpoints() / kLogLinkName).string()), " names"),
              kUseLastDataDir, extent_of(log).version};
}

// Whether the origin has every change that the log has.
bool covers(const Origin& origin, const LogExtent& extent) {
  return extent.version <= version_of(origin) &&
         (!extent.last_change || origin.history.contains(*extent.last_change));
}

// Each start and each checkpoint begins a segment, whose first record names what it continues.
bool goes_on_from(const Origin& origin, const SegmentStart& start) {
  return start.origin == origin.key ||
         (start.epoch == origin.history.current() && start.version == version_of(origin));
}

// Whether the store ended before it could begin the segment that the origin names.
bool ends_at(const Origin& origin, const LogFolder& log) {
  if (log.newest() == 0) return false;
  if (origin.is_restore()) return log.newest() + 1 == origin.log_segment;
  if (log.segments().empty()) return true;
  const LogExtent extent = extent_of(log);
  return extent.version == version_of(origin) && covers(origin, extent);
}

// Refuses a bare mount point: checkpoints written there would be hidden when the mount came back.
void check_folder_is_there(const NodeContext& context, const Origin& origin) {
  const Path folder = context.checkpoints();
  const bool may_be_a_mount = folder.parent_path() != context.settings.storage.data_dir;
  if (origin.checkpoint != nullptr || !may_be_a_mount || context.settings.storage.accept_loss ||
      !folder_was_replaced(*context.files, context.log().path(), folder)) {
    return;
  }
  const Version version = extent_of(context.log()).version;
  if (version == 0) return;
  throw Error(ErrorKind::corrupt_checkpoint,
              concat(printable(folder.string()), " is no longer the folder that holds this ",
                     "store's checkpoints: a mount may be missing. Put it back. Or, to go on ",
                     "without it, start once with ", kAcceptLoss, ": if the log goes on from a ",
                     "checkpoint, the store will then ", describe_going_back(0, version)));
}

// The log does not continue the origin: it either ends too early, or is of another history.
Loss loss_by_mismatch(const NodeContext& context, const Origin& origin, const LogExtent& extent,
                      std::uint64_t first, bool ends_early) {
  const std::string log = "the log in " + printable(context.log().path().string());
  const std::string segment = printable(context.log().segment(first).string());
  if (ends_early) {
    return {concat(log, " ends at version ", extent.version, ", without ", segment,
                   ", which goes on from ", describe_origin(context, origin)),
            kUseLastDataDir, version_of(origin)};
  }
  return {concat(log, " has reached version ", extent.version, ", but ", segment,
                 " does not go on from ", describe_origin(context, origin),
                 ", so another store has used that folder, or it is not the right one"),
          "Put back the checkpoints that this store wrote, and no later ones", version_of(origin),
          extent.version};
}

Loss with_consent(const NodeContext& context, Loss loss) {
  if (!context.settings.storage.accept_loss) throw loss.refusal(context);
  return loss;
}

}  // namespace

std::string describe_going_back(Version reachable, Version lost) {
  return concat("go back to version ", reachable, " and give up ",
                lost <= reachable       ? "whatever came after it"
                : lost == reachable + 1 ? concat("version ", lost)
                                        : concat("versions ", reachable + 1, " to ", lost));
}

Error Loss::refusal(const NodeContext& context) const {
  return {ErrorKind::corrupt_checkpoint,
          concat(cause, ". ", remedy, ". Or, to ", describe_going_back(reachable, lost),
                 ", start once with ", kAcceptLoss,
                 context.settings.cluster.is_single()
                     ? " (in Python, accept_loss=True)"
                     : ". That may take the whole cluster back to its newest checkpoint")};
}

void Loss::accept(const NodeContext& context, const std::optional<Path>& aside) const {
  context.warn(concat(cause, ". As asked, it will ", describe_going_back(reachable, lost),
                      aside ? ". That is set aside in " + printable(aside->string()) : ""));
}

void check_log_goes_on(const NodeContext& context, const Origin& origin) {
  const bool has_log = !context.settings.storage.data_dir.empty();
  const LogFolder log = context.log();
  const std::optional<LogLink> link = linked_log(*context.files, context.checkpoints());
  // Whether the folder of checkpoints says that this very log may have changes that it lacks.
  const bool is_linked = link && has_log && link->id != 0 && link->id == log.id();
  if (link && !is_linked) {
    const Loss loss = with_consent(context, loss_of_linked_log(context, origin, *link));
    context.warn(loss.cause + ". As asked, the store goes on without that log");
    unlink_log(*context.files, context.checkpoints());
  }
  if (!has_log) return;
  check_folder_is_there(context, origin);
  const auto stale_copy = is_linked ? loss_by_copy(context, origin, *link) : std::nullopt;
  if (stale_copy) with_consent(context, *stale_copy).accept(context);

  const std::uint64_t first = first_segment_after(origin, log, context.settings.leads());
  const bool has_first = first <= log.newest();
  // Such a checkpoint was written without a log, or after its store had lost it.
  const bool needs_no_log = origin.checkpoint != nullptr && origin.log_segment == 0 && !is_linked;
  if (has_first) {
    bool goes_on = !needs_no_log;  // If the segment is unreadable, the replay will report it.
    failure_of([&] {
      goes_on = goes_on_from(origin, SegmentReader(*context.files, log.segment(first)).start());
    });
    if (goes_on) return;
  } else if (is_linked ? ends_at(origin, log) : !may_hold_changes(log, first)) {
    return;
  }

  const LogExtent extent = extent_of(log);
  const bool is_covered = covers(origin, extent) && (!extent.damage || needs_no_log);
  if (is_covered && (has_first || !is_linked)) return void(log.cut_back(0, 0));
  const Loss loss =
      with_consent(context, loss_by_mismatch(context, origin, extent, first, is_covered));
  loss.accept(context, log.cut_back(0, 0));
  unlink_log(*context.files, context.checkpoints());
}

void give_up_checkpoint(const NodeContext& context, const std::string& name, const Error& damage) {
  // It goes into a subfolder, where nothing takes it for a checkpoint of the store.
  const Path aside = context.checkpoints() / ("damaged-" + to_hex(context.draw()));
  context.files->make_directories(aside);
  context.files->rename(context.checkpoints() / name, aside / name);
  context.files->sync_directory(aside);
  context.files->sync_directory(context.checkpoints());
  context.warn(concat(damage.what(), ". As asked, the checkpoint ", printable(name),
                      " is set aside in ", printable(aside.string())));
}

}  // namespace embank
