// Converts between the plain requests of core/ and Cap'n Proto, for both ends of a connection.
#pragma once

#include "core/requests/requests.h"
#include "schemas/embank.capnp.h"
#include "schemas/message_buffers.h"

namespace embank::wire {

// The functions that write refer to a large array instead of copying it: keep it alive until the
// message is sent. is_lent says whether a result has such an array.
bool is_lent(const ReadResult& result);
// A smaller matrix is referred to as well, if its `position` in a list of tables is low enough.
// With this one, it is copied.
inline constexpr unsigned kUnlisted = ~0U;

capnp::Text::Reader text(const std::string& value);
void write(capnp::List<capnp::Text>::Builder to, const std::vector<std::string>& texts);
void write(schema::Status::Builder to, Stamp stamp, const std::optional<Error>& error = {});
void write(schema::Settings::Builder to, const StoreSettings& settings);
void write(schema::TableInfo::Builder to, const TableInfo& table);
void write(schema::Publication::Builder to, const Publication& publication);
void write(schema::ChangeId::Builder to, const ChangeId& id);
void write(schema::WhichCheckpoint::Builder to, const WhichCheckpoint& which);
void write(schema::SavedTable::Builder to, const SavedTable& table);
void write(schema::CheckpointInfo::Builder to, const CheckpointInfo& info);
void write(schema::Author::Builder to, const Author& author);
void write(schema::Round::Builder to, const Round& round);
void write(schema::RestoreOptions::Builder to, const RestoreOptions& options);
void write(schema::TableActivity::Builder to, const TableActivity& activity);
void write(schema::Storage::Builder to, const StorageStatus& storage);
void write(schema::Memory::Builder to, const MemoryStatus& memory);
void write(schema::Follower::Builder to, const FollowerStatus& follower);
void write(schema::Ticket::Builder to, const PartTicket& ticket);
void write(schema::NodeStatus::Builder to, const NodeStatus& node);
void write(schema::Routing::Builder to, const Change& change);
void write(schema::StepOptions::Builder to, const StepOptions& step);
void write(schema::TablePart::Builder to, const TablePart& part, unsigned position = kUnlisted);
void write(schema::TablePart::Builder to, const ReadPart& part);
void write(schema::DensePart::Builder to, const DensePart& part);
void write(schema::Rows::Builder to, const Rows& rows, unsigned position = kUnlisted);
void write(schema::Rows::Builder to, const ReadResult& result, unsigned position = kUnlisted);

// These write the values or rows as 16-bit numbers, and return the array to keep alive.
using Halves = Array<const std::uint16_t>;
Halves write_narrow(schema::TablePart::Builder to, TablePart part, DType type);
Halves write_narrow(schema::Rows::Builder to, ReadResult result, DType type);

template <class List, class Items>
void write_all(List to, const Items& items) {
  for (unsigned i = 0; i < to.size(); ++i) {
    if constexpr (requires { write(to[i], items[i], i); }) {
      write(to[i], items[i], i);
    } else {
      write(to[i], items[i]);
    }
  }
}

// The schema uses -1 for a count that is absent.
std::int64_t or_minus_one(std::optional<std::uint64_t> count);
std::optional<std::uint64_t> unless_negative(std::int64_t count);

// The arrays that are read share the buffer of their message, one of `buffers`. These throw Error
// for sizes that make no sense, and kj::Exception for a malformed message.
std::string read(capnp::Text::Reader from);
// Throws the error that the status holds, if any.
Stamp read(schema::Status::Reader from);
StoreSettings read(schema::Settings::Reader from);
TableInfo read(schema::TableInfo::Reader from);
Publication read(schema::Publication::Reader from);
ChangeId read(schema::ChangeId::Reader from);
WhichCheckpoint read(schema::WhichCheckpoint::Reader from);
SavedTable read(schema::SavedTable::Reader from);
CheckpointInfo read(schema::CheckpointInfo::Reader from);
Author read(schema::Author::Reader from);
Round read(schema::Round::Reader from);
RestoreOptions read(schema::RestoreOptions::Reader from);
TableActivity read(schema::TableActivity::Reader from);
StorageStatus read(schema::Storage::Reader from);
MemoryStatus read(schema::Memory::Reader from);
FollowerStatus read(schema::Follower::Reader from);
DType read(schema::NumberType from);
PartTicket read(schema::Ticket::Reader from);
NodeStatus read(schema::NodeStatus::Reader from);
void read(schema::Routing::Reader from, Change& change);
StepOptions read(schema::StepOptions::Reader from);
TablePart read(schema::TablePart::Reader from, const MessageBuffers& buffers);
DensePart read(schema::DensePart::Reader from, const MessageBuffers& buffers);
ReadResult read(schema::Rows::Reader from, const MessageBuffers& buffers);

// Throws if a list is longer than any real one. Empty elements take no room in a message.
void check_list_size(std::size_t size);

template <class List, class... Buffers>
auto read_all(List from, const Buffers&... buffers) {
  check_list_size(from.size());
  std::vector<decltype(read(from[0], buffers...))> items;
  items.reserve(from.size());
  for (const auto item : from) items.push_back(read(item, buffers...));
  return items;
}

}  // namespace embank::wire
