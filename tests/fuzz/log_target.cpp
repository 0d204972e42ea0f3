// The log, replayed by a node that is alone, by a cluster's lead, or by a member.
#include "tests/fuzz/mutations.h"
#include "tests/fuzz/workloads.h"
#include "tests/support/commit_record.h"

namespace embank::fuzz {
namespace {

enum Replayer : std::uint8_t { alone, lead, member, replayers };

void run_log(std::string_view input) {
  const Archive archive = Archive::unpack(input);
  const int replayer = archive.variant % 4 % replayers;
  open_and_use(archive,
               replayer == alone ? durable_settings() : sample_cluster_settings(replayer - lead));
}

struct Segment {
  // Throws if it does not begin like one.
  static Segment read(const std::string& bytes) {
    const auto files = Archive{0, {{"/segment", bytes}}}.in_memory();
    SegmentReader reader(*files, "/segment");
    Segment segment{reader.start()};
    while (const auto record = reader.next()) {
      const auto* const body = reinterpret_cast<const char*>(record->body.data());
      segment.records.push_back({record->type, std::string(body, body + record->body.size())});
    }
    return segment;
  }

  std::string sealed() const {
    testing::MemoryFiles files;
    SegmentWriter writer(LogFolder(files, "/"), start, false);
    for (const RecordBody& record : records) writer.append(record, 0);
    return files.content(files.all_files().at(0)).substr(0, writer.end());
  }

  SegmentStart start;
  std::vector<RecordBody> records;  // Their `fields` have their arrays too.
};

void add_second_segment(Archive& store) {
  const auto files = store.in_memory();
  ThreadlessNode node(files, durable_settings());
  use_store(node);
  store = Archive::of(*files);
}

std::vector<std::string> log_seeds(const Path& repository) {
  std::vector<Archive> stores = sample_stores(Saved::in_log);
  add_second_segment(stores.back());
  for (const Replayer replayer : {lead, member}) {
    Archive& node = stores.emplace_back(
        Archive::of_real_folder(repository / "tests/python/samples/format-1-cluster"));
    node.variant = replayer;
    std::erase_if(node.files, [&](const auto& file) {
      return file.first.starts_with(replayer == lead ? "/b/" : "/a/");
    });
  }
  std::vector<std::string> seeds;
  for (Archive& store : stores) {
    for (auto& [path, bytes] : store.files) {
      if (path.ends_with(".log")) bytes = Segment::read(bytes).sealed();  // Without its spare room.
    }
    seeds.push_back(store.pack());
    store.variant += 32 * (1 + seeds.size() / 2 % 2);
    seeds.push_back(store.pack());
  }
  return seeds;
}

// The options of a change, with their length and padding. False if it has none.
bool mutate_options(std::string& fields, Dice& dice) {
  constexpr std::size_t kWord = sizeof(std::uint64_t);
  const std::size_t at = fields.find("{\"");
  if (at == std::string::npos || at < kWord) return false;
  std::string text = fields.substr(at, word_at(fields, at - kWord));
  const std::size_t old_size = (text.size() + kWord - 1) / kWord * kWord;
  mutate_json_text(text, dice);
  const std::string padding((kWord - text.size() % kWord) % kWord, '\0');
  fields.replace(at - kWord, kWord + old_size, word_bytes(text.size()) + text + padding);
  return true;
}

void mutate_record(RecordBody& record, Dice& dice) {
  constexpr std::size_t kWord = sizeof(std::uint64_t);
  std::string& body = record.fields;
  if (body.size() < kWord || dice.one_in(6)) return mutate_words(body, dice);
  std::string fields = body.substr(kWord, word_at(body, 0) - kWord);
  const std::string arrays = body.substr(kWord + fields.size());
  if (dice.one_in(2) || !mutate_options(fields, dice)) mutate_words(fields, dice);
  body = word_bytes(kWord + fields.size()) + fields + arrays;
}

// Makes a round of it, with changes from anywhere in the segment.
void add_to_commit(Segment& segment, std::vector<RecordBody>::iterator from, Dice& dice) {
  const auto commit = std::find_if(from, segment.records.end(), [](const RecordBody& record) {
    return record.type == RecordType::commit || record.type == RecordType::decision;
  });
  if (commit == segment.records.end()) return;
  const auto body_of = [](const RecordBody& record) {
    return Array<const std::byte>::copy_of(bytes_of(record.fields));
  };
  constexpr Ticket kUnused = 1000;
  const Ticket ticket = kUnused + dice.below(kUnused);
  RecordBody change = dice.one_in(2) ? *from : dice.pick(segment.records);
  if (change.type != RecordType::change) return;
  change.fields.replace(sizeof(std::uint64_t), sizeof ticket, word_bytes(ticket));
  if (commit->type == RecordType::commit) {
    Decision round = decode_commit(body_of(*commit));
    round.parts.insert(dice.one_in(2) ? round.parts.begin() : round.parts.end(),
                       PartTicket{0, ticket});
    *commit = testing::encode_commit(round);
  } else {
    Decision decision = decode_decision(body_of(*commit));
    if (dice.one_in(2)) decision.parts.clear();
    decision.parts.push_back({segment.start.node_rank.node, ticket});
    *commit = encode(decision);
  }
  segment.records.insert(commit, change);
}

void mutate_segment(Segment& segment, Dice& dice) {
  std::vector<RecordBody>& records = segment.records;
  if (records.empty() || dice.one_in(20)) {
    std::string start = encode(segment.start).fields;
    mutate_words(start, dice);
    segment.start = decode_start(Array<const std::byte>::borrow(bytes_of(start)));
    return;
  }
  const auto record = records.begin() + static_cast<std::ptrdiff_t>(dice.below(records.size()));
  switch (dice.below(20)) {
    case 0:
      return void(records.erase(record, dice.one_in(2) ? record + 1 : records.end()));
    case 1:
      return void(records.insert(record, RecordBody(dice.pick(records))));
    case 2:
      return std::swap(*record, dice.pick(records));
    case 3:
      record->type = static_cast<RecordType>(dice.below(9));
      return;
    case 4:
      return void(records.insert(record, encode_abort({dice.below(3), dice.below(9), {1}})));
    case 5:
    case 6:
    case 7:
      return add_to_commit(segment, record, dice);
    default:
      mutate_record(*record, dice);
  }
}

void mutate_log(std::string& input, Dice& dice) {
  Archive archive = Archive::unpack(input);
  std::vector<std::string*> segments;
  for (auto& [path, bytes] : archive.files) {
    if (path.ends_with(".log")) segments.push_back(&bytes);
  }
  if (segments.empty() || dice.one_in(20)) {
    archive.mutate_layout(dice);
  } else {
    std::string& bytes = *dice.pick(segments);
    const auto mutate_and_seal = [&] {
      Segment segment = Segment::read(bytes);
      mutate_segment(segment, dice);
      bytes = segment.sealed();
    };
    if (dice.one_in(20) || failure_of(mutate_and_seal)) mutate_bytes(bytes);
  }
  input = archive.pack();
}

}  // namespace

const Target kLogTarget{"log", run_log, log_seeds, mutate_log};

}  // namespace embank::fuzz
