#include "tests/fuzz/workloads.h"

#include "core/specs/spec_json.h"

namespace embank::fuzz {
namespace {

Array<const float> halves(std::size_t count) {
  return Array<const float>::copy_of(std::vector(count, 0.5F));
}

void write_checkpoint(ThreadlessNode& node, Extra extra = {}) {
  const Version version = node.ask(Describe()).stamp.version;
  node.ask(JobRequest{JobRequest::Kind::checkpoint, version + 1, JobState::done, false, extra});
}

// It leaves one draft unpublished.
void change_tables(const TableSpec& spec, const std::function<ChangeReply(Change)>& make) {
  const auto draft_of = [&](const TableSpec& own) {
    TableRef draft = make({CreateTable{.spec = own, .is_draft = true}}).table->ref();
    auto assign = std::get<AssignRows>(change_of(ChangeKind::assign, own, 1, 2).operation);
    assign.tables[0].table = draft;
    make({assign});
    return draft;
  };
  make({CreateTable{parse_spec("u", R"({"dim": 1, "shards": 2})")}});
  make({PublishDrafts{{{draft_of(parse_spec("u", R"({"dim": 2})")), IfTaken::replace},
                       {draft_of(spec), IfTaken::merge}}}});
  make({AlterTable{"u", R"({"optimizer": "adam", "dtype": "float16", "max_rows": 9})"}});
  make({RenameTable{"u", "v"}});
  make({DropTable{spec.name, draft_of(spec).id}});
  draft_of(spec);
}

void write_sample(ThreadlessNode& node, const TableSpec& spec, bool has_dense, Saved saved) {
  ChangeId id{node.ask(Hello()).client};
  const auto make = [&](Change change) {
    id.unconfirmed = {id.sequence++};
    change.id = id;
    return node.ask(change);
  };
  make({CreateTable{spec}});
  make(change_of(ChangeKind::push, spec, 0, 6));
  auto counted = std::get<PushGradients>(change_of(ChangeKind::push, spec, 1, 2).operation);
  counted.tables[0].counts = Array<const std::uint32_t>::copy_of(std::vector{1U, 2U});
  if (has_dense) {
    make({InitDense{.dense = {whole_tensor("b", {}), whole_tensor("w", {2, 2})},
                    .optimizer = spec.optimizer}});
    make({AssignDense{
        .dense = {DensePart{"v", {3}, 0, halves(2)}, DensePart{"v", {3}, 2, halves(1)}}}});
    counted.dense = {whole_tensor("b", {}), whole_tensor("w", {1, 2})};
    counted.dense[1].rows = Array<const Id>::borrow(std::span(kSampleIds).first(1));
  }
  make({counted});
  if (!has_dense) change_tables(spec, make);
  if (saved == Saved::in_checkpoints) write_checkpoint(node);

  auto assign = std::get<AssignRows>(change_of(ChangeKind::assign, spec, 3, 1).operation);
  assign.steps = 1;
  for (const std::string& slot : slot_names(spec.optimizer)) {
    assign.tables[0].slots.push_back({slot, halves(slot_width(spec.optimizer, spec.dim))});
  }
  make({assign});
  make(change_of(ChangeKind::remove, spec, 2, 1));
  if (saved == Saved::in_checkpoints) {
    const auto bytes = Array<const std::byte>::copy_of(bytes_of("17"));
    return write_checkpoint(node, has_dense ? Extra{{"imported/x", bytes}} : Extra());
  }
  TableSpec settled = spec;
  settled.imported.reset();
  make({CreateTable{settled}});
  if (spec.ttl_steps) make({DropTable{spec.name}});
}

std::string contents_of(ThreadlessNode& node) {
  const Description store = node.ask(Describe{.everything = true});
  std::string all = concat(store.stamp.version);
  const auto add = [&](std::span<const float> values) {
    all += to_hex(checksum(std::as_bytes(values)));
  };
  for (const TableInfo& table : store.tables) {
    all += concat(table.spec.name, table.steps);
    const auto ids = Array<const Id>::borrow(kSampleIds);
    succeeds([&] {
      const ReadReply reply = node.ask(Read{ReadKind::retrieve, {ReadPart{table.ref(), ids}}});
      add(reply.parts[0].rows.rows);
      for (const Slot& slot : reply.parts[0].rows.slots) add(slot.values);
    });
  }
  succeeds([&] {
    for (const Tensor& tensor : node.ask(ReadDense()).tensors) add(tensor.values);
  });
  return all;
}

}  // namespace

Change change_of(ChangeKind kind, const TableSpec& spec, std::size_t first, std::size_t count) {
  TablePart part{TableRef{spec.name}};
  part.ids = Array<const Id>::borrow(std::span(kSampleIds).subspan(first, count));
  if (kind != ChangeKind::remove) part.values = halves(count * spec.dim);
  Change change{empty_operation(kind)};
  change.set_parts({part}, {});
  return change;
}

DensePart whole_tensor(const std::string& name, const Shape& shape) {
  return {name, shape, 0, halves(element_count(name, shape))};
}

const std::vector<std::string>& sample_specs() {
  static const std::vector<std::string> all{
      R"({"dim": 2, "optimizer": {"kind": "sgd", "momentum": 0.5}, "shards": 2})",
      R"({"dim": 1, "optimizer": "adam", "dtype": "bfloat16", "admit_after": 2, "max_rows": 3})",
      R"({"dim": 3, "optimizer": "rowwise_adagrad", "dtype": "float16", "ttl_steps": 2})",
      R"({"dim": 1, "optimizer": "ftrl", "admit_after": 3, "max_pending": 2})",
      R"({"dim": 2, "optimizer": "adagrad", "imported": {"least_vocabulary": null}})"};
  return all;
}

std::vector<Archive> sample_stores(Saved saved) {
  std::vector<Archive> stores;
  for (const std::string& spec : sample_specs()) {
    const auto files = std::make_shared<testing::MemoryFiles>();
    ThreadlessNode node(files, durable_settings());
    write_sample(node, parse_spec("t", spec), stores.size() % 2 == 0, saved);
    stores.push_back(Archive::of(*files));
  }
  return stores;
}

void use_store(ThreadlessNode& node) {
  const auto attempt = [&](auto request) { succeeds([&] { node.ask(request); }); };
  const Description store = node.ask(Describe{.everything = true, .usage = true});
  for (const TableInfo& table : store.tables) {
    attempt(Scan{table.ref()});
    attempt(change_of(ChangeKind::push, table.spec, 0, 3));
    attempt(change_of(ChangeKind::remove, table.spec, 3, 1));
  }
  for (const auto& [name, shape] : store.dense) {
    attempt(Change{PushGradients{.dense = {whole_tensor(name, shape)}}});
  }
  for (const TableInfo& draft : store.drafts)
    attempt(Change{PublishDrafts{{{draft.ref(), IfTaken::merge}}}});
  attempt(Change{AlterTable{"v", R"({"optimizer": "adagrad", "max_rows": null})"}});
  attempt(Change{AlterTable{"t", R"({"adopt": "adam", "restart": true})"}});
  attempt(Change{CreateTable{{.name = "new", .dim = 1}}});
}

void check_comes_back(ThreadlessNode& node, const testing::MemoryFiles& files,
                      const StoreSettings& settings) {
  must_succeed("starting again", [&] {
    ThreadlessNode again(files.after_kill(), settings);
    require(contents_of(again) == contents_of(node), "the store came back changed");
  });
}

void open_and_use(const Archive& archive, StoreSettings settings) {
  const auto files = archive.in_memory();
  settings.shards = 1 + (archive.variant >> 7U);
  if (!settings.cluster.is_single()) {
    const NodeContext context = context_on(files, settings);
    Progress progress;
    lock_directories(context);
    open_store(context, progress);
    return;
  }
  ThreadlessNode node(files, settings);
  use_store(node);
  const unsigned ending = (archive.variant >> 5U) % 4;
  if (ending == 0 || (ending == 1 && !succeeds([&] { write_checkpoint(node); }))) return;
  check_comes_back(node, *files, settings);
}

StoreSettings sample_cluster_settings(NodeNumber node) {
  StoreSettings settings = durable_settings();
  settings.cluster = ClusterMap({{"a", "nowhere"}, {"b", "nowhere"}});
  settings.node = node;
  settings.storage.data_dir = "/" + settings.cluster.nodes()[node].name;
  settings.storage.checkpoint_dir = "/checkpoints";
  return settings;
}

}  // namespace embank::fuzz
