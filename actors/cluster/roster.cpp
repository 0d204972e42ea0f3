#include "actors/cluster/roster.h"

#include <utility>

#include "actors/durability/consent.h"
#include "base/text.h"

namespace embank {

using Order = Feed::Order;

Roster::Roster(const StoreSettings& settings)
    : settings_(settings), members_(settings.seat().nodes) {
  for (NodeNumber node = 0; node < members_.size(); ++node) {
    if (node != kLeadNode) others_.push_back(node);
  }
}

void Roster::open_epoch(std::uint64_t epoch, Backlog backlog) {
  epoch_ = epoch;
  backlog_ = std::move(backlog);
  for (Member& member : members_) member = {.nonce = epoch, .silent_beats = member.silent_beats};
}

Feed Roster::feed_to(const Member& member, const Report& report, Order order) {
  return {report.incarnation, epoch_, ++feeds_, report.serial, member.nonce, order};
}

std::optional<Feed> Roster::challenge(NodeNumber node, const Report& report) {
  Member& member = members_.at(node);
  member.silent_beats = 0;
  if (report.incarnation == member.report.incarnation || report.nonce == member.nonce) return {};
  return feed_to(member, report, Order::answer);
}

bool Roster::accept(NodeNumber node, Report report, const Standing& lead) {
  Member& member = members_.at(node);
  if (report.incarnation != member.report.incarnation) {
    // So that a late report of an earlier incarnation cannot pass for a new one.
    member.nonce = mix64(member.nonce);
    member.order = Order::answer;
    member.came_at = lead.version;
    member.voids.clear();
    member.tickets.open({report.incarnation, epoch_});
  } else if (report.serial <= member.report.serial) {
    return false;
  }
  member.report = std::move(report);
  member.is_due = true;
  const bool followed = member.order == Order::follow;
  judge(member, lead);
  if (member.order != Order::follow) return true;

  const Report& now = member.report;
  member.sent =
      followed && !now.missed_feed ? std::max(member.sent, now.stamp.version) : now.stamp.version;
  member.has_fitted = true;
  member.logged = now.logged;
  if (now.logged >= member.came_at || now.logged < member.needs_after)
    member.needs_after = now.logged;
  backlog_.drop_through(members_[slowest()].needs_after);
  for (const Ticket ticket : now.expired) {
    if (member.tickets.give_up(ticket)) member.voids.push_back(ticket);
  }
  member.tickets.forget_before(now.oldest_ticket);
  return true;
}

void Roster::judge(Member& member, const Standing& lead) const {
  const Report& report = member.report;
  const auto order = [&](Order what, std::string reason = "") {
    member.order = what;
    member.reason = std::move(reason);
  };
  const auto reload = [&] {
    if (report.reloaded_for != order_id(lead)) return order(Order::reload);
    order(Order::leave, concat("it does not see the lead's checkpoints in ",
                               printable(settings_.storage.checkpoint_dir),
                               ": [checkpoint] dir must be one folder that all nodes share"));
  };
  if (report.loading) return order(Order::reload);

  const History& history = lead.belonging.history;
  const Version version = report.stamp.version;
  const bool missed_restore =
      history.last_restore() != 0 && history.last_restore() != report.last_restore;
  const bool foreign = report.store != 0 && report.store != lead.belonging.store;
  if (foreign && !lead.is_blank && !(missed_restore && version == 0)) {
    return order(Order::leave,
                 concat("it belongs to another store: its identity is ", to_hex(report.store),
                        ", and the lead's is ", to_hex(lead.belonging.store)));
  }
  // One that has changes may have the right folder, and the lead the wrong one.
  const bool has_other_folder = report.folder_id != lead.folder_id;
  if (missed_restore || (has_other_folder && version == 0)) return reload();

  // An epoch that the lead does not know is no loss, if nothing changed in it.
  const bool is_on_history =
      version == 0 || history.contains(report.stamp) || history.contains({report.made_in, version});
  const bool strayed = foreign || version > lead.version || !is_on_history;
  if (!strayed && version >= backlog_.start() && !report.lost_part) return order(Order::follow);

  // With no log, a reload alone takes it back to the checkpoint.
  const bool reload_helps =
      strayed && !settings_.storage.logs_changes() && report.reloaded_for != order_id(lead);
  // The cluster must not go back for one that cannot follow it there.
  if (reload_helps || has_other_folder || report.checkpoint < lead.checkpoint) return reload();
  judge_loss(member, lead, strayed);
}

// With a log, going back takes the consent of the node that has lost something.
void Roster::judge_loss(Member& member, const Standing& lead, bool strayed) const {
  const Version version = member.report.stamp.version;
  member.order = Order::wait;
  member.is_ahead = strayed && !member.has_fitted;
  member.reason = member.is_ahead
                      ? concat("it is at version ", version, ", which the lead has lost")
                  : strayed ? concat("its version ", version, " is of another history")
                            : concat("it has lost what came after version ", version);
  if (member.is_ahead || member.report.accepts_loss || !lead.has_logged_changes) return;
  member.order = Order::lost;
  member.reason += concat(". Start it with the data_dir that it had. Or, to let the whole cluster ",
                          describe_going_back(lead.checkpoint, lead.version),
                          ", start it once with ", kAcceptLoss);
}

void Roster::beat() {
  for (const NodeNumber node : others_) {
    std::uint32_t& beats = members_[node].silent_beats;
    beats = std::min(beats + 1, kBeatsUntilDown);
  }
}

void Roster::lose(NodeNumber node) {
  members_.at(node).silent_beats = kBeatsUntilDown;
}

void Roster::make_all_due() {
  for (Member& member : members_) member.is_due = member.order == Order::follow;
}

std::optional<Feed> Roster::next_feed(NodeNumber node, const Standing& lead) {
  Member& member = members_[node];
  std::vector<std::shared_ptr<const Decision>> decisions;
  if (member.order == Order::follow && member.sent < lead.logged) {
    // One whose disk is full must still reach the marker, for the checkpoint is what frees it.
    const std::size_t unlogged = member.owes_share ? 0 : backlog_.count(member.logged, member.sent);
    decisions = backlog_.between(member.sent, lead.logged, kWindow - std::min(unlogged, kWindow));
  }
  if (!std::exchange(member.is_due, false) && decisions.empty()) return std::nullopt;

  Feed feed = feed_to(member, member.report, member.order);
  feed.order_id = order_id(lead);
  feed.reason = member.reason;
  if (member.order != Order::follow) return feed;
  if (!belongs(member)) feed.belonging = lead.belonging;
  feed.after = member.sent;
  if (!decisions.empty()) member.sent = decisions.back()->version;
  feed.decisions = std::move(decisions);
  feed.void_after = lead.version;
  feed.voids = std::exchange(member.voids, {});
  return feed;
}

std::string Roster::problem_of(NodeNumber node) const {
  const Member& member = members_[node];
  const bool is_silent = member.silent_beats >= kBeatsUntilDown;
  if (member.order == Order::lost || (member.order == Order::leave && !is_silent)) {
    return "it is refused, because " + member.reason;
  }
  if (is_silent) return "the lead does not hear from it";
  return member.order == Order::wait ? member.reason : member.report.failure;
}

bool Roster::has_joined(NodeNumber node) const {
  const Member& member = members_[node];
  return member.order == Order::follow && belongs(member) &&
         member.silent_beats < kBeatsUntilDown && member.report.failure.empty();
}

bool Roster::is_settled() const {
  return std::ranges::all_of(
      others_, [&](NodeNumber node) { return has_joined(node) || !problem_of(node).empty(); });
}

bool Roster::all_have_fitted() const {
  return std::ranges::all_of(others_, [&](NodeNumber node) { return members_[node].has_fitted; });
}

std::string Roster::absentees() const {
  std::vector<std::string> all;
  for (const NodeNumber node : others_) {
    if (has_joined(node)) continue;
    const std::string problem = problem_of(node);
    all.push_back(concat(settings_.describe_node(node),
                         " is missing: ", problem.empty() ? "it has not joined yet" : problem));
  }
  return join(all, "; ");
}

std::optional<NodeNumber> Roster::straggler() const {
  const auto found = std::ranges::find(others_, Order::wait,
                                       [&](NodeNumber node) { return members_[node].order; });
  return found != others_.end() ? std::optional(*found) : std::nullopt;
}

Version Roster::newest_checkpoint() const {
  Version newest = 0;
  for (const Member& member : members_) newest = std::max(newest, member.report.checkpoint);
  return newest;
}

NodeNumber Roster::slowest() const {
  return std::ranges::min(others_, {}, [&](NodeNumber node) { return members_[node].needs_after; });
}

}  // namespace embank
