// Logs whose records match their checksums, and that no store wrote.
#include "actors/recovery/recovery.h"
#include "core/specs/spec_json.h"
#include "tests/support/checks.h"
#include "tests/support/commit_record.h"
#include "tests/support/memory_files.h"

namespace embank::testing {
namespace {

// The log of a lead, or of a node that is alone. It begins with the creation of a table.
class ForgedLog {
 public:
  explicit ForgedLog(NodeNumber nodes)
      : context_{settings(nodes), NodeDevices({"cpu"}), std::make_shared<MemoryFiles>(),
                 [](const std::string&) {}} {
    lock_directories(context_);
    writer_.emplace(context_.log(),
                    SegmentStart{1, 1, 1, 0, 0, true, context_.settings.node_rank()}, false);
    writer_->publish(false);
    add(LoggedChange{9, {CreateTable{parse_spec("t", R"({"dim": 1})")}}});
    add_commit(1, {9});
  }

  void add(const auto& record) { writer_->append(encode(record), 0); }

  void add_commit(Version version, const std::vector<Ticket>& tickets,
                  const TableSteps& steps = {}) {
    Decision commit{version, {}, steps};
    for (const Ticket ticket : tickets) commit.parts.push_back({0, ticket});
    writer_->append(encode_commit(commit), 0);
  }

  void add_change(Ticket ticket, ChangeKind kind) {
    static const auto ids = Array<const Id>::copy_of({{7}});
    static const auto values = Array<const float>::copy_of({{1}});
    TablePart part{TableRef{"t"}, ids};
    if (kind != ChangeKind::remove) part.values = values;
    Change change{empty_operation(kind)};
    change.set_parts({part}, {});
    add(LoggedChange{ticket, change});
  }

  void add_decision(Version version, Operation operation, std::vector<MovedRows> moved = {}) {
    add(Decision{version, {ChangeId()}, {}, {}, Change{std::move(operation)}, std::move(moved)});
  }

  Version replay() const {
    Progress progress;
    return open_store(context_, progress).sequencer.catalog().version;
  }

  void check_is_damaged(std::string_view words) const {
    check_refused(ErrorKind::corrupt_checkpoint, words, [&] { replay(); });
  }

 private:
  static StoreSettings settings(NodeNumber nodes) {
    StoreSettings settings;
    settings.storage = {.data_dir = "/data", .checkpoint_dir = "/checkpoints"};
    if (nodes > 1) settings.cluster = ClusterMap(std::vector<NodeAddress>(nodes));
    return settings;
  }

  NodeContext context_;
  std::optional<SegmentWriter> writer_;
};

TEST_CASE("only pushes share a commit") {
  for (const ChangeKind first : {ChangeKind::push, ChangeKind::assign, ChangeKind::remove}) {
    for (const ChangeKind second : {ChangeKind::push, ChangeKind::remove}) {
      ForgedLog log(1);
      log.add_change(1, first);
      log.add_change(2, second);
      log.add_commit(2, {1, 2}, {{1, Step{1, 0.5}}});
      if (first == ChangeKind::push && second == first) {
        CHECK(log.replay() == 2);
      } else {
        log.check_is_damaged("do not go together");
      }
    }
  }
}

TEST_CASE("a commit takes one usable step for each table") {
  for (const TableSteps& steps :
       {TableSteps{{1, Step{1, 0.5}}, {1, Step{2, 0.5}}}, TableSteps{{1, Step{1, 0.5, 0}}},
        TableSteps{{1, Step{1, std::numeric_limits<double>::infinity()}}}}) {
    ForgedLog log(1);
    log.add_change(1, ChangeKind::push);
    log.add_commit(2, {1}, steps);
    log.check_is_damaged("steps that no store takes");
  }
}

TEST_CASE("a step's hyperparameters must be ones that a push may bring") {
  for (const double decay : {0.5, -1.0, std::numeric_limits<double>::quiet_NaN()}) {
    ForgedLog log(1);
    Hyperparameters given = Hyperparameters::of(Optimizer());
    given.weight_decay = decay;
    const Step step{1, 0.5, 1, std::make_shared<const Hyperparameters>(given)};
    log.add_change(1, ChangeKind::push);
    log.add(Decision{2, {ChangeId()}, {{1, step}}, {PartTicket{0, 1}}});
    if (decay > 0) {
      CHECK(log.replay() == 2);
    } else {
      log.check_is_damaged("steps that no store takes");
    }
  }
}

TEST_CASE("a decision's part must be of the change that it commits") {
  ForgedLog log(2);
  const Change part{InitDense{.optimizer = Optimizer::sgd(1)}};
  const Change commit_request{InitDense{.optimizer = Optimizer::adam(1)}};
  log.add(LoggedChange{1, part});
  log.add(Decision{2, {ChangeId()}, {}, {PartTicket{0, 1}}, commit_request});
  log.check_is_damaged("another change than its part");
}

TEST_CASE("a decision about tables must be one that the catalog allows") {
  const CreateTable draft{.spec = parse_spec("t", R"({"dim": 2})"), .is_draft = true};
  for (const auto& [operation, words] : std::vector<std::pair<Operation, const char*>>{
           {AlterTable{"u", "{}"}, "does not exist"},
           {AlterTable{"t", R"({"dim": 2})"}, "dim"},
           {RenameTable{"t", "t"}, "a table of that name exists"},
           {DropTable{"t", 1}, "no such draft"},
           {PublishDrafts{{{{"t", 3}}}}, "no such draft"},
           {PublishDrafts{{{{"t", 2}}, {{"t", 2}}}}, "published twice"},
           {PublishDrafts{{{{"t", 2}, IfTaken::merge}}}, "another spec"}}) {
    ForgedLog log(2);
    log.add_decision(2, draft);
    log.add_decision(3, operation);
    log.check_is_damaged(words);
  }
}

TEST_CASE("the rows that a decision moves must fit its table") {
  for (const std::size_t width : {1, 2}) {
    ForgedLog log(2);
    const MovedRows moved{Array<const Id>::copy_of({{7}}),
                          Array<const float>::copy_of(std::vector(width, 1.0F))};
    log.add_decision(2, AlterTable{"t", R"({"max_rows": 9})"}, {moved});
    if (width == 1) {
      CHECK(log.replay() == 2);
    } else {
      log.check_is_damaged("do not fit");
    }
  }
}

}  // namespace
}  // namespace embank::testing
