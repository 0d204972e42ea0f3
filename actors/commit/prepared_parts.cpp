#include "actors/commit/prepared_parts.h"

#include "actors/cluster/peer_messages.h"

namespace embank {
namespace {

// A large part gets more time, because not every client renews while the siblings are on their way.
constexpr auto kPartLease = std::chrono::seconds(10);
constexpr auto kLeaseForEachMiB = std::chrono::milliseconds(100);

constexpr std::uint64_t kPartOverhead = 4096;

HeldChange as_held(const Change& change) {
  const auto* const push = change.as<PushGradients>();
  return {payload_bytes(change) + kPartOverhead, push != nullptr ? push->round : std::nullopt};
}

}  // namespace

void PreparedParts::Part::renew_lease() {
  beats_left = (kPartLease + kLeaseForEachMiB * (bytes >> 20)) / kHeartbeat;
}

bool PreparedParts::has_room_for(const Change& change, std::uint64_t limit,
                                 std::uint32_t ranks) const {
  return has_room_among(parts_, bytes_, as_held(change), limit, ranks);
}

PreparedParts::Part& PreparedParts::add(Ticket ticket, const Change& change) {
  Part& part = parts_[ticket];
  part.vote.ticket = ticket;
  static_cast<HeldChange&>(part) = as_held(change);
  part.renew_lease();
  bytes_ += part.bytes;
  return part;
}

void PreparedParts::add_dormant(LoggedChange logged) {
  Part& part = add(logged.ticket, logged.change);
  part.beats_left = 0;
  part.dormant = std::move(logged.change);
}

PreparedParts::Part* PreparedParts::find(Ticket ticket) {
  const auto found = parts_.find(ticket);
  return found != parts_.end() ? &found->second : nullptr;
}

PreparedParts::Part PreparedParts::take(Ticket ticket) {
  Part part = std::move(parts_.extract(ticket).mapped());
  void_.erase(ticket);
  bytes_ -= part.bytes;
  return part;
}

std::vector<Ticket> PreparedParts::unanswered() const {
  std::vector<Ticket> tickets;
  for (const auto& [ticket, part] : parts_) {
    if (part.call) tickets.push_back(ticket);
  }
  return tickets;
}

Ticket PreparedParts::oldest(Ticket last) const {
  const auto own = parts_.lower_bound(first_);
  return own != parts_.end() ? std::min(own->first, last + 1) : last + 1;
}

std::vector<Ticket> PreparedParts::beat() {
  std::vector<Ticket> expired;
  for (auto& [ticket, part] : parts_) {
    if (part.call) continue;
    part.beats_left > 0 ? void(--part.beats_left) : expired.push_back(ticket);
  }
  return expired;
}

void PreparedParts::expire_all() {
  for (auto& each : parts_) {
    if (!each.second.call) each.second.beats_left = 0;
  }
}

void PreparedParts::mark_void(Ticket ticket, Version after) {
  Part* const part = find(ticket);
  if (part == nullptr || part->call) return;
  Version& known = void_.try_emplace(ticket, after).first->second;
  known = std::min(known, after);
}

std::vector<Ticket> PreparedParts::void_at(Version version) const {
  std::vector<Ticket> tickets;
  for (const auto& [ticket, after] : void_) {
    if (after <= version) tickets.push_back(ticket);
  }
  return tickets;
}

}  // namespace embank
