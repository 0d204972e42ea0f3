#include "node/serving/checkpoint_watcher.h"

#include "actors/recovery/store_state.h"
#include "node/serving/version_loader.h"

namespace embank {
namespace {

constexpr auto kPollEvery = std::chrono::milliseconds(25);
constexpr int kHealthyPauseFactor = 8;
constexpr auto kLongestSplitRead = std::chrono::seconds(5);

// How long to wait before work is repeated in case files were mended, so that it uses little CPU.
Clock::duration pause_after(Clock::duration work) {
  constexpr int kPausePerWork = 30;
  return std::clamp<Clock::duration>(kPausePerWork * work, std::chrono::milliseconds(250),
                                     std::chrono::minutes(5));
}

// The increments that lead from `served` to `target`, oldest first. Empty if no such chain exists.
std::vector<const StoredCheckpoint*> increments_after(const ServedVersion* served,
                                                      const StoredCheckpoint& target,
                                                      const Survey& survey) {
  if (served == nullptr) return {};
  std::vector<const StoredCheckpoint*> links{&target};
  while (const std::optional<Manifest::Parent>& parent = links.back()->manifest.parent) {
    if (parent->id == served->id) return {links.rbegin(), links.rend()};
    const StoredCheckpoint* const found = survey.find(parent->id);
    if (found == nullptr || found->manifest.serial >= links.back()->manifest.serial) break;
    links.push_back(found);
  }
  return {};
}

}  // namespace

CheckpointWatcher::CheckpointWatcher(const NodeContext& context, const Path& path,
                                     ServingStore& store, Hooks hooks)
    : context_(context),
      files_(std::make_shared<PacedFiles>(*context.files,
                                          [this] {
                                            if (served_) pacer_.step();
                                          })),
      folder_(*files_, path),
      store_(store),
      hooks_(std::move(hooks)) {
  progress_.on_advance = [this] {
    if (stopping_) throw Error(ErrorKind::unavailable, "the follower is shutting down");
    served_ ? pacer_.step() : hooks_.on_first_load(progress_);
  };
  thread_ = std::thread([this] { run(); });
}

CheckpointWatcher::~CheckpointWatcher() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stop_requested_.notify_one();
  thread_.join();
}

void CheckpointWatcher::run() {
  Pacer::never_preempt();
  do {
    store_.begin_poll();
    if (const std::optional<Error> failure = failure_of([&] { poll(); }); failure && !stopping_) {
      warn_once(state_.problem = failure->what());
      store_.report(state_);
    }
    store_.end_poll();
  } while (sleep_for(kPollEvery));
}

// Returns false if the watcher is to stop.
bool CheckpointWatcher::sleep_for(Clock::duration length) {
  std::unique_lock lock(mutex_);
  return !stop_requested_.wait_for(lock, length, [&] { return stopping_.load(); });
}

void CheckpointWatcher::poll() {
  const Clock::time_point began = Clock::now();
  const std::string before = std::exchange(fingerprint_, folder_.fingerprint());
  const Clock::duration pause = survey_pause_ * (state_.problem.empty() ? kHealthyPauseFactor : 1);
  if (fingerprint_ == before && began < surveyed_at_ + pause) return;
  const Survey survey = folder_.survey(served_.get());
  surveyed_at_ = began;
  survey_pause_ = pause_after(Clock::now() - began);
  // A checkpoint that was pruned during the survey may look like damage.
  if (!survey.problem.empty() && folder_.fingerprint() != fingerprint_) return;
  warned_before_ = std::exchange(warned_, {});
  std::erase_if(load_failures_, [&](const auto& each) { return each.second.retry_at <= began; });

  const std::optional<std::string> problem = catch_up(survey);
  if (!problem || stopping_) return warned_.merge(warned_before_);
  if (!served_ && survey.is_one_checkpoint) {
    stopping_ = true;
    return hooks_.give_up(Error(ErrorKind::corrupt_checkpoint, *problem));
  }
  state_.problem = *problem;
  note_lag(survey);
  if (!problem->empty()) warn_once(*problem);
  for (const std::string& remark : survey.remarks) {
    if (is_news(remark)) context_.warn("passes over a checkpoint: " + remark);
  }
  if (problem->empty() && std::exchange(has_warned_, false)) {
    hooks_.inform(concat("serves the newest checkpoint, ", printable(served_->name)));
  }
}

// Moves to the newest checkpoint that loads. Returns why that is not the newest of all, or an empty
// text if it is, or nothing if the survey is out of date.
std::optional<std::string> CheckpointWatcher::catch_up(const Survey& survey) {
  note_lag(survey);
  if (served_ && served_->has_overlays()) fold();  // An earlier fold() failed.

  std::string problem = survey.problem;
  for (auto each = survey.checkpoints.rbegin(); each != survey.checkpoints.rend(); ++each) {
    if (!is_wanted(each->manifest, survey)) break;
    // After a restore, the follower goes no further back than the trainer did.
    const bool is_last_resort = is_behind_served(each->manifest);
    announce_rollback(each->manifest);
    const std::optional<Error> failure = failure_of([&] { move_to(*each, survey); });
    if (!failure) break;
    if (stopping_ || files_->list(each->directory).empty()) return std::nullopt;
    if (problem.empty()) problem = failure->what();
    if (is_last_resort || failure->kind() == ErrorKind::out_of_capacity) break;
  }
  return problem;
}

