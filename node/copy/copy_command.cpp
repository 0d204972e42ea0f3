#include "node/copy/copy_command.h"

#include <sys/stat.h>

#include <thread>
#include <utility>

#include "core/model/errors.h"
#include "node/copy/copy_source.h"
#include "storage/copy/backup_folder.h"

namespace embank {
namespace {

using CopyClock = std::chrono::steady_clock;

// It is no std::exception, so that nothing takes it for a failure and goes on.
struct Stopped {};

// Takes from the group what it may not do with the source, if that is on this machine.
void narrow_umask(const CheckpointChain& chain) {
  mode_t denied = 0;
  for (const StoredCheckpoint& link : chain.links()) {
    const auto add = [&](const Path& path, mode_t bits) {
      struct stat found {};
      if (stat(path.c_str(), &found) != 0) return;
      const bool is_closed = S_ISDIR(found.st_mode) && (found.st_mode & S_IXGRP) == 0;
      denied |= is_closed ? S_IRWXG : bits & ~found.st_mode;
    };
    add(link.directory.parent_path(), 0);
    add(link.directory, S_IRWXG);
    add(link.directory / kManifestName, S_IRGRP | S_IWGRP);
    for (const FileRecord& file : link.manifest.files()) {
      add(link.directory / file.name, S_IRGRP | S_IWGRP);
    }
  }
  umask(umask(S_IRWXG | S_IRWXO) | denied);
}

CopyTuning tuning_for(const CopyOptions& options) {
  constexpr std::size_t kThreads = 8;
  // A request over the network is worth only a large piece. A small one stays in the core's cache.
  const bool is_remote =
      options.source.files || options.dest.files || is_node_address(options.source.path);
  return {kThreads, std::size_t{1} << (is_remote ? 23 : 19), options.dest.files != nullptr};
}

class CopyCommand {
 public:
  CopyCommand(const CopyOptions& options, const CopyTerminal& terminal)
      : options_(options),
        terminal_(terminal),
        dest_(options.dest.files ? options.dest.files : local_file_system(),
              options.dest.files ? options.dest.path : normal_path(options.dest.path),
              {tuning_for(options), options.keep, std::bind_front(&CopyCommand::report, this),
               terminal.warn}) {}

  void copy_once() {
    start();
    // A source that cannot be pinned, such as a bucket, may be pruned while it is read.
    constexpr int kMostAttempts = 5;
    for (int attempt = 1;; ++attempt) {
      const std::string before = source_->fingerprint();
      const std::optional<Error> failure = failure_of([&] { update(); });
      if (!failure) return;
      if (attempt == kMostAttempts || !is_about_files(*failure) || source_->fingerprint() == before)
        throw Error(*failure);
    }
  }

  [[noreturn]] void watch() {
    if (!options_.keep) {
      terminal_.warn(
          "nothing is ever deleted from the destination, so it grows with each "
          "checkpoint: --keep N bounds it");
    }
    const auto interval = std::chrono::milliseconds(options_.source.files ? 1000 : 250);
    while (true) {
      const CopyClock::time_point begun = CopyClock::now();
      if (const auto failure = failure_of([&] { look(); })) put_up_with(*failure, begun);
      for (const auto next = CopyClock::now() + interval; CopyClock::now() < next;) {
        check_stop();
        std::this_thread::sleep_for(std::chrono::milliseconds(50));
      }
    }
  }

 private:
  static bool is_about_files(const Error& error) {
    return error.kind() == ErrorKind::corrupt_checkpoint || error.kind() == ErrorKind::not_found;
  }

  void check_stop() const {
    if (terminal_.is_stopped()) throw Stopped();
  }

  void start() {
    dest_.check_place();
    auto source = open_copy_source(
        options_, terminal_,
        {.check_interrupt = [this] { check_stop(); },
         .on_progress = [this](std::uint64_t bytes) { terminal_.show(bytes, 0); }});
    source->catch_up();
    source_ = std::move(source);
  }

