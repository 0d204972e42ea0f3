#include "actors/commit/rewrite_controller.h"

#include "base/assert.h"
#include "core/training/adoption.h"

namespace embank {

bool RewriteController::is_needed_for(const Change& change) const {
  if (change.kind() == ChangeKind::create_table) {
    const Catalog::Entry* const stored = node_.catalog.find(change.as<CreateTable>()->spec.name);
    if (stored == nullptr || !stored->info.spec.follows_trainer) return false;
  } else if (change.kind() != ChangeKind::alter_table &&
             change.kind() != ChangeKind::publish_drafts) {
    return false;
  }
  return !rewrites_for(change).empty();
}

std::vector<Rewrite> RewriteController::rewrites_for(const Change& change) const {
  return rewrites_of(plan_change(0, change, node_.catalog, node_.settings).proposal, node_.catalog);
}

void RewriteController::begin(CallPtr<Change> call, bool has_waited) {
  EMBANK_ASSERT(!is_active());
  call_ = std::move(call);
  has_waited_ = has_waited;
  step_ = Step::quieting;
}

void RewriteController::advance() {
  if (call_) {
    if (const std::optional<Error> reason = node_.stop_reason()) {
      submit({.refusal = reason});
    } else if (const std::string absent = membership_.absentees(); !absent.empty()) {
      submit({.unrecorded = Error(ErrorKind::busy, absent)});
    }
  }
  if (step_ == Step::quieting && !pipeline_.has_unproposed()) ask_for_votes({});
  if (step_ == Step::voting) count_votes();
  // The members keep their room until they are sent the decision, which waits for the log.
  if (step_ == Step::committing && pipeline_.is_quiet()) {
    shards_.discard_rewrites();
    step_ = Step::none;
    if (std::exchange(request_, std::nullopt)) tell_members();
  }
}

// Without this, two jobs with different optimizers would wipe each other's slots at every step.
std::optional<Error> RewriteController::conflict_with_trainer(const Rewrite& rewrite) const {
  const auto* const alter = call_->request.as<AlterTable>();
  if (alter == nullptr || !adoption_of(*alter)) return std::nullopt;
  const Optimizer& was = rewrite.from.spec.optimizer;
  const Optimizer& wanted = rewrite.to.spec.optimizer;
  if (!rewrite.restarts_slots && serves(wanted, was)) return std::nullopt;
  const Writers::Writer* const trainer =
      pipeline_.writers().trainer_of_other_job(rewrite.from.id, call_->author);
  if (trainer == nullptr) return std::nullopt;
  return Error(ErrorKind::conflict,
               concat("table ", quote(alter->name), ": another job",
                      trainer->address.empty() ? "" : ", at " + trainer->address + ",",
                      " is training it with the optimizer ", to_text(was),
                      ", so it cannot start over with this job's ", to_text(wanted),
                      ". Close that job's store, give this job a table of another name, or state ",
                      "one optimizer= for both"));
}

void RewriteController::ask_for_votes(std::vector<MovedRows> moved) {
  std::vector<Rewrite> rewrites = rewrites_for(call_->request);
  // A change that was in flight may have dropped the table.
  if (rewrites.empty()) return submit({});
  if (std::optional<Error> conflict = conflict_with_trainer(rewrites.front()))
    return submit({.refusal = std::move(conflict)});
  step_ = Step::voting;
  votes_.clear();
  times_asked_.clear();
  request_ = {++requests_, node_.version(), true, commit_request_of(call_->request), moved};
  shards_.prepare(RewriteOrder{participant_.new_ticket(), std::move(rewrites), std::move(moved)});
  tell_members();
}

void RewriteController::count_votes() {
  if (const std::optional<RewriteVote>& own = shards_.rewrite_vote())
    votes_.try_emplace(node_.settings.node, *own);
  if (votes_.size() < node_.settings.cluster.size()) return;

  EMBANK_ASSERT(request_.value().version == node_.version());
  std::vector<MovedRows> leaving;
  for (const auto& [node, vote] : votes_) {
    if (const std::optional<Error>& refusal = vote.refusal) {
      const bool names_node =
          refusal->kind() != ErrorKind::invalid_argument && !node_.settings.cluster.is_single();
      return submit({.refusal = names_node ? Error(refusal->kind(),
                                                   concat(node_.settings.cluster.describe(node),
                                                          ": ", refusal->what()))
                                           : refusal});
    }
    leaving.insert(leaving.end(), vote.leaving.begin(), vote.leaving.end());
  }
  std::vector<MovedRows>& moved = request_.value().moved;
  if (leaving.empty() || !moved.empty())
    return submit({.moved = std::move(moved), .is_voted = true});
  if (payload_bytes(leaving) > kMostMovedBytes) {
    return submit({.refusal = too_much_would_move(rewrites_for(call_->request).front().to.spec)});
  }
  ask_for_votes(std::move(leaving));
}

void RewriteController::submit(CommitPipeline::Findings findings) {
  step_ = Step::committing;
  votes_.clear();
  pipeline_.submit(std::exchange(call_, nullptr), std::move(findings));
}

void RewriteController::tell_members() {
  for (const NodeNumber node : membership_.others()) membership_[node].is_due = true;
}

void RewriteController::inform(NodeNumber node, Append& append) {
  if (!request_) return;
  const bool is_owed = step_ == Step::voting && !votes_.contains(node);
  const bool is_whole =
      is_owed && (request_->moved.empty() || times_asked_[node]++ % kMessagesPerRepeat == 0);
  append.rewrite = is_whole ? *request_ : RewriteRequest{request_->id, request_->version, is_owed};
}

void RewriteController::take_vote(NodeNumber node, const MemberVote& vote) {
  // A member that has not heard of this epoch may vote on a request of an earlier one.
  if (step_ == Step::voting && vote.request == request_.value().id && membership_.has_joined(node))
    votes_.try_emplace(node, vote.vote);
}

void RewriteController::on_restart_of(NodeNumber member) {
  votes_.erase(member);
}

void RewriteController::tick(Clock::time_point now) {
  if (!call_ || (now < call_->deadline && !call_->abandoned())) return;
  const ErrorKind kind =
      has_waited_ ? kind_of_postponement(call_->request) : ErrorKind::unavailable;
  submit({.unrecorded = Error(kind,
                              "the shards did not finish checking their rows in time, so the table "
                              "is as it was: use a longer timeout")});
}

}  // namespace embank
