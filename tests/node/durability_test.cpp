// Whole stores on files that fail, lose power and rot. Each case must end in the old state, the new
// state or a named error.
#include <numeric>
#include <set>
#include <thread>

#include "actors/durability/wal_client.h"
#include "core/specs/spec_json.h"
#include "node/embedded/local_store.h"
#include "storage/fs/direct_pace.h"
#include "tests/support/checks.h"
#include "tests/support/memory_files.h"

namespace embank::testing {
namespace {

using Files = std::shared_ptr<MemoryFiles>;

Store open(const Files& files, Durability durability, const std::string& data = "/d",
           const std::string& restore = "") {
  NodeConfig config = load_config({}, {.shards = 2, .data_dir = data, .listens = false});
  config.store.storage.durability = durability;
  config.store.storage.restore = restore;
  config.store.storage.keep = 1;
  return local_client(start_engine(config, {files, [](const std::string&) {}}));
}

// All that a store holds, but for its version.
std::string contents_of(const Store& store) {
  std::ostringstream text;
  text << std::hexfloat;
  for (const std::string& name : store.tables()) {
    const Table table = store.table(name);
    const Rows rows = table.retrieve(std::array<Id, 6>{0, 1, 2, 3, -1, INT64_MIN});
    text << ", " << name << to_text(table.spec()) << " " << table.size() << " " << table.steps();
    for (const float value : rows.rows) text << " " << value;
    for (const Slot& slot : rows.slots) {
      for (const float value : slot.values) text << " " << value;
    }
  }
  failure_of([&] {
    const DenseSnapshot dense = store.pull_dense().value();
    for (const float value : dense.tensors.at(0).values) text << " " << value;
  });
  return text.str();
}

std::string state_of(const Store& store) {
  return concat("version ", store.version(), contents_of(store));
}

// A load that fails takes versions for its draft, so this state has none.
std::string contents_and_tags_of(const Store& store) {
  std::map<std::string, std::uint64_t> steps;
  for (const CheckpointInfo& checkpoint : store.checkpoints()) {
    for (const std::string& tag : checkpoint.tags)
      steps[tag] = store.at({}, tag).store().table("a").steps();
  }
  std::string text = contents_of(store);
  for (const auto& [tag, count] : steps) text += concat(", tag ", tag, " at step ", count);
  return text;
}

struct Action {
  enum class Kind : std::uint8_t { change, checkpoint, restore };

