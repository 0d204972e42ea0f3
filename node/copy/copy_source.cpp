#include "node/copy/copy_source.h"

#include "core/cluster/address.h"
#include "core/model/access.h"
#include "core/model/errors.h"
#include "storage/checkpoint/log_ahead.h"

namespace embank {
namespace {

class FolderSource final : public CopySource {
 public:
  FolderSource(const CopyOptions& options, const CopyTerminal& terminal)
      : options_(options), terminal_(terminal) {}

  void catch_up() override {
    // A log lies on a node's own disk, and not at a URL.
    if (options_.source.files) return;
    LocatedCheckpoint located;
    const auto failure = failure_of([&] { located = locate_beside_log(*files_, path()); });
    if (options_.watch) {
      if (!located.doubt.empty()) terminal_.warn(located.doubt);
    } else if (failure) {
      throw Error(*failure);
    } else if (!located.doubt.empty()) {
      throw invalid_argument(located.doubt, ". Or give the store's address as SOURCE, which does ",
                             "that. To copy the checkpoint as it is, name it: ",
                             printable(located.directory.native()));
    }
  }

  std::string fingerprint() override {
    const Path place = GivenPath(*files_, path()).path;
    std::string text = place;
    for (const std::string& name : files_->list(place)) {
      if (name.ends_with(kPartial) || name.starts_with('.')) continue;
      text += "/" + name;
      if (name == kRestoreNoteName || name == kTagsName) text += files_->read_all(place / name);
    }
    return text;
  }

  CopyPlan plan() override {
    CopyPlan plan = plan_copy(files_, path());
    const Path folder = plan.newest.newest().directory.parent_path();
    if (folder == place_of(options_.dest)) {
      throw invalid_argument("SOURCE already lies in ", printable(folder.native()),
                             ", so there would be no second copy: give another folder as DEST");
    }
    return plan;
  }

 private:
  // If the path is a link, a checkpoint's ancestors lie beside its target.
  static Path place_of(const CopyEnd& end) {
    return end.files ? end.path : without_links(normal_path(end.path));
  }

  Path path() const { return place_of(options_.source); }

  const CopyOptions& options_;
  const CopyTerminal& terminal_;
  std::shared_ptr<FileSystem> files_ =
      options_.source.files ? options_.source.files : local_file_system();
};

class NodeSource final : public CopySource {
 public:
  NodeSource(Store store, bool full) : store_(std::move(store)), full_(full) {}

  void catch_up() override {
    store_.checkpoint({}, CheckpointOptions{.full = full_, .purpose = CheckpointPurpose::backup});
  }

  std::string fingerprint() override {
    std::string text;
    for (const CheckpointInfo& each : store_.checkpoints()) {
      text += concat(each.id, each.abandoned, each.tags.size(), join(each.tags), "\n");
    }
    return text;
  }

  CopyPlan plan() override {
    // The list comes first, so that nothing in it is later than the newest.
    const std::vector<CheckpointInfo> listed = store_.checkpoints();
    const CheckpointChain newest = store_.at().chain();
    CopyPlan plan{.source = CopyPlan::Source::node,
                  .newest = newest,
                  .history = newest.newest().manifest.history};
    for (const CheckpointInfo& each : listed) {
      for (const std::string& tag : each.tags) plan.tags[tag] = std::stoull(each.id, nullptr, 16);
      if (each.tags.empty() && !each.is_newest_save) continue;
      plan.others.emplace_back([this, id = each.id] { return store_.at({}, id).chain(); });
    }
    return plan;
  }

 private:
  Store store_;
  bool full_;
};

}  // namespace

bool is_node_address(const Path& text) {
  std::error_code ignored;
  return !failure_of([&] { Address::parse(text.native()); }) &&
         !std::filesystem::exists(text, ignored);
}

std::unique_ptr<CopySource> open_copy_source(const CopyOptions& options,
                                             const CopyTerminal& terminal, ClientOptions client) {
  if (options.source.files || !is_node_address(options.source.path)) {
    return std::make_unique<FolderSource>(options, terminal);
  }
  if (options.timeout) client.timeout = std::chrono::duration<double>(*options.timeout);
  if (options.token_file) client.token = read_token_file("--token-file", *options.token_file);
  client.ca_file = options.ca_file;
  return std::make_unique<NodeSource>(
      Store::connect(options.source.path.native(), std::move(client)), options.full);
}

}  // namespace embank
