#include "node/rpc/gathered.h"

#include "base/pages.h"
#include "core/model/errors.h"
#include "core/specs/spec_rules.h"
#include "schemas/wire.h"

namespace embank {
namespace {

template <class T>
void append(std::vector<T>& to, std::vector<T> more) {
  wire::check_list_size(to.size() + more.size());
  to.insert(to.end(), std::make_move_iterator(more.begin()), std::make_move_iterator(more.end()));
}

// Refuses a change up front if the process could not hold it. Running out of memory in the middle
// of a message would close the connection instead.
void check_address_space(std::uint64_t bytes) {
  try {
    // The buffers of messages are rounded up. Pages that are never written take no memory.
    const Pages probe(bytes + bytes / 4);
  } catch (const std::bad_alloc&) {
    throw Error(ErrorKind::out_of_capacity,
                concat("the node has no memory for a change of ", format_bytes(bytes),
                       ": send smaller ones, or raise the limit of its process"));
  }
}

}  // namespace

void SplitChange::begin(std::uint64_t declared_bytes, const StoreSettings& settings) {
  open_.reset();
  check_push_size(declared_bytes, settings);
  check_address_space(declared_bytes);
  constexpr std::uint64_t kRoomForLists = std::uint64_t{256} << 20;
  open_ = {declared_bytes, declared_bytes + std::min(~declared_bytes, kRoomForLists)};
}

void SplitChange::add(ClientConnection& connection, const std::function<MessageParts()>& read) {
  if (!open_) throw invalid_argument("no split change is open: call beginSplit first");
  Open open = std::move(*open_);
  open_.reset();
  MessageParts more = read();
  const std::uint64_t payload = payload_bytes(more.tables, more.dense);
  const std::uint64_t held = held_bytes(more.tables, more.dense, connection.last_message_bytes());
  if (payload > open.missing_bytes || held > open.room) {
    throw invalid_argument("the split change has more bytes than beginSplit declared");
  }
  // A larger message has waited for its room already.
  if (held > 2 * connection.last_message_bytes() + FlightBudget::kAllowance ||
      connection.last_message_bytes() <= PooledMessageStream::kAheadBytes) {
    connection.caller()->check_room(held);
  }
  open.missing_bytes -= payload;
  open.room -= held;
  open.whole.message_bytes += connection.last_message_bytes();
  open.charges.push_back(connection.caller()->charge(held, Caller::Use::gathered));
  append(open.whole.parts.tables, std::move(more.tables));
  append(open.whole.parts.dense, std::move(more.dense));
  open_ = std::move(open);
}

SplitChange::Whole SplitChange::finish(ClientConnection& connection,
                                       const std::function<MessageParts()>& read) {
  add(connection, read);
  Open open = std::exchange(open_, std::nullopt).value();
  if (open.missing_bytes > 0) {
    throw invalid_argument("the split change lacks ", open.missing_bytes,
                           " of the bytes that beginSplit declared");
  }
  return std::move(open.whole);
}

void GatheredExtra::add(ClientConnection& connection, const std::string& name,
                        std::span<const std::byte> bytes, const StoreSettings& settings) {
  constexpr std::uint64_t kBytesForName = 256;
  GatheredExtra all = std::exchange(*this, {});
  check_name("part of extra", name);
  const bool is_new = !all.parts_.contains(name);
  wire::check_list_size(all.parts_.size() + is_new);
  all.bytes_ += (is_new ? name.size() : 0) + bytes.size();
  check_push_size(all.bytes_, settings);
  if (connection.last_message_bytes() <= PooledMessageStream::kAheadBytes)
    connection.caller()->check_room(bytes.size());
  std::vector<std::byte>& part = all.parts_[name];
  part.insert(part.end(), bytes.begin(), bytes.end());
  all.charge_ = connection.caller()->charge(all.bytes_ + kBytesForName * all.parts_.size(),
                                            Caller::Use::gathered);
  *this = std::move(all);
}

Extra GatheredExtra::take() {
  GatheredExtra all = std::exchange(*this, {});
  Extra extra;
  for (auto& [name, bytes] : all.parts_) {
    const auto kept = std::make_shared<std::vector<std::byte>>(std::move(bytes));
    extra[name] = {kept, kept->data(), kept->size()};
  }
  return extra;
}

}  // namespace embank
