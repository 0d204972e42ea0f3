#pragma once

#include <algorithm>
#include <set>

#include "base/checksum.h"
#include "core/requests/requests.h"
#include "core/specs/spec_json.h"

namespace embank {

// Ties a ticket to one incarnation of its node, one epoch of the lead, and one change with these
// very tables. A client can then neither make one up nor use one that is out of date.
class Sealer {
 public:
  Sealer(std::uint64_t incarnation, std::uint64_t epoch)
      : secret_(derive_key(incarnation, epoch)) {}

  // Hashes a change's id, kind and tables, which are the same in its parts and its commit request.
  static std::uint64_t digest(const Change& change) {
    std::uint64_t bits = derive_key(change.id.client, change.id.sequence);
    bits = derive_key(bits, static_cast<std::uint64_t>(change.kind()));
    if (const auto* const init = change.as<InitDense>()) bits ^= hash_of(to_text(init->optimizer));
    std::vector<TableId> tables;
    tables.reserve(change.tables().size());
    for (const TablePart& part : change.tables()) {
      tables.push_back(part.table.id != 0 ? part.table.id : hash_of(part.table.name));
    }
    std::ranges::sort(tables);
    tables.erase(std::unique(tables.begin(), tables.end()), tables.end());
    for (const TableId table : tables) bits = mix64(bits ^ table);
    return bits;
  }

  // Adds this node's dense parameters, on which its part and the commit request must agree too.
  static std::uint64_t with_dense(std::uint64_t digest, const Change& change,
                                  const ClusterMap& cluster, NodeNumber node) {
    if (change.kind() == ChangeKind::push) return change.dense().empty() ? digest : mix64(digest);
    for (const DensePart& tensor : change.dense()) {
      const bool goes_on = change.portion != Portion::commit_request && tensor.offset > 0;
      if (goes_on || cluster.holder_of_dense(tensor.name) != node) continue;
      digest += hash_of(concat(tensor.name, format_shape(tensor.shape)));
    }
    return digest;
  }

  std::uint64_t seal(Ticket number, std::uint64_t digest) const {
    return derive_key(derive_key(secret_, number), digest) ^ secret_;
  }

 private:
  static std::uint64_t hash_of(const std::string& text) { return checksum(bytes_of(text)); }

  std::uint64_t secret_;
};

// The lead's record of one node's tickets. Each is used at most once, and never after the node has
// been told that it may free the part.
class TicketBook {
 public:
  // Begins an incarnation. Earlier tickets can no longer be claimed, but claimed ones stay in use.
  void open(Sealer sealer) {
    sealer_ = sealer;
    closed_.clear();
    oldest_ = 0;
  }

  // False if the ticket is forged, out of date or used. Otherwise it is in use until release().
  bool claim(const PartTicket& ticket, std::uint64_t digest) {
    if (!sealer_ || ticket.seal != sealer_->seal(ticket.number, digest) ||
        ticket.number < oldest_ || !closed_.insert(ticket.number).second) {
      return false;
    }
    in_use_.insert(ticket.number);
    return true;
  }
  void release(Ticket number) { in_use_.erase(number); }

  // Lets the node free the part. False if the ticket is in use.
  bool give_up(Ticket number) {
    if (in_use_.contains(number)) return false;
    closed_.insert(number);
    return true;
  }

  // The node holds no part with a lower number.
  void forget_before(Ticket oldest) {
    oldest_ = std::max(oldest_, oldest);
    closed_.erase(closed_.begin(), closed_.lower_bound(oldest_));
  }

 private:
  std::optional<Sealer> sealer_;
  Ticket oldest_ = 0;
  std::set<Ticket> closed_;  // Claimed or given up, and so never to be claimed again.
  std::set<Ticket> in_use_;
};

}  // namespace embank
