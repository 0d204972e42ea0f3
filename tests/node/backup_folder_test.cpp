// A copy into a folder whose disk fails and loses power.
#include "storage/copy/backup_folder.h"

#include "node/embedded/local_store.h"
#include "tests/support/checks.h"
#include "tests/support/memory_files.h"

namespace embank::testing {
namespace {

constexpr const char* kBackup = "/backup";

// A store that was restored to the second of three checkpoints. The third has a tag.
CopyPlan plan_of_restored_store() {
  const auto files = std::make_shared<MemoryFiles>();
  const NodeConfig config = load_config({}, {.shards = 2, .data_dir = "/d", .listens = false});
  const Store store = local_client(start_engine(config, {files, [](const std::string&) {}}));
  store.create_table({"a", 1});
  const auto step = [&](const CheckpointOptions& options) {
    store.push({{Gradient{{"a", std::array<Id, 2>{1, 2}}, std::array{1.0F, 2.0F}}}});
    return store.checkpoint({}, options);
  };
  step({});
  const CheckpointInfo second = step({});
  step({.tag = "late"});
  store.restore({}, second.id);
  return plan_copy(files->after_kill(), "/d/checkpoints");
}

void back_up(const CopyPlan& plan, const std::shared_ptr<MemoryFiles>& files) {
  Progress progress;
  BackupFolder(files, kBackup,
               {.tuning = {.piece_bytes = 1000},
                .on_copied = [](const StoredCheckpoint&, const Path&, CopiedCheckpoint) {},
                .warn = [](const std::string&) {}})
      .update(plan, progress);
}

void check_backup(const CopyPlan& plan, const std::shared_ptr<MemoryFiles>& files, bool is_done) {
  const CheckpointFolder folder(*files, kBackup);
  REQUIRE(folder.problems().empty());
  Progress progress;
  for (const StoredCheckpoint& each : folder.all()) {
    CheckpointChain(files, each.directory).verify(progress);
  }
  const Manifest& newest = plan.newest.newest().manifest;
  if (!folder.all().empty()) REQUIRE(folder.find({}).manifest.version <= newest.version);
  for (const auto& tag : folder.tags()) REQUIRE(folder.has(tag.second));
  if (!is_done) return;
  REQUIRE(folder.find({}).manifest.id == newest.id);
  REQUIRE(folder.tags() == plan.tags);
  for (const Path& file : files->all_files()) {
    REQUIRE(file.native().find(kPartial) == std::string::npos);
  }
}

TEST_CASE("a copy whose Nth file operation fails publishes only what is whole, and can go on") {
  const CopyPlan plan = plan_of_restored_store();
  REQUIRE(plan.tags.size() == 1);
  for (std::size_t at = 1;; ++at) {
    INFO("operation ", at);
    const auto files = std::make_shared<MemoryFiles>();
    files->set_fault({.at = at, .lasts = true});
    const bool is_done = !failure_of([&] { back_up(plan, files); });
    for (const auto& left :
         {files->after_kill(), files->after_power_loss(0), files->after_power_loss(at)}) {
      check_backup(plan, left, is_done);
      back_up(plan, left);
      check_backup(plan, left->after_power_loss(0), true);
    }
    if (files->fault_was_met()) continue;
    REQUIRE(is_done);
    break;
  }
}

// A real disk may take the second sync of such a file for a success, and not have its bytes.
TEST_CASE("a copy that meets one failure leaves no file that is not synced") {
  const CopyPlan plan = plan_of_restored_store();
  for (std::size_t at = 1;; ++at) {
    INFO("operation ", at);
    const auto files = std::make_shared<MemoryFiles>();
    files->set_fault({.at = at});
    failure_of([&] { back_up(plan, files); });
    if (!files->fault_was_met()) break;
    const std::vector<Path> left = files->all_files();
    for (const Path& file : left) {
      for (Path place = file; place.has_relative_path(); place = place.parent_path()) {
        files->sync_directory(place.parent_path());
      }
    }
    const auto on_disk = files->after_power_loss(0);
    for (const Path& file : left) REQUIRE(on_disk->read_all(file) == files->read_all(file));
  }
}

}  // namespace
}  // namespace embank::testing
