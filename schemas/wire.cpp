#include "schemas/wire.h"

#include <capnp/orphan.h>

#include <utility>

#include "core/kernels/row_kernels.h"
#include "core/model/errors.h"
#include "core/specs/spec_json.h"

namespace embank::wire {
namespace {

// Smaller arrays are copied: each that is referred to takes one of a message's 512 segments.
constexpr std::size_t kSmallestLentBytes = std::size_t{128} << 10;
// A message has at most 256 large arrays. That leaves segments for this many smaller matrices, and
// for the builder's own.
constexpr unsigned kMostSmallLent = 200;
constexpr std::size_t kSmallestLentMatrix = std::size_t{6} << 10;

template <class Builder, class T>
capnp::Orphan<capnp::Data> blob(Builder in, const Array<T>& array,
                                std::size_t least_lent = kSmallestLentBytes) {
  const capnp::Data::Reader bytes(reinterpret_cast<const kj::byte*>(array.data()),
                                  array.size_bytes());
  const auto orphanage = capnp::Orphanage::getForMessageContaining(in);
  const bool whole_words =
      (reinterpret_cast<std::uintptr_t>(bytes.begin()) | bytes.size()) % sizeof(capnp::word) == 0;
  if (bytes.size() >= least_lent && whole_words) {
    return orphanage.referenceExternalData(bytes);
  }
  return bytes.size() == 0 ? orphanage.template newOrphan<capnp::Data>(0)
                           : orphanage.newOrphanCopy(bytes);
}

template <class Builder, class T>
capnp::Orphan<capnp::Data> matrix(Builder in, const Array<T>& array, unsigned position) {
  return blob(in, array, position < kMostSmallLent ? kSmallestLentMatrix : kSmallestLentBytes);
}

// `owner` names the table or parameter, for an error.
template <class T>
Array<T> view(capnp::Data::Reader bytes, const MessageBuffers& buffers, std::string_view owner,
              const char* field) {
  if (bytes.size() == 0) return {};
  if (bytes.size() % sizeof(T) != 0) {
    throw invalid_argument(quote(owner), ": ", field, " has ", bytes.size(),
                           " bytes, which is not a multiple of ", sizeof(T));
  }
  const Array<std::byte>& buffer = buffer_of(bytes.begin(), buffers);
  const auto offset = reinterpret_cast<const std::byte*>(bytes.begin()) - buffer.data();
  return {buffer.owner(), reinterpret_cast<T*>(buffer.data() + offset), bytes.size() / sizeof(T)};
}

// Gives the numbers as float32, whatever type they were sent as.
Array<float> numbers(capnp::Data::Reader bytes, DType type, const MessageBuffers& buffers,
                     std::string_view owner, const char* field) {
  if (type == DType::float32) return view<float>(bytes, buffers, owner, field);
  const Halves halves = view<const std::uint16_t>(bytes, buffers, owner, field);
  // widen_numbers expects finite input, and would turn a float16 NaN or infinity into a number.
  constexpr std::uint16_t kExponent = 0x7c00;
  std::uint16_t highest = 0;
  for (const std::uint16_t bits : type == DType::float16 ? halves : Halves()) {
    highest = std::max<std::uint16_t>(highest, bits & kExponent);
  }
  if (highest == kExponent) {
    throw invalid_argument(quote(owner), ": ", field, " is not finite: it has a NaN or infinity");
  }
  auto wide = Array<float>::uninitialized(halves.size());
  widen_numbers(type, halves, wide.data());
  return wide;
}

Halves narrowed(std::span<const float> values, DType type) {
  const auto halves = Array<std::uint16_t>::uninitialized(values.size());
  narrow_numbers(type, values, halves.data());
  return halves;
}

template <class Slots>
void write_slots(capnp::List<schema::Slot>::Builder to, const Slots& slots) {
  for (unsigned i = 0; i < to.size(); ++i) {
    to[i].setName(text(slots[i].name));
    to[i].adoptValues(blob(to[i], slots[i].values));
  }
}

std::vector<std::uint64_t> read_counts(capnp::List<std::uint64_t>::Reader from) {
  check_list_size(from.size());
  std::vector<std::uint64_t> counts;
  counts.reserve(from.size());
  for (const std::uint64_t count : from) counts.push_back(count);
  return counts;
}

}  // namespace

bool is_lent(const ReadResult& result) {
  // No slot is wider than its row.
  return std::max(result.rows.rows.size_bytes(), result.present.size_bytes()) >=
         kSmallestLentMatrix;
}

capnp::Text::Reader text(const std::string& value) {
  return {value.c_str(), value.size()};
}

std::string read(capnp::Text::Reader from) {
  return {from.begin(), from.size()};
}

std::int64_t or_minus_one(std::optional<std::uint64_t> count) {
  constexpr std::uint64_t kLargest = ~std::uint64_t{0} >> 1;
  return count ? static_cast<std::int64_t>(std::min(*count, kLargest)) : -1;
}

std::optional<std::uint64_t> unless_negative(std::int64_t count) {
  if (count < 0) return std::nullopt;
  return count;
}

void check_list_size(std::size_t size) {
  constexpr std::size_t kLongest = 1 << 18;
  if (size > kLongest) throw invalid_argument("a list may have at most ", kLongest, " elements");
}

void write(schema::Status::Builder to, Stamp stamp, const std::optional<Error>& error) {
  to.setEpoch(stamp.epoch);
  to.setVersion(error && error->kind() == ErrorKind::rolled_back ? error->version()
                                                                 : stamp.version);
  if (!error) return;
  to.setError(static_cast<schema::ErrorKind>(error->kind()));
  to.setMessage(error->what());
}

Stamp read(schema::Status::Reader from) {
  if (from.getError() == schema::ErrorKind::NONE) return {from.getEpoch(), from.getVersion()};
  // A newer node may know more kinds.
  const bool known = from.getError() <= schema::ErrorKind::POSTPONED;
  throw Error(known ? static_cast<ErrorKind>(from.getError()) : ErrorKind::unavailable,
              read(from.getMessage()), from.getVersion(), from.getEpoch());
}

void write(schema::Settings::Builder to, const StoreSettings& settings) {
  to.setNodeName(text(settings.node_name));
  to.setShards(settings.shards);
  to.setSync(settings.training.mode == TrainingMode::sync);
  to.setModeIsUnstated(settings.training.mode == TrainingMode::unstated);
  to.setGradsToWait(settings.training.grads_to_wait);
  to.setMaxStaleness(or_minus_one(settings.training.max_staleness));
  to.setStalenessModulation(settings.training.staleness_modulation);
  to.setMaxPushBytes(settings.max_push_bytes);
  to.setLead(settings.cluster.lead());
  auto nodes = to.initNodes(settings.cluster.nodes().size());
  for (unsigned i = 0; i < nodes.size(); ++i) {
    nodes[i].setName(text(settings.cluster.nodes()[i].name));
    nodes[i].setAddress(text(settings.cluster.nodes()[i].address));
  }
}

StoreSettings read(schema::Settings::Reader from) {
  check_list_size(from.getNodes().size());
  std::vector<NodeAddress> nodes;
  for (const auto node : from.getNodes())
    nodes.push_back({read(node.getName()), read(node.getAddress())});
  const TrainingMode stated = from.getSync() ? TrainingMode::sync : TrainingMode::async;
  return {.node_name = read(from.getNodeName()),
          .shards = from.getShards(),
          .training = {.mode = from.getModeIsUnstated() ? TrainingMode::unstated : stated,
                       .grads_to_wait = from.getGradsToWait(),
                       .max_staleness = unless_negative(from.getMaxStaleness()),
                       .staleness_modulation = from.getStalenessModulation()},
          .max_push_bytes = from.getMaxPushBytes(),
          .cluster = ClusterMap(std::move(nodes), from.getLead())};
}

void write(schema::Memory::Builder to, const MemoryStatus& memory) {
  to.setLimit(memory.limit);
  to.setUsed(memory.used);
}

MemoryStatus read(schema::Memory::Reader from) {
  return {from.getLimit(), from.getUsed()};
}

void write(schema::TableInfo::Builder to, const TableInfo& table) {
  to.setName(text(table.spec.name));
  to.setId(table.id);
  to.setOrigin(table.origin);
  to.setDim(table.spec.dim);
  to.setSpec(text(options_text(table.spec)));
  to.setFollowsTrainer(table.spec.follows_trainer);
  to.setSteps(table.steps);
  to.setMark(table.mark);
  if (!table.provenance.empty()) to.setProvenance(text(table.provenance));
  to.setPartitionBits(static_cast<std::uint8_t>(partition_bits(table.spec)));
  auto shards = to.initShards(table.shards.size());
  for (unsigned i = 0; i < shards.size(); ++i) {
    shards[i].setRows(table.shards[i].rows);
    shards[i].setBytes(table.shards[i].bytes);
    shards[i].setGpu(table.shards[i].device);
    shards[i].setPending(table.shards[i].pending);
    shards[i].setAdmissions(table.shards[i].turnover.admissions);
    shards[i].setEvictions(table.shards[i].turnover.evictions);
    shards[i].setExpirations(table.shards[i].turnover.expirations);
  }
}

TableInfo read(schema::TableInfo::Reader from) {
  TableInfo table{from.getId(), parse_spec(read(from.getName()), read(from.getSpec())),
                  from.getSteps()};
  table.spec.follows_trainer |= from.getFollowsTrainer();
  table.origin = from.getOrigin() != 0 ? from.getOrigin() : table.id;
  table.mark = from.getMark();
  table.provenance = read(from.getProvenance());
  for (const auto shard : from.getShards()) {
    table.shards.push_back(
        {shard.getRows(), shard.getBytes(), shard.getGpu(), shard.getPending(),
         Turnover{shard.getAdmissions(), shard.getEvictions(), shard.getExpirations()}});
  }
  return table;
}

void write(schema::Publication::Builder to, const Publication& publication) {
  to.setTable(text(publication.draft.name));
  to.setDraftId(publication.draft.id);
  to.setIfTaken(static_cast<schema::Publication::IfTaken>(publication.if_taken));
  to.setKeepsSteps(publication.keeps_steps);
  to.setMark(publication.mark);
  to.setProvenance(text(publication.provenance));
}

Publication read(schema::Publication::Reader from) {
  if (from.getIfTaken() > schema::Publication::IfTaken::MERGE)
    throw table_error(read(from.getTable()), "ifTaken has an unknown value");
  return {{read(from.getTable()), from.getDraftId()},
          static_cast<IfTaken>(from.getIfTaken()),
          from.getKeepsSteps(),
          from.getMark(),
          read(from.getProvenance())};
}

void write(schema::ChangeId::Builder to, const ChangeId& id) {
  to.setClient(id.client);
  to.setSequence(id.sequence);
  to.setUnconfirmed(kj::arrayPtr(id.unconfirmed.data(), id.unconfirmed.size()));
}

ChangeId read(schema::ChangeId::Reader from) {
  return {from.getClient(), from.getSequence(), read_counts(from.getUnconfirmed())};
}

void write(schema::StepOptions::Builder to, const StepOptions& step) {
  if (step.lr) to.getLr().setValue(*step.lr);
  to.setBaseVersion(or_minus_one(step.base_version));
  if (!step.hyperparameters) return;
  const Hyperparameters& given = *step.hyperparameters;
  auto own = to.initHyperparameters();
  own.setMomentum(given.momentum);
  own.setNesterov(given.nesterov);
  own.setBeta1(given.beta1);
  own.setBeta2(given.beta2);
  own.setEps(given.eps);
  own.setWeightDecay(given.weight_decay);
  own.setCouplesDecay(given.couples_decay);
  own.setScalesEps(given.scales_eps);
}

StepOptions read(schema::StepOptions::Reader from) {
  StepOptions step{.base_version = unless_negative(from.getBaseVersion())};
  if (from.getLr().isValue()) step.lr = from.getLr().getValue();
  if (from.hasHyperparameters()) {
    const auto own = from.getHyperparameters();
    step.hyperparameters = std::make_shared<const Hyperparameters>(Hyperparameters{
        own.getMomentum(), own.getNesterov(), own.getBeta1(), own.getBeta2(), own.getEps(),
        own.getWeightDecay(), own.getCouplesDecay(), own.getScalesEps()});
  }
  return step;
}

void write(schema::TablePart::Builder to, const ReadPart& part) {
  to.setTable(text(part.table.name));
  to.setTableId(part.table.id);
  if (!part.ids.empty()) to.adoptIds(blob(to, part.ids));
}

void write(schema::TablePart::Builder to, const TablePart& part, unsigned position) {
  write(to, ReadPart{part.table, part.ids});
  if (!part.values.empty()) to.adoptValues(matrix(to, part.values, position));
  if (!part.slots.empty()) write_slots(to.initSlots(part.slots.size()), part.slots);
  if (!part.counts.empty()) to.adoptCounts(blob(to, part.counts));
  if (!part.last_steps.empty()) to.adoptLastSteps(blob(to, part.last_steps));
  write(to.initStep(), part.step);
}

Halves write_narrow(schema::TablePart::Builder to, TablePart part, DType type) {
  Halves halves = narrowed(std::exchange(part.values, {}), type);
  write(to, part);
  to.adoptValues(blob(to, halves));
  to.setValuesType(static_cast<schema::NumberType>(type));
  return halves;
}

Halves write_narrow(schema::Rows::Builder to, ReadResult result, DType type) {
  Halves halves = narrowed(std::exchange(result.rows.rows, {}), type);
  write(to, result);
  to.adoptRows(blob(to, halves));
  to.setRowsType(static_cast<schema::NumberType>(type));
  return halves;
}

DType read(schema::NumberType from) {
  if (from > schema::NumberType::BFLOAT16) throw invalid_argument("a number type is unknown");
  return static_cast<DType>(from);
}

TablePart read(schema::TablePart::Reader from, const MessageBuffers& buffers) {
  TablePart part{.table = TableRef{read(from.getTable()), from.getTableId()},
                 .step = read(from.getStep())};
  const std::string& name = part.table.name;
  part.ids = view<const Id>(from.getIds(), buffers, name, "ids");
  part.values = numbers(from.getValues(), read(from.getValuesType()), buffers, name, "values");
  part.counts = view<const std::uint32_t>(from.getCounts(), buffers, name, "counts");
  part.last_steps = view<const std::uint64_t>(from.getLastSteps(), buffers, name, "last steps");
  constexpr std::size_t kMostSlots = 16;
  for (const auto slot : from.getSlots()) {
    if (part.slots.size() == kMostSlots) throw table_error(name, "no optimizer has so many slots");
    part.slots.push_back(
        {read(slot.getName()), view<const float>(slot.getValues(), buffers, name, "a slot")});
  }
  return part;
}

void write(schema::DensePart::Builder to, const DensePart& part) {
  to.setName(text(part.name));
  to.setShape(kj::arrayPtr(part.shape.data(), part.shape.size()));
  to.setOffset(part.offset);
  to.adoptValues(blob(to, part.values));
  if (part.rows) to.adoptRows(blob(to, *part.rows));
}

DensePart read(schema::DensePart::Reader from, const MessageBuffers& buffers) {
  DensePart part{read(from.getName()), read_counts(from.getShape()), from.getOffset()};
  part.values = view<const float>(from.getValues(), buffers, part.name, "values");
  if (from.hasRows()) part.rows = view<const Id>(from.getRows(), buffers, part.name, "rows");
  return part;
}

void write(schema::Rows::Builder to, const Rows& rows, unsigned position) {
  to.setDim(rows.dim);
  to.adoptIds(blob(to, rows.ids));
  to.adoptRows(matrix(to, rows.rows, position));
  auto slots = to.initSlots(rows.slots.size());
  write_slots(slots, rows.slots);
  for (unsigned i = 0; i < slots.size(); ++i) slots[i].setWidth(rows.slots[i].width);
}

void write(schema::Rows::Builder to, const ReadResult& result, unsigned position) {
  write(to, result.rows, position);
  to.adoptPresent(blob(to, result.present));
}

ReadResult read(schema::Rows::Reader from, const MessageBuffers& buffers) {
  ReadResult result{
      Rows{.ids = view<const Id>(from.getIds(), buffers, "reply", "ids"),
           .dim = from.getDim(),
           .rows = numbers(from.getRows(), read(from.getRowsType()), buffers, "reply", "rows")},
      view<std::uint8_t>(from.getPresent(), buffers, "reply", "present")};
  for (const auto slot : from.getSlots()) {
    result.rows.slots.push_back({read(slot.getName()), slot.getWidth(),
                                 view<float>(slot.getValues(), buffers, "reply", "a slot")});
  }
  return result;
}

void write(schema::WhichCheckpoint::Builder to, const WhichCheckpoint& which) {
  to.setId(text(which.id));
  to.setVersion(or_minus_one(which.version));
}

WhichCheckpoint read(schema::WhichCheckpoint::Reader from) {
  return {read(from.getId()), unless_negative(from.getVersion())};
}

void write(capnp::List<capnp::Text>::Builder to, const std::vector<std::string>& texts) {
  for (unsigned i = 0; i < to.size(); ++i) to.set(i, text(texts[i]));
}

void write(schema::SavedTable::Builder to, const SavedTable& table) {
  to.setOrigin(table.origin);
  to.setName(text(table.name));
  to.setTrained(table.trained);
}

SavedTable read(schema::SavedTable::Reader from) {
  return {from.getOrigin(), read(from.getName()), from.getTrained()};
}

void write(schema::CheckpointInfo::Builder to, const CheckpointInfo& info) {
  to.setId(text(info.id));
  to.setVersion(info.version);
  to.setPath(text(info.path));
  to.setBytes(info.bytes);
  to.setFull(info.full);
  to.setAutomatic(info.automatic);
  to.setCreated(text(info.created));
  to.setPurpose(static_cast<schema::CheckpointPurpose>(info.purpose));
  write_all(to.initSavedTables(info.saved_tables.size()), info.saved_tables);
  write(to.initTags(info.tags.size()), info.tags);
  to.setAbandoned(info.abandoned);
  to.setNewestSave(info.is_newest_save);
  to.setSerial(info.serial);
}

CheckpointInfo read(schema::CheckpointInfo::Reader from) {
  return {read(from.getId()),
          from.getVersion(),
          read(from.getPath()),
          from.getBytes(),
          from.getFull(),
          from.getAutomatic(),
          read(from.getCreated()),
          static_cast<CheckpointPurpose>(from.getPurpose()),
          read_all(from.getSavedTables()),
          read_all(from.getTags()),
          from.getAbandoned(),
          from.getNewestSave(),
          from.getSerial()};
}

void write(schema::Storage::Builder to, const StorageStatus& storage) {
  to.setDurability(text(storage.durability));
  to.setLogBytes(storage.log_bytes);
  to.setCheckpointDir(text(storage.checkpoint_dir));
  to.setCheckpointVersion(or_minus_one(storage.checkpoint_version));
  to.setCheckpointRunning(storage.checkpoint_running);
  to.setCheckpointError(text(storage.checkpoint_error));
  to.setCheckpointAgeSeconds(storage.checkpoint_age_seconds.value_or(-1));
}

StorageStatus read(schema::Storage::Reader from) {
  const double age = from.getCheckpointAgeSeconds();
  return {read(from.getDurability()),
          from.getLogBytes(),
          read(from.getCheckpointDir()),
          unless_negative(from.getCheckpointVersion()),
          from.getCheckpointRunning(),
          read(from.getCheckpointError()),
          age >= 0 ? std::optional(age) : std::nullopt};
}

void write(schema::Follower::Builder to, const FollowerStatus& follower) {
  to.setFolder(text(follower.folder));
  to.setCheckpoint(text(follower.checkpoint));
  to.setNewestVersion(follower.newest_version);
  to.setLagSeconds(follower.lag_seconds);
  to.setAgeSeconds(follower.age_seconds);
  to.setProblem(text(follower.problem));
}

FollowerStatus read(schema::Follower::Reader from) {
  return {read(from.getFolder()), read(from.getCheckpoint()), from.getNewestVersion(),
          from.getLagSeconds(),   from.getAgeSeconds(),       read(from.getProblem())};
}

void write(schema::Ticket::Builder to, const PartTicket& ticket) {
  to.setNode(ticket.node);
  to.setNumber(ticket.number);
  to.setSeal(ticket.seal);
}

PartTicket read(schema::Ticket::Reader from) {
  return {from.getNode(), from.getNumber(), from.getSeal()};
}

void write(schema::NodeStatus::Builder to, const NodeStatus& node) {
  to.setState(static_cast<schema::NodeStatus::State>(node.state));
  to.setProblem(text(node.problem));
  to.setShards(node.shards);
  to.setVersion(node.version);
}

NodeStatus read(schema::NodeStatus::Reader from) {
  return {
      static_cast<NodeStatus::State>(std::min(from.getState(), schema::NodeStatus::State::BROKEN)),
      read(from.getProblem()), from.getShards(), from.getVersion()};
}

void write(schema::Routing::Builder to, const Change& change) {
  to.setPortion(static_cast<schema::Routing::Portion>(change.portion));
  write_all(to.initTickets(change.parts.size()), change.parts);
  if (change.refusal) write(to.initRefusal(), {}, change.refusal);
}

void read(schema::Routing::Reader from, Change& change) {
  if (from.getNodes() <= 1) return;
  if (from.getPortion() > schema::Routing::Portion::OUTLINE ||
      from.getTickets().size() > kMaxNodes) {
    throw invalid_argument("the routing has an unknown portion, or more tickets than nodes");
  }
  change.portion = static_cast<Portion>(from.getPortion());
  change.parts = read_all(from.getTickets());
  change.refusal = failure_of([&] { read(from.getRefusal()); });
}

}  // namespace embank::wire