void CheckpointWatcher::note_lag(const Survey& survey) {
  const Version version = served_ ? served_->lineage.version : 0;
  const bool is_behind =
      survey.newest_version > version ||
      (!survey.checkpoints.empty() && is_wanted(survey.checkpoints.back().manifest, survey));
  state_.folder = folder_.directory();
  state_.newest_version = is_behind ? survey.newest_version : version;
  if (!is_behind) state_.behind_since.reset();
  if (is_behind && !state_.behind_since) state_.behind_since = Clock::now();
  store_.report(state_);
}

// Whether the checkpoint is the served one, or comes before it on the served history.
bool CheckpointWatcher::is_behind_served(const Manifest& manifest) const {
  return served_ && served_->lineage.includes(manifest.stamp()) &&
         (manifest.version < served_->lineage.version || manifest.serial <= served_->serial);
}

bool CheckpointWatcher::is_served_abandoned(const Survey& survey) const {
  const Lineage& own = served_->lineage;
  // A history that merely ends before the served version has not abandoned it.
  return survey.history && !survey.history->contains(own.stamp()) &&
         !own.history.contains({survey.history->current(), 0});
}

// A follower does not go back merely because the served checkpoint is gone from the folder.
bool CheckpointWatcher::is_wanted(const Manifest& manifest, const Survey& survey) const {
  if (served_ && manifest.id == served_->id) return false;
  return !is_behind_served(manifest) || survey.is_one_checkpoint || is_served_abandoned(survey);
}

void CheckpointWatcher::announce_rollback(const Manifest& target) {
  if (!served_ || Lineage{target.history, target.version}.includes(served_->lineage.stamp())) {
    return;
  }
  const std::string text =
      concat(target.store == served_->store ? "the trainer was rolled back"
                                            : "the folder now holds another store",
             ", so version ", served_->lineage.version, " is no longer on its history");
  warn_once(text);
  if (state_.problem.empty()) state_.problem = text;
  store_.report(state_);
}

// Each checkpoint is pinned only while it is read.
void CheckpointWatcher::move_to(const StoredCheckpoint& target, const Survey& survey) {
  const auto increments = increments_after(served_.get(), target, survey);
  for (const StoredCheckpoint* link : increments) {
    auto pin = link->pin(*files_);
    auto next = load({link, 1});
    pin = nullptr;
    serve(std::move(next), survey);
  }
  if (!increments.empty()) return;
  auto next = load(CheckpointChain(files_, target.directory).links());
  serve(std::move(next), survey);
}

std::shared_ptr<const ServedVersion> CheckpointWatcher::load(
    std::span<const StoredCheckpoint> links) {
  progress_.done = progress_.total = 0;
  for (const StoredCheckpoint& link : links) {
    const auto failed = load_failures_.find(link.manifest.id);
    if (failed != load_failures_.end()) throw Error(failed->second.error);
    progress_.total += link.info().bytes;
  }
  if (served_ && served_->has_overlays()) fold();
  const Clock::time_point began = Clock::now();
  ChainReader reader(*files_, links);
  std::shared_ptr<const ServedVersion> next;
  const std::optional<Error> failure = failure_of(
      [&] { next = load_version(context_, served_.get(), reader, store_.reads(), progress_); });
  if (!failure) return next;

  const bool is_damage = failure->kind() == ErrorKind::corrupt_checkpoint;
  const StoredCheckpoint& culprit = is_damage ? reader.current_link() : links.back();
  const Error error =
      is_damage
          ? *failure
          : Error(failure->kind(), concat("cannot load ", printable(culprit.directory.string()),
                                          ": ", failure->what()));
  const Clock::time_point now = Clock::now();
  load_failures_.insert_or_assign(culprit.manifest.id,
                                  LoadFailure{error, now + pause_after(now - began)});
  throw Error(error);
}

void CheckpointWatcher::serve(std::shared_ptr<const ServedVersion> next, const Survey& survey) {
  const bool is_first = !served_;
  served_ = std::move(next);
  if (served_->id == survey.checkpoints.back().manifest.id && survey.problem.empty()) {
    state_.behind_since.reset();
    state_.problem.clear();
  }
  store_.switch_to(served_, state_);
  if (is_first) hooks_.ready(*served_);

  const Clock::time_point limit = Clock::now() + kLongestSplitRead;
  while (store_.has_split_reads_of_previous() && Clock::now() < limit) {
    if (!sleep_for(std::chrono::milliseconds(2))) break;
  }
  store_.retire_previous();
  fold();
}

void CheckpointWatcher::fold() {
  const std::shared_ptr<const ServedVersion> plain = served_->folded(store_.reads(), progress_);
  store_.replace(plain);
  auto overlays = std::exchange(served_, plain)->overlays();
  // One at a time, because freeing them all takes milliseconds.
  for (; !overlays.empty(); overlays.pop_back()) pacer_.step();
}

bool CheckpointWatcher::is_news(const std::string& text) {
  return warned_.insert(text).second && !warned_before_.contains(text);
}

void CheckpointWatcher::warn_once(const std::string& text) {
  if (!is_news(text)) return;
  has_warned_ = true;
  context_.warn(served_ ? concat("goes on serving version ", served_->lineage.version, ": ", text)
                        : "waits for a checkpoint that it can serve: " + text);
}

}  // namespace embank
