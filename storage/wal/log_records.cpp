#include "storage/wal/log_records.h"

#include <cmath>

#include "core/model/errors.h"
#include "core/specs/spec_json.h"
#include "core/specs/spec_rules.h"
#include "storage/wal/coding.h"

namespace embank {
namespace {

using coding::code;
using coding::code_numbers;
using coding::Decoder;
using coding::Encoder;

template <class Fields>
RecordBody record(RecordType type, Fields fields) {
  Encoder encoder;
  fields(encoder);
  return {type, encoder.take_fields(), encoder.take_arrays()};
}

template <class T, class Fields>
T read_record(const Array<const std::byte>& body, Fields fields) {
  Decoder decoder(body);
  T value{};
  fields(decoder, value);
  return value;
}

void code_start(auto& coder, auto& start) {
  code(coder, start.store, start.number, start.epoch, start.version, start.previous_end,
       start.has_changes, start.node_rank.node, start.node_rank.nodes, start.origin, start.follows);
}

void code_id(auto& coder, auto& id) {
  code(coder, id.client, id.sequence);
  code_numbers(coder, id.unconfirmed);
}

// The log gives every kind of change the same fields, of which each kind uses some.
struct FlatChange {
  ChangeKind kind = ChangeKind::push;
  std::string name;
  std::string options;  // As JSON.
  std::optional<std::uint64_t> steps;
  Version min_version = 0;
  // The rest came with format version 2.
  std::string stated;
  bool is_draft = false;
  TableId draft = 0;
  std::vector<Publication> publications;
  std::uint64_t digest = 0;
};

void code_fields(auto& coder, auto& flat, auto& id, auto&& tables, auto&& dense) {
  coder.choice(flat.kind, ChangeKind::publish_drafts);
  code(coder, flat.name, flat.options);
  code_id(coder, id);
  code(coder, flat.steps, flat.min_version);
  coder.list(tables, [&](auto& part) {
    code(coder, part.table.name, part.ids, part.values);
    coder.list(part.slots, [&](auto& slot) { code(coder, slot.name, slot.values); });
  });
  coder.list(dense, [&](auto& part) {
    code(coder, part.name, part.offset, part.values, part.rows);
    code_numbers(coder, part.shape);
  });
}

// A push ends early unless it has counts, and in format version 1 every change did.
void code_tail(auto& coder, auto& flat, auto&& tables) {
  const bool is_push = flat.kind == ChangeKind::push;
  const auto has_counts = [](const TablePart& part) { return !part.counts.empty(); };
  if (!coder.goes_on(!is_push || std::ranges::any_of(tables, has_counts))) return;
  for (auto& part : tables) coder(part.counts);
  if (is_push) return;
  for (auto& part : tables) coder(part.table.id);
  code(coder, flat.stated, flat.is_draft, flat.draft);
  coder.list(flat.publications, [&](auto& each) {
    code(coder, each.draft.name, each.draft.id, each.keeps_steps);
    coder.choice(each.if_taken, IfTaken::merge);
  });
  if (flat.kind == ChangeKind::publish_drafts && coder.goes_on(true)) {
    for (auto& each : flat.publications) code(coder, each.mark, each.provenance);
  }
  if (flat.kind != ChangeKind::assign || !coder.goes_on(true)) return;
  for (auto& part : tables) coder(part.last_steps);
  if (coder.goes_on(flat.digest != 0)) coder(flat.digest);
}

void code_change(Encoder& encoder, const Change& change) {
  FlatChange flat{change.kind()};
  if (const auto* const assign = change.as<AssignRows>()) {
    flat.steps = assign->steps;
    flat.digest = assign->digest;
  } else if (const auto* const drop = change.as<DropTable>()) {
    flat.name = drop->name;
    flat.draft = drop->draft;
  } else if (const auto* const create = change.as<CreateTable>()) {
    flat.name = create->spec.name;
    flat.options = to_text(create->spec);
    flat.stated = create->stated;
    flat.is_draft = create->is_draft;
  } else if (const auto* const init = change.as<InitDense>()) {
    flat.options = to_text(init->optimizer);
    flat.min_version = init->min_version;
  } else if (const auto* const alter = change.as<AlterTable>()) {
    flat.name = alter->name;
    flat.options = alter->options;
  } else if (const auto* const rename = change.as<RenameTable>()) {
    flat.name = rename->name;
    flat.options = rename->new_name;
  } else if (const auto* const publish = change.as<PublishDrafts>()) {
    flat.publications = publish->drafts;
  }
  code_fields(encoder, std::as_const(flat), change.id, change.tables(), change.dense());
  code_tail(encoder, std::as_const(flat), change.tables());
}

Operation operation_of(FlatChange flat) {
  switch (flat.kind) {
    case ChangeKind::assign:
      return AssignRows{{}, flat.steps, flat.digest};
    case ChangeKind::create_table:
      return CreateTable{.spec = parse_spec(flat.name, flat.options),
                         .stated = std::move(flat.stated),
                         .is_draft = flat.is_draft};
    case ChangeKind::drop_table:
      return DropTable{std::move(flat.name), flat.draft};
    case ChangeKind::init_dense:
      return InitDense{{}, parse_optimizer(flat.options), flat.min_version};
    case ChangeKind::alter_table:
      return AlterTable{std::move(flat.name), std::move(flat.options)};
    case ChangeKind::rename_table:
      return RenameTable{std::move(flat.name), std::move(flat.options)};
    case ChangeKind::publish_drafts:
      return PublishDrafts{std::move(flat.publications)};
    default:
      return empty_operation(flat.kind);
  }
}

void code_change(Decoder& decoder, Change& change) {
  FlatChange flat;
  std::vector<TablePart> tables;
  std::vector<DensePart> dense;
  code_fields(decoder, flat, change.id, tables, dense);
  code_tail(decoder, flat, tables);
  change.operation = operation_of(std::move(flat));
  change.set_parts(std::move(tables), std::move(dense));
}

void code_moved(auto& coder, auto& moved) {
  coder.list(moved, [&](auto& some) {
    code(coder, some.ids, some.rows, some.last_steps, some.pending, some.since, some.counts);
    coder.list(some.slots, [&](auto& slot) { coder(slot); });
  });
}

void code_logged_change(auto& coder, auto& logged) {
  coder(logged.ticket);
  code_change(coder, logged.change);
}

void code_steps(auto& coder, auto& steps) {
  coder.list(steps, [&](auto& each) {
    code(coder, each.first, each.second.number, each.second.lr, each.second.ranks);
  });
}

void code_hyperparameters(auto& coder, auto& step) {
  code(coder, step.momentum, step.nesterov, step.beta1, step.beta2, step.eps, step.weight_decay,
       step.couples_decay, step.scales_eps);
}

void code_step_tail(Encoder& encoder, const Step& step) {
  encoder(step.hyperparameters != nullptr);
  if (step.hyperparameters) code_hyperparameters(encoder, *step.hyperparameters);
}

void code_step_tail(Decoder& decoder, Step& step) {
  bool is_given = false;
  decoder(is_given);
  if (!is_given) return;
  Hyperparameters given;
  code_hyperparameters(decoder, given);
  step.hyperparameters = std::make_shared<const Hyperparameters>(given);
}

void check_steps(const TableSteps& steps) {
  const auto is_usable = [](const auto& each) {
    const Step& step = each.second;
    // Only what holds under any optimizer, since the record does not say which the table has.
    const auto check = [&] { check_numbers(*step.hyperparameters, Optimizer()); };
    return std::isfinite(step.lr) && step.ranks > 0 && !(step.hyperparameters && failure_of(check));
  };
  const auto out_of_order =
      std::ranges::adjacent_find(steps, std::greater_equal(), &TableSteps::value_type::first);
  if (out_of_order != steps.end() || !std::ranges::all_of(steps, is_usable)) {
    throw invalid_argument("a version has steps that no store takes");
  }
}

void code_decision(auto& coder, auto& decision) {
  coder(decision.version);
  coder.list(decision.changes, [&](auto& id) { code_id(coder, id); });
  code_steps(coder, decision.steps);
  coder.list(decision.parts, [&](auto& part) { code(coder, part.node, part.number); });
  coder.maybe(decision.commit_request,
              [&](auto& commit_request) { code_change(coder, commit_request); });
  if (decision.commit_request && coder.goes_on(!decision.moved.empty()))
    code_moved(coder, decision.moved);
  const auto has_own = [](const auto& each) { return each.second.hyperparameters != nullptr; };
  if (!decision.commit_request && coder.goes_on(std::ranges::any_of(decision.steps, has_own))) {
    for (auto& each : decision.steps) code_step_tail(coder, each.second);
  }
}

void code_identity(auto& coder, auto& identity) {
  coder(identity.store);
  coder.list(identity.history.epochs,
             [&](auto& each) { code(coder, each.id, each.start, each.restored); });
}

}  // namespace

Decision checked(Decision decision) {
  if (decision.changes.empty()) throw invalid_argument("a decision names no change");
  check_steps(decision.steps);
  if (decision.commit_request) decision.commit_request->portion = Portion::commit_request;
  return decision;
}

RecordBody encode(const SegmentStart& start) {
  return record(RecordType::start, [&](Encoder& to) { code_start(to, start); });
}

RecordBody encode(const LoggedChange& logged) {
  return record(RecordType::change, [&](Encoder& to) { code_logged_change(to, logged); });
}

RecordBody encode(const Decision& decision) {
  return record(RecordType::decision, [&](Encoder& to) { code_decision(to, decision); });
}

RecordBody encode(const NodeIdentity& identity) {
  return record(RecordType::identity, [&](Encoder& to) { code_identity(to, identity); });
}

RecordBody encode_discard(Ticket ticket) {
  return record(RecordType::discard, [&](Encoder& to) { to(ticket); });
}

RecordBody encode_abort(const ChangeId& id) {
  return record(RecordType::abort, [&](Encoder& to) { code_id(to, id); });
}

SegmentStart decode_start(const Array<const std::byte>& body) {
  return read_record<SegmentStart>(body, code_start<Decoder, SegmentStart>);
}

LoggedChange decode_change(const Array<const std::byte>& body) {
  return read_record<LoggedChange>(body, code_logged_change<Decoder, LoggedChange>);
}

Decision decode_commit(const Array<const std::byte>& body) {
  Decoder from(body);
  Decision commit;
  from(commit.version);
  from.list(commit.parts, [&](PartTicket& part) { from(part.number); });
  code_steps(from, commit.steps);
  if (commit.parts.empty()) throw invalid_argument("a commit names no change");
  check_steps(commit.steps);
  return commit;
}

Decision decode_decision(const Array<const std::byte>& body) {
  return checked(read_record<Decision>(body, code_decision<Decoder, Decision>));
}

NodeIdentity decode_identity(const Array<const std::byte>& body) {
  return read_record<NodeIdentity>(body, code_identity<Decoder, NodeIdentity>);
}

Ticket decode_discard(const Array<const std::byte>& body) {
  return read_record<Ticket>(body, [](Decoder& from, Ticket& to) { from(to); });
}

ChangeId decode_abort(const Array<const std::byte>& body) {
  return read_record<ChangeId>(body, code_id<Decoder, ChangeId>);
}

std::string encode_moved(const std::vector<MovedRows>& moved) {
  RecordBody body = record({}, [&](Encoder& to) { code_moved(to, moved); });
  for (const Bytes array : body.arrays)
    body.fields.append(reinterpret_cast<const char*>(array.data()), array.size());
  return std::move(body.fields);
}

std::vector<MovedRows> decode_moved(const Array<const std::byte>& body) {
  return read_record<std::vector<MovedRows>>(body, code_moved<Decoder, std::vector<MovedRows>>);
}

std::size_t decision_bytes_for(const Change& change) {
  constexpr std::size_t kFixedWords = 11;
  constexpr std::size_t kWordsForStep = 4;  // The dense parameters may take one too.
  constexpr std::size_t kWordsForHyperparameters = 9;
  const std::size_t steps = change.tables().size() + 1;
  const std::size_t words = kFixedWords + change.id.unconfirmed.size() + kWordsForStep * steps;
  if (const auto* const push = change.as<PushGradients>()) {
    const auto has_own = [](const TablePart& part) { return part.step.hyperparameters != nullptr; };
    const bool has_tail =
        push->dense_step.hyperparameters || std::ranges::any_of(push->tables, has_own);
    return coding::kWord * (words + (has_tail ? kWordsForHyperparameters * steps : 0));
  }
  return coding::kWord * words + encode(LoggedChange{0, commit_request_of(change)}).fields.size();
}

}  // namespace embank