  void update() {
    CopyPlan plan = source_->plan();
    narrow_umask(plan.newest);
    for (auto& other : plan.others) {
      other = [open = other] {
        CheckpointChain chain = open();
        narrow_umask(chain);
        return chain;
      };
    }
    Progress progress;
    progress.on_advance = [&] {
      check_stop();
      terminal_.show(progress.done, progress.total);
    };
    const Path newest = dest_.update(plan, progress);
    terminal_.say(concat("ok       version ", plan.newest.newest().manifest.version, "  ",
                         printable(newest.native()), "  (the folder holds ",
                         format_bytes(dest_.bytes()), ")"));
  }

  void report(const StoredCheckpoint& from, const Path& copy, CopiedCheckpoint copied) const {
    const char* const verb = !copied.was_there          ? "copied  "
                             : copied.written_bytes > 0 ? "repaired"
                                                        : "present ";
    terminal_.say(concat(verb, " version ", from.manifest.version, "  ", printable(copy.native()),
                         "  (", format_bytes(copied.written_bytes), " written)"));
  }

  // One turn of a watch.
  void look() {
    const bool may_retry = CopyClock::now() >= retry_at_;
    if (!source_ && !may_retry) return;
    if (!source_) start();
    const std::string now = source_->fingerprint();
    if (now == tried_ && is_current_) return problem_.clear();
    if (now == tried_ && !may_retry) return;
    tried_ = now;
    is_current_ = false;
    update();
    is_current_ = true;
    problem_.clear();
  }

  void put_up_with(const Error& failure, CopyClock::time_point begun) {
    if (failure.kind() == ErrorKind::invalid_argument || failure.kind() == ErrorKind::unauthorized)
      throw Error(failure);
    // Damage is found only by reading, which must not keep the disks busy for ever.
    const CopyClock::duration pause =
        (CopyClock::now() - begun) * (is_about_files(failure) ? 30 : 1);
    retry_at_ = CopyClock::now() + std::clamp<CopyClock::duration>(pause, std::chrono::seconds(1),
                                                                   std::chrono::minutes(5));
    if (std::exchange(problem_, failure.what()) != failure.what()) {
      terminal_.warn(concat(failure.what(), ". The copy will be tried again"));
    }
  }

  const CopyOptions& options_;
  const CopyTerminal& terminal_;
  BackupFolder dest_;
  std::unique_ptr<CopySource> source_;

  std::optional<std::string> tried_;  // The source's fingerprint at a watch's last update.
  bool is_current_ = false;           // Whether that update succeeded.
  CopyClock::time_point retry_at_;
  std::string problem_;  // The failure that was last reported, so that it is not repeated.
};

void check_ends(const CopyOptions& options) {
  for (const CopyEnd* end : {&options.source, &options.dest}) {
    if (end->path.empty()) throw invalid_argument("SOURCE and DEST must not be empty");
    if (!end->files && is_url(end->path)) {
      throw invalid_argument("a URL needs the Python package: run `python -m embank copy`");
    }
  }
  if (!options.dest.files && is_node_address(options.dest.path)) {
    throw invalid_argument(quote(options.dest.path.native()), " is an address, but DEST is a ",
                           "folder. For a folder of that name, put ./ before it. A node takes a ",
                           "backup with --restore, as it starts");
  }
  if (options.full && (options.source.files || !is_node_address(options.source.path))) {
    throw invalid_argument("--full needs a node's address as SOURCE, to write the checkpoint");
  }
}

}  // namespace

void run_copy(const CopyOptions& options, const CopyTerminal& terminal) {
  check_ends(options);
  CopyCommand command(options, terminal);
  try {
    options.watch ? command.watch() : command.copy_once();
  } catch (const Stopped&) {
    if (options.watch) return;
    throw Error(ErrorKind::unavailable, "the copy was stopped: run it again, and it goes on");
  }
}

}  // namespace embank
