#include "storage/log_records.h"

#include <bit>
#include <cstring>
#include <utility>

#include "core/spec_json.h"
#include "storage/damage.h"

namespace embank {
namespace {

constexpr std::size_t kWord = sizeof(std::uint64_t);
constexpr std::array<std::byte, kWord> kZeros{};

std::size_t padding(std::size_t bytes) {
  return (kWord - bytes % kWord) % kWord;
}

// A body is the length of its fields, the fields, and then the arrays. Everything is in whole
// words.
class Encoder {
 public:
  explicit Encoder(RecordType type) : body_{type, std::string(kWord, '\0')} {}

  void operator()(std::uint64_t number) {
    body_.fields.append(reinterpret_cast<const char*>(&number), kWord);
  }
  void operator()(double number) { (*this)(std::bit_cast<std::uint64_t>(number)); }
  void operator()(std::uint32_t number) { (*this)(std::uint64_t{number}); }
  void operator()(bool flag) { (*this)(std::uint64_t{flag}); }
  void operator()(const std::string& text) {
    (*this)(text.size());
    body_.fields.append(text).append(padding(text.size()), '\0');
  }
  template <class T>
  void operator()(const Array<T>& array) {
    (*this)(array.size());
    body_.arrays.push_back(std::as_bytes(std::span(array)));
    body_.arrays.push_back(std::span(kZeros).first(padding(array.size_bytes())));
  }
  template <class T>
  void operator()(const std::optional<T>& value) {
    (*this)(value.has_value());
    if (value) (*this)(*value);
  }
  template <class T, class Each>
  void list(const std::vector<T>& items, Each each) {
    (*this)(items.size());
    for (const T& item : items) each(item);
  }

  RecordBody finish() {
    const std::uint64_t size = body_.fields.size();
    std::memcpy(body_.fields.data(), &size, kWord);
    return std::move(body_);
  }

 private:
  RecordBody body_;
};

class Decoder {
 public:
  explicit Decoder(Array<const std::byte> body)
      : body_(std::move(body)), fields_end_(body_.size()) {
    std::uint64_t size = 0;
    (*this)(size);
    expect(size >= kWord && size <= body_.size() && size % kWord == 0,
           "a record has a wrong length");
    next_array_ = fields_end_ = size;
  }

  void operator()(std::uint64_t& number) { std::memcpy(&number, field(kWord), kWord); }
  void operator()(double& number) { number = std::bit_cast<double>(word()); }
  void operator()(std::uint32_t& number) { number = static_cast<std::uint32_t>(word()); }
  void operator()(bool& flag) { flag = word() != 0; }
  void operator()(std::string& text) {
    const std::uint64_t size = word();
    text.assign(reinterpret_cast<const char*>(field(size)), size);
    field(padding(size));
  }
  template <class T>
  void operator()(Array<const T>& array) {
    const std::uint64_t count = word();
    expect(next_array_ <= body_.size() && count <= (body_.size() - next_array_) / sizeof(T),
           "a record is too short");
    array = {};
    if (count > 0) array = {body_.owner(), reinterpret_cast<const T*>(&body_[next_array_]), count};
    next_array_ += array.size_bytes() + padding(array.size_bytes());
  }
  template <class T>
  void operator()(std::optional<T>& value) {
    if (word() != 0) (*this)(value.emplace());
  }
  template <class T, class Each>
  void list(std::vector<T>& items, Each each) {
    for (std::uint64_t left = word(); left > 0; --left) each(items.emplace_back());
  }

 private:
  std::uint64_t word() {
    std::uint64_t number = 0;
    (*this)(number);
    return number;
  }
  const std::byte* field(std::uint64_t bytes) {
    expect(bytes <= fields_end_ - next_field_, "a record is too short");
    return body_.data() + std::exchange(next_field_, next_field_ + bytes);
  }

