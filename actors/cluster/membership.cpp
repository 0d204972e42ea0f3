#include "actors/cluster/membership.h"

#include <utility>

#include "actors/recovery/consent.h"

namespace embank {

using Order = Append::Order;

Membership::Membership(const StoreSettings& settings)
    : settings_(settings), members_(settings.cluster.size()) {
  for (NodeNumber node = 0; node < members_.size(); ++node) {
    if (node != settings_.cluster.lead()) others_.push_back(node);
  }
}

void Membership::open_epoch(std::uint64_t epoch, std::uint64_t incarnation,
                            ReplicationBuffer decisions) {
  epoch_ = epoch;
  unreplicated_ = std::move(decisions);
  for (Member& member : members_) member = {.nonce = epoch, .silent_beats = member.silent_beats};
  members_[settings_.node].tickets.open({incarnation, epoch});
}

Append Membership::append_for(const Member& member, const Heartbeat& heartbeat, Order order) {
  return {heartbeat.incarnation, epoch_, ++appends_, heartbeat.serial, member.nonce, order};
}

std::optional<Append> Membership::challenge(NodeNumber node, const Heartbeat& heartbeat) {
  Member& member = members_.at(node);
  member.silent_beats = 0;
  if (heartbeat.incarnation == member.heartbeat.incarnation || heartbeat.nonce == member.nonce)
    return {};
  return append_for(member, heartbeat, Order::answer);
}

bool Membership::accept(NodeNumber node, Heartbeat heartbeat, const Status& lead) {
  Member& member = members_.at(node);
  if (heartbeat.incarnation != member.heartbeat.incarnation) {
    // A new nonce keeps a late heartbeat of an earlier incarnation from passing for a new one.
    member.nonce = mix64(member.nonce);
    member.order = Order::answer;
    member.came_at = lead.version;
    member.voids.clear();
    member.tickets.open({heartbeat.incarnation, epoch_});
  } else if (heartbeat.serial <= member.heartbeat.serial) {
    return false;
  }
  member.heartbeat = std::move(heartbeat);
  member.is_due = true;
  const bool followed = member.order == Order::follow;
  judge(member, lead);
  if (member.order != Order::follow) return true;

  const Heartbeat& now = member.heartbeat;
  member.sent =
      followed && !now.missed_append ? std::max(member.sent, now.stamp.version) : now.stamp.version;
  member.has_fitted = true;
  member.logged = now.logged;
  if (now.logged >= member.came_at || now.logged < member.needs_after)
    member.needs_after = now.logged;
  unreplicated_.drop_through(members_[slowest()].needs_after);
  for (const Ticket ticket : now.expired) {
    if (member.tickets.give_up(ticket)) member.voids.push_back(ticket);
  }
  member.tickets.forget_before(now.oldest_ticket);
  return true;
}

void Membership::judge(Member& member, const Status& lead) const {
  const Heartbeat& heartbeat = member.heartbeat;
  const auto order = [&](Order what, std::string reason = "") {
    member.order = what;
    member.reason = std::move(reason);
  };
  const auto reload = [&] {
    if (heartbeat.reloaded_for != order_id(lead)) return order(Order::reload);
    order(Order::leave, concat("it does not see the lead's checkpoints in ",
                               printable(settings_.storage.checkpoint_dir),
                               ": [checkpoint] dir must be one folder that all nodes share"));
  };
  if (heartbeat.loading) return order(Order::reload);

  const History& history = lead.identity.history;
  const Version version = heartbeat.stamp.version;
  const bool missed_restore =
      history.last_restore() != 0 && history.last_restore() != heartbeat.last_restore;
  const bool foreign = heartbeat.store != 0 && heartbeat.store != lead.identity.store;
  if (foreign && !lead.is_blank && !(missed_restore && version == 0)) {
    return order(Order::leave,
                 concat("it belongs to another store: its identity is ", to_hex(heartbeat.store),
                        ", and the lead's is ", to_hex(lead.identity.store)));
  }
  // If the folders differ, only an empty member reloads, since the lead's may be the wrong one.
  const bool has_other_folder = heartbeat.folder_id != lead.folder_id;
  if (missed_restore || (has_other_folder && version == 0)) return reload();

  // An epoch that the lead does not know is no loss, if nothing changed in it.
  const bool is_on_history = version == 0 || history.contains(heartbeat.stamp) ||
                             history.contains({heartbeat.made_in, version});
  const bool strayed = foreign || version > lead.version || !is_on_history;
  if (!strayed && version >= unreplicated_.start() && !heartbeat.lost_part)
    return order(Order::follow);

  // Without a log, a member that has strayed gets back to the checkpoint just by reloading.
  const bool reload_helps =
      strayed && !settings_.storage.logs_changes() && heartbeat.reloaded_for != order_id(lead);
  // The cluster must not go back for a member that cannot load the lead's checkpoint.
  if (reload_helps || has_other_folder || heartbeat.checkpoint < lead.checkpoint) return reload();
  judge_loss(member, lead, strayed);
}

// With a log, going back takes the consent of the node that has lost something.
void Membership::judge_loss(Member& member, const Status& lead, bool strayed) const {
  const Version version = member.heartbeat.stamp.version;
  member.order = Order::wait;
  member.is_ahead = strayed && !member.has_fitted;
  member.reason = member.is_ahead
                      ? concat("it is at version ", version, ", which the lead has lost")
                  : strayed ? concat("its version ", version, " is of another history")
                            : concat("it has lost what came after version ", version);
  if (member.is_ahead || member.heartbeat.accepts_loss || !lead.has_logged_changes) return;
  member.order = Order::lost;
  member.reason += concat(". Start it with the data_dir that it had. Or, to let the whole cluster ",
                          describe_going_back(lead.checkpoint, lead.version),
                          ", start it once with ", kAcceptLoss);
}

void Membership::beat() {
  for (const NodeNumber node : others_) {
    std::uint32_t& beats = members_[node].silent_beats;
    beats = std::min(beats + 1, kBeatsUntilDown);
  }
}

void Membership::await_files(bool awaited) {
  for (const NodeNumber node : others_) {
    members_[node].owes_files = awaited;
    members_[node].is_due = members_[node].order == Order::follow;
  }
}

bool Membership::claim(const PartTicket& part, std::uint64_t digest) {
  if (part.node >= members_.size()) return false;
  Member& holder = members_[part.node];
  return (part.node == settings_.node || holder.order == Order::follow) &&
         holder.tickets.claim(part, digest);
}

void Membership::release(const PartTicket& part, bool committed) {
  members_[part.node].tickets.release(part.number);
  if (!committed && part.node != settings_.node) members_[part.node].voids.push_back(part.number);
}

void Membership::replicate(std::shared_ptr<const Decision> decision) {
  if (!others_.empty()) unreplicated_.add(std::move(decision));
}

std::optional<Append> Membership::next_append(NodeNumber node, const Status& lead) {
  Member& member = members_[node];
  std::vector<std::shared_ptr<const Decision>> decisions;
  if (member.order == Order::follow && member.sent < lead.logged) {
    // The window is lifted during a checkpoint, which a member with a full disk needs to reach.
    const std::size_t unlogged =
        member.owes_files ? 0 : unreplicated_.count(member.logged, member.sent);
    decisions =
        unreplicated_.between(member.sent, lead.logged, kWindow - std::min(unlogged, kWindow));
  }
  if (!std::exchange(member.is_due, false) && decisions.empty()) return std::nullopt;

  Append append = append_for(member, member.heartbeat, member.order);
  append.order_id = order_id(lead);
  append.reason = member.reason;
  if (member.order != Order::follow) return append;
  if (!belongs(member)) append.identity = lead.identity;
  append.after = member.sent;
  if (!decisions.empty()) member.sent = decisions.back()->version;
  append.decisions = std::move(decisions);
  append.void_after = lead.version;
  append.voids = std::exchange(member.voids, {});
  return append;
}

std::string Membership::problem_of(NodeNumber node) const {
  const Member& member = members_[node];
  const bool is_silent = member.silent_beats >= kBeatsUntilDown;
  if (member.order == Order::lost || (member.order == Order::leave && !is_silent)) {
    return "it is refused, because " + member.reason;
  }
  if (is_silent) return "the lead does not hear from it";
  return member.order == Order::wait ? member.reason : member.heartbeat.failure;
}

bool Membership::has_joined(NodeNumber node) const {
  const Member& member = members_[node];
  return member.order == Order::follow && belongs(member) &&
         member.silent_beats < kBeatsUntilDown && member.heartbeat.failure.empty();
}

bool Membership::is_settled() const {
  return std::ranges::all_of(
      others_, [&](NodeNumber node) { return has_joined(node) || !problem_of(node).empty(); });
}

bool Membership::all_have_fitted() const {
  return std::ranges::all_of(others_, [&](NodeNumber node) { return members_[node].has_fitted; });
}

std::string Membership::absentees() const {
  std::vector<std::string> all;
  for (const NodeNumber node : others_) {
    if (has_joined(node)) continue;
    all.push_back(
        concat(settings_.cluster.describe(node), " is missing: ", status_of(node).problem));
  }
  return join(all, "; ");
}

std::optional<NodeNumber> Membership::straggler() const {
  const auto found = std::ranges::find(others_, Order::wait,
                                       [&](NodeNumber node) { return members_[node].order; });
  return found != others_.end() ? std::optional(*found) : std::nullopt;
}

Version Membership::newest_checkpoint() const {
  Version newest = 0;
  for (const Member& member : members_) newest = std::max(newest, member.heartbeat.checkpoint);
  return newest;
}

NodeNumber Membership::slowest() const {
  return std::ranges::min(others_, {}, [&](NodeNumber node) { return members_[node].needs_after; });
}

NodeStatus Membership::status_of(NodeNumber node) const {
  if (node == settings_.node || has_joined(node)) return {};
  const std::string problem = problem_of(node);
  return problem.empty() ? NodeStatus{NodeStatus::State::waiting, "it has not joined yet"}
                         : NodeStatus{NodeStatus::State::down, problem};
}

}  // namespace embank