  Kind kind;
  std::function<void(const Store&)> run;
};

struct Script {
  std::vector<Action> actions;
  std::string (*state)(const Store&) = nullptr;
};

constexpr std::array<Id, 4> kIds{1, -1, INT64_MIN, 2};
constexpr std::array kValues{1.0F, -2.0F, 3.0F, 0.5F};

Action change(std::function<void(const Store&)> run) {
  return {Action::Kind::change, std::move(run)};
}

Action create(const char* name) {
  return change([=](const Store& store) {
    store.create_table({name, 1, Optimizer::adagrad(0.5)});
  });
}

// Every kind of change to rows, a full checkpoint, increments, pruning and a restore.
Script training() {
  using Kind = Action::Kind;
  const auto push = [](std::size_t count) {
    return Action{Kind::change, [=](const Store& store) {
                    store.push({{Gradient{{"a", std::span(kIds).first(count)},
                                          std::span(kValues).first(count)}},
                                {TensorView{"w", {4}, kValues}}});
                  }};
  };
  const auto checkpoint = [](bool full) {
    return Action{
        Kind::checkpoint, [=](const Store& store) {
          store.checkpoint({{"note", Array<const std::byte>::copy_of(bytes_of("x"))}}, full);
        }};
  };
  return {{create("a"),
           change([](const Store& store) {
             store.init_dense({TensorView{"w", {4}, kValues}}, Optimizer::adam(1));
           }),
           push(4),
           checkpoint(false),
           create("b"),
           push(1),
           change([](const Store& store) { store.table("a").remove(std::span(kIds).last(1)); }),
           checkpoint(false),
           change([](const Store& store) { store.table("b").assign(kIds, kValues); }),
           {Kind::restore, [](const Store& store) { store.restore(); }},
           change([](const Store& store) { store.drop_table("b"); }),
           checkpoint(true),
           push(2),
           checkpoint(false),
           push(3),
           push(4)},
          state_of};
}

// Alters, a rename and loads, and then tags, and a restore that is undone.
Script table_changes() {
  using Kind = Action::Kind;
  const Action push = change([](const Store& store) { store.table("a").push(kIds, kValues); });
  const auto alter = [](const char* options) {
    return change([=](const Store& store) { store.table("a").alter_from_json(options); });
  };
  const auto load = [](const char* name, IfTaken if_taken) {
    return change([=](const Store& store) {
      TableSpec spec = store.table("a").spec();
      spec.name = name;
      const Draft draft = store.create_draft(spec);
      draft.assign(std::array<Id, 2>{2, 3}, std::span(kValues).first(2), {}, 9);
      store.publish({{&draft, if_taken}});
    });
  };
  const auto tag = [](const char* name) {
    return Action{Kind::checkpoint, [=](const Store& store) {
                    store.checkpoint({}, CheckpointOptions{.tag = name});
                  }};
  };
  const auto undo = [](const Store& store) {
    const std::vector<CheckpointInfo> all = store.checkpoints(true);
    const auto kept = std::ranges::find_if(all, [](const CheckpointInfo& each) {
      return each.abandoned && each.purpose == CheckpointPurpose::undo;
    });
    REQUIRE((kept != all.end()));
    store.restore({}, kept->id);
  };
  return {{create("a"),
           create("b"),
           push,
           tag("first"),
           alter(R"({"optimizer": "adam", "dtype": "bfloat16", "max_rows": 9})"),
           push,
           load("a", IfTaken::merge),
           load("b", IfTaken::replace),
           tag("best"),
           change([](const Store& store) { store.rename_table("b", "c"); }),
           alter(R"({"optimizer": "sgd", "max_rows": null})"),
           {Kind::restore, [](const Store& store) { store.restore({}, "first"); }},
           {Kind::restore, undo},
           push,
           tag("best"),
           {Kind::checkpoint, [](const Store& store) { store.untag("first"); }},
           load("d", IfTaken::keep)},
          contents_and_tags_of};
}

// Before the script, and after each of its actions.
std::vector<std::string> states_of_a_good_run(const Script& script) {
  const Store store = open(std::make_shared<MemoryFiles>(), Durability::log);
  std::vector<std::string> states{script.state(store)};
  for (const Action& action : script.actions) {
    action.run(store);
    states.push_back(script.state(store));
  }
  return states;
}

struct Run {
  Files killed;
  std::set<std::string> acknowledged;  // The states that the last answers allow.
  std::set<std::string> saved;         // The same, by checkpoints and restores alone.
  bool met_fault = false;
};

// Runs the script up to its first error.
Run run_with(const Script& script, MemoryFiles::Fault fault, Durability durability,
             const std::vector<std::string>& states) {
  const auto files = std::make_shared<MemoryFiles>();
  files->set_fault(fault);
  Run run{nullptr, {states[0]}, {states[0]}};
  std::optional<Store> store;
  std::size_t done = 0;
  const std::vector<Action>& actions = script.actions;
  const std::optional<Error> error = failure_of([&] {
    store = open(files, durability);
    for (const Action& action : actions) {
      const bool saves = action.kind != Action::Kind::change;
      try {
        action.run(*store);
      } catch (const Error& thrown) {
        // A change that is refused must stay so. The others may have reached the disk.
        if (saves || dynamic_cast<const UnknownOutcome*>(&thrown) != nullptr) {
          run.acknowledged.insert(states[done + 1]);
        }
        // A restore first saves the state that it abandons, and a tag follows its checkpoint.
        if (saves) run.saved.insert({states[done], states[done + 1]});
        throw;
      }
      run.acknowledged = {states[++done]};
      if (saves) run.saved = run.acknowledged;
    }
  });
  run.killed = files->after_kill();
  run.met_fault = files->fault_was_met();
  if (!error) return run;
  INFO(std::string(error->what()));
  REQUIRE(std::string(error->what()).find('/') != std::string::npos);
  if (!store) return run;

  // The store is as it was and works on, or else it says that it serves no more.
  files->set_fault({});
  std::vector<std::string> seen;
  const std::optional<Error> refusal = failure_of([&] {
    seen.push_back(script.state(*store));
    // A tag may have been given or removed although the sync of its folder failed.
    if (seen[0] != states[done] && actions[done].kind == Action::Kind::checkpoint) ++done;
    for (const Action& action : std::span(actions).subspan(done)) action.run(*store);
    seen.push_back(script.state(*store));
    store->close();
  });
  if (refusal) {
    INFO(std::string(refusal->what()));
    REQUIRE(std::string(refusal->what()).find("until it is opened again") != std::string::npos);
    REQUIRE_FALSE(fault.disk_full);
    return run;
  }
  REQUIRE(seen == std::vector{states[done], states.back()});
  REQUIRE(script.state(open(files->after_power_loss(0), durability)) == states.back());
  return run;
}

void sweep(const Script& script, Durability durability, MemoryFiles::Fault fault) {
  const std::vector<std::string> states = states_of_a_good_run(script);
  for (fault.at = 1;; ++fault.at) {
    INFO(std::string(durability_name(durability)), ", operation ", fault.at);
    const Run run = run_with(script, fault, durability, states);
    const auto& allowed = durability == Durability::checkpoint ? run.saved : run.acknowledged;
    const Files restarted = run.killed->after_kill();
    const Store store = open(restarted, durability);
    const std::string served = script.state(store);
    REQUIRE(allowed.contains(served));
    if (durability != Durability::log) {
      REQUIRE(script.state(open(restarted->after_power_loss(0), durability)) == served);
      for (const std::uint64_t seed : {std::size_t{0}, fault.at}) {
        REQUIRE(
            allowed.contains(script.state(open(run.killed->after_power_loss(seed), durability))));
      }
    } else {
      // What was never synced may be gone, but no checkpoint is, and nothing is made up.
      std::string state;
      const auto error = failure_of(
          [&] { state = script.state(open(run.killed->after_power_loss(0), durability)); });
      REQUIRE((error ? error->kind() == ErrorKind::corrupt_checkpoint : run.saved.contains(state)));
    }
    if (!run.met_fault) break;
  }
  CHECK(fault.at > 50);
}

TEST_CASE("the Nth file operation fails, and all after it") {
  for (const auto durability : {Durability::fsync, Durability::log, Durability::checkpoint}) {
    sweep(training(), durability, {.lasts = true});
  }
}

TEST_CASE("the Nth file operation fails amid alters, loads, tags and restores") {
  sweep(table_changes(), Durability::fsync, {.lasts = true});
}

TEST_CASE("the Nth file operation alone fails") {
  sweep(training(), Durability::fsync, {});
}

TEST_CASE("the disk fills at the Nth operation that takes room") {
  for (const Script& script : {training(), table_changes()})
    sweep(script, Durability::fsync, {.lasts = true, .disk_full = true});
}

Files after_the_script() {
  const auto files = std::make_shared<MemoryFiles>();
  const Store store = open(files, Durability::log);
  for (const Action& action : training().actions) action.run(store);
  return files->after_kill();
}

TEST_CASE(
    "a start, or one from another store's checkpoint, that fails at any point can be repeated") {
  const std::vector<std::string> states = states_of_a_good_run(training());
  const Files source = after_the_script();
  for (const bool importing : {false, true}) {
    const auto start = [&](const Files& files) {
      return importing ? open(files, Durability::fsync, "/new", "/d/checkpoints/000005-v8")
                       : open(files, Durability::fsync);
    };
    const std::string wanted = importing ? states.end()[-3] : states.back();
    bool met_fault = true;
    for (std::size_t at = 1; met_fault; ++at) {
      INFO("importing ", importing, ", operation ", at);
      const Files files = source->after_kill();
      files->set_fault({at, true});
      failure_of([&] {
        const Store store = start(files);
        met_fault = files->fault_was_met();
        files->set_fault({1, true});
      });
      REQUIRE(state_of(start(files->after_kill())) == wanted);
      if (importing) REQUIRE(state_of(start(files->after_power_loss(0))) == wanted);
    }
  }
}

TEST_CASE("each file in turn is flipped, cut or lost") {
  const std::vector<std::string> states = states_of_a_good_run(training());
  const Files good = after_the_script();
  std::size_t refusals = 0;
  for (const Path& file : good->all_files()) {
    const auto check = [&](const char* how, std::size_t at, auto damage) {
      INFO(file.string(), " ", std::string(how), " at ", at);
      const Files files = good->after_kill();
      damage(*files);
      std::string state;
      const auto error = failure_of([&] {
        const Store store = open(files, Durability::log);
        state = state_of(store);
        store.at().verify();
      });
      if (error) {
        INFO(std::string(error->what()));
        REQUIRE(error->kind() == ErrorKind::corrupt_checkpoint);
        REQUIRE(std::string(error->what()).find(file.string()) != std::string::npos);
        ++refusals;
      } else if (state != states.back()) {
        // Only the log's end may go: its last record, or all from a cut on.
        REQUIRE(file.extension() == ".log");
        REQUIRE((state == states.end()[-2] || (state == states.end()[-3] && how[0] == 'c')));
      } else if (file.parent_path().filename() >= "000005") {
        // The earlier checkpoints are there only so that the restore can be undone.
        REQUIRE(file.extension() != ".safetensors");
        REQUIRE(file.filename() != "manifest.json");
      }
    };
    const std::size_t size = good->content(file).size();
    for (std::size_t at = 0; at < size;
         at += at + 48 >= size || file.extension() == ".log" ? 3 : 41) {
      check("flipped", at, [&](MemoryFiles& files) {
        std::as_writable_bytes(std::span(files.content(file)))[at] ^= std::byte(1U << at % 8);
      });
      check("cut", at, [&](MemoryFiles& files) { files.content(file).resize(at); });
    }
    check("lost", 0, [&](MemoryFiles& files) { files.remove(file); });
  }
  CHECK(refusals > 1000);
}

TEST_CASE("no call sees a version before it is synced, and waiting changes share a sync") {
  const auto files = std::make_shared<MemoryFiles>();
  NodeConfig config = load_config({}, {.data_dir = "/d", .durability = "fsync", .listens = false});
  const auto engine = start_engine(config, {files});
  const Store store = local_client(engine);
  const Table table = store.create_table({"t", 1, Optimizer::sgd(1), Initializer::zeros()});
  const Store impatient = local_client(engine, {.timeout = std::chrono::milliseconds(100)});
  const std::array<Id, 1> ids{1};
  const std::size_t before = files->syncs();
  {
    std::vector<std::jthread> pushers(16);
    const auto stalled = files->stall_syncs();
    for (auto& pusher : pushers) pusher = std::jthread([&] { table.push(ids, std::array{1.0F}); });
    Version seen = 1;
    while (seen == 1 && !failure_of([&] { seen = impatient.version(); })) std::this_thread::yield();
    CHECK(seen == 1);
  }
  CHECK(table.pull(ids)[0] == -16);
  CHECK(files->syncs() - before < 16);
}

TEST_CASE("a large push that is applied during its write is seen only if the log has it") {
  constexpr std::uint32_t kDim = 4096;
  std::vector<Id> ids(128);  // 2 MiB.
  std::iota(ids.begin(), ids.end(), 0);
  const std::vector<float> ones(ids.size() * kDim, 1);
  std::set<std::string> outcomes;
  for (std::size_t operation = 1; true; ++operation) {
    CAPTURE(operation);
    const auto files = std::make_shared<MemoryFiles>();
    const Store store = open(files, Durability::log);
    const Table table = store.create_table({"t", kDim, Optimizer::sgd(1), Initializer::zeros()});
    files->set_fault({.at = operation});
    const std::optional<Error> failure = failure_of([&] { table.push(ids, ones); });
    const std::vector<float> kept =
        to_vector(open(files->after_kill(), Durability::log).table("t").pull(ids));
    CHECK(kept == std::vector<float>(ones.size(), failure ? 0 : -1));
    // A store whose log has failed must not show what it has applied.
    std::vector<float> seen = kept;
    const bool has_stopped = failure_of([&] { seen = to_vector(table.pull(ids)); }).has_value();
    CHECK(seen == kept);
    outcomes.insert(has_stopped ? "stopped" : failure ? "refused" : "applied");
    if (!files->fault_was_met()) break;
  }
  CHECK(outcomes.contains("stopped"));
  CHECK(outcomes.contains("applied"));
}

TEST_CASE("a full disk refuses a large push, and the store goes on") {
  constexpr std::uint32_t kDim = 4096;
  std::vector<Id> ids(128);
  std::iota(ids.begin(), ids.end(), 0);
  const std::vector<float> ones(ids.size() * kDim, 1);
  const auto files = std::make_shared<MemoryFiles>();
  const Store store = open(files, Durability::log);
  const Table table = store.create_table({"t", kDim, Optimizer::sgd(1), Initializer::zeros()});
  files->fill_disk("/d");
  CHECK(failure_of([&] { table.push(ids, ones); }).value().kind() == ErrorKind::out_of_capacity);
  files->fill_disk("");
  table.push(ids, ones);
  CHECK(to_vector(table.pull(ids)) == std::vector<float>(ones.size(), -1));
}

TEST_CASE("changes wait when the rows saved for a checkpoint reach their bound") {
  constexpr std::uint32_t kDim = 4096;
  constexpr std::size_t kRows = 512;  // 8 MiB.
  const auto files = std::make_shared<MemoryFiles>();
  NodeConfig config = load_config({}, {.shards = 1, .listens = false});
  config.store.storage.checkpoint_dir = "/c";
  const auto engine = start_engine(config, {files});
  const Store store = local_client(engine);
  const Table table = store.create_table({"t", kDim, Optimizer::sgd(1), Initializer::zeros()});
  const std::vector<float> ones(kRows * kDim, 1);
  const auto batch = [](std::size_t number) {
    std::vector<Id> ids(kRows);
    std::iota(ids.begin(), ids.end(), number * kRows);
    return ids;
  };
  constexpr std::size_t kBatches = 12;
  for (std::size_t i = 0; i < kBatches; ++i) table.push(batch(i), ones);

  const Table impatient = local_client(engine, {.timeout = std::chrono::seconds(2)}).table("t");
  auto stalled = files->stall_writes();
  const PendingCheckpoint pending = store.begin_checkpoint();
  std::size_t pushed = 0;
  while (pushed < kBatches && !failure_of([&] { impatient.push(batch(pushed), ones); })) ++pushed;
  CHECK(pushed >= 5);
  CHECK(pushed <= 8);
  stalled.unlock();
  CHECK(pending.wait().version == 1 + kBatches);
  store.restore({}, {}, {.force = true});
  for (std::size_t i = 0; i < kBatches; ++i) {
    CHECK(to_vector(table.pull(batch(i))) == std::vector<float>(ones.size(), -1));
  }
}

TEST_CASE("the log's limit grows with the store as far as its disk allows, unless it is stated") {
  constexpr std::uint64_t kGiB = std::uint64_t{1} << 30;
  CHECK(log_limit({}, kGiB / 4, 1000 * kGiB) == 4 * kGiB);
  CHECK(log_limit({}, 10 * kGiB, 1000 * kGiB) == 80 * kGiB);
  CHECK(log_limit({}, 10 * kGiB, 110 * kGiB) == 25 * kGiB);
  CHECK(log_limit({}, 10 * kGiB, 0) == 4 * kGiB);
  CHECK(log_limit({.max_log_bytes = 4 * kGiB}, 10 * kGiB, 1000 * kGiB) == 4 * kGiB);
}

TEST_CASE("direct I/O stays on a fast disk, and is tried ever more rarely on a slow one") {
  constexpr std::uint64_t kBytes = std::uint64_t{4} << 20;
  DirectPace pace;
  const auto direct_writes_of_1000 = [&](std::chrono::milliseconds each) {
    int direct = 0;
    for (int i = 0; i < 1000; ++i) {
      if (!pace.allows(kBytes)) continue;
      pace.took(kBytes, each);
      ++direct;
    }
    return direct;
  };
  CHECK(direct_writes_of_1000(std::chrono::milliseconds(1)) == 1000);
  CHECK(direct_writes_of_1000(std::chrono::milliseconds(14)) < 10);
  CHECK(direct_writes_of_1000(std::chrono::milliseconds(1)) > 700);
}

}  // namespace
}  // namespace embank::testing