  Array<const std::byte> body_;
  std::size_t fields_end_;
  std::size_t next_field_ = 0;
  std::size_t next_array_ = 0;
};

// Each of these serves both directions, so that the two cannot drift apart.
template <class Coder, class... Values>
void code(Coder& coder, Values&... values) {
  (coder(values), ...);
}

void code_start(auto& coder, auto& start) {
  code(coder, start.store, start.number, start.epoch, start.version, start.previous_end,
       start.has_changes);
}

// What only some kinds of change have.
struct Details {
  std::uint32_t kind = 0;
  std::string name;
  std::string options;
};

void code_change(auto& coder, auto& logged, auto& details) {
  auto& change = logged.change;
  const auto number = [&](auto& each) { coder(each); };
  code(coder, logged.ticket, details.kind, details.name, details.options, change.id.client,
       change.id.sequence);
  coder.list(change.id.unconfirmed, number);
  code(coder, change.steps, change.min_version);
  coder.list(change.tables, [&](auto& part) {
    code(coder, part.table.name, part.ids, part.values);
    coder.list(part.slots, [&](auto& slot) { code(coder, slot.name, slot.values); });
  });
  coder.list(change.dense, [&](auto& part) {
    code(coder, part.name, part.offset, part.values, part.rows);
    coder.list(part.shape, number);
  });
}

using Steps = std::vector<std::pair<TableId, Step>>;

void code_commit(auto& coder, auto& commit, auto& steps) {
  coder(commit.version);
  coder.list(commit.tickets, [&](auto& ticket) { coder(ticket); });
  coder.list(steps, [&](auto& each) {
    code(coder, each.first, each.second.number, each.second.lr, each.second.ranks);
  });
}

}  // namespace

RecordBody encode(const SegmentStart& start) {
  Encoder encoder(RecordType::start);
  code_start(encoder, start);
  return encoder.finish();
}

SegmentStart decode_start(const Array<const std::byte>& body) {
  Decoder decoder(body);
  SegmentStart start;
  code_start(decoder, start);
  return start;
}

RecordBody encode(const LoggedChange& logged) {
  const Change& change = logged.change;
  Details details{static_cast<std::uint32_t>(change.kind), change.spec.name};
  if (change.kind == ChangeKind::create_table) details.options = to_text(change.spec);
  if (change.kind == ChangeKind::init_dense) details.options = to_text(change.dense_optimizer);
  Encoder encoder(RecordType::change);
  code_change(encoder, logged, std::as_const(details));
  return encoder.finish();
}

LoggedChange decode_change(const Array<const std::byte>& body) {
  Decoder decoder(body);
  LoggedChange logged;
  Details details;
  code_change(decoder, logged, details);
  expect(details.kind <= static_cast<std::uint32_t>(ChangeKind::assign_dense),
         "a change is of an unknown kind");
  Change& change = logged.change;
  change.kind = static_cast<ChangeKind>(details.kind);
  change.spec.name = details.name;
  if (change.kind == ChangeKind::create_table)
    change.spec = parse_spec(details.name, details.options);
  if (change.kind == ChangeKind::init_dense)
    change.dense_optimizer = parse_optimizer(details.options);
  return logged;
}

RecordBody encode(const LoggedCommit& commit) {
  Encoder encoder(RecordType::commit);
  const Steps steps(commit.steps.begin(), commit.steps.end());
  code_commit(encoder, commit, steps);
  return encoder.finish();
}

LoggedCommit decode_commit(const Array<const std::byte>& body) {
  Decoder decoder(body);
  LoggedCommit commit;
  Steps steps;
  code_commit(decoder, commit, steps);
  expect(!commit.tickets.empty(), "a commit names no change");
  commit.steps.insert(steps.begin(), steps.end());
  return commit;
}

RecordBody encode_discard(Ticket ticket) {
  Encoder encoder(RecordType::discard);
  encoder(ticket);
  return encoder.finish();
}

Ticket decode_discard(const Array<const std::byte>& body) {
  Decoder decoder(body);
  Ticket ticket = 0;
  decoder(ticket);
  return ticket;
}

std::size_t commit_bytes_for(const Change& change) {
  return kWord * (5 + 4 * (change.tables.size() + 1));
}

}  // namespace embank
