// The manifests, history.json and .folder-id of a folder of checkpoints.
#include "node/serving/followed_folder.h"
#include "tests/fuzz/mutations.h"
#include "tests/fuzz/sealing.h"
#include "tests/fuzz/workloads.h"

namespace embank::fuzz {
namespace {

template <class Parse>
void check_round_trip(const Path& path, const std::string& text, Parse parse) {
  const std::string written = to_file_text(parse(path, text));
  const auto again = must_succeed("reading what was written", [&] { return parse(path, written); });
  require(to_file_text(again) == written, "a file reads back as another");
}

void look_at_folder(const Archive& archive) {
  const NodeContext context = context_on(archive.in_memory(), durable_settings());
  FileSystem& files = *context.files;
  folder_id(files, context.checkpoints());
  if (archive.variant % 4 == 1) {
    FollowedFolder(files, "/data").survey(nullptr);
    locate_checkpoint(files, "/data");
    return;
  }
  const CheckpointFolder folder(files, context.checkpoints());
  succeeds([&] { folder.origin(); });
  succeeds([&] { folder.find({.version = archive.variant / 4}); });
  folder.prune(files, 1);
  record_restore(context, &folder.find({}).manifest);
}

void run_manifests(std::string_view input) {
  const Archive archive = Archive::unpack(input);
  if (archive.variant % 2 == 1) return look_at_folder(archive);
  for (const auto& [path, text] : archive.files) {
    if (path.ends_with(kManifestName)) check_round_trip(path, text, parse_manifest);
    if (path.ends_with(kRestoreNoteName)) check_round_trip(path, text, parse_restore_note);
  }
}

std::vector<std::string> manifest_seeds(const Path& repository) {
  std::vector<Archive> stores = sample_stores(Saved::in_checkpoints);
  Archive& restored = stores.emplace_back();
  for (const auto& [path, bytes] :
       Archive::of_real_folder(repository / "tests/python/samples/format-1").files) {
    restored.files["/data" + path] = bytes;
  }
  restored.files["/data/checkpoints/.folder-id"] = to_hex(1);

  std::vector<std::string> seeds;
  for (Archive& store : stores) {
    std::erase_if(store.files, [](const auto& file) {
      return file.first.ends_with(".safetensors") || file.first.starts_with("/data/log/");
    });
    for (const auto& file : store.files) {
      if (file.first.ends_with(".json")) seeds.push_back(Archive{0, {file}}.pack());
    }
    for (const int variant : {1, 3}) {
      store.variant = variant;
      seeds.push_back(store.pack());
    }
  }
  return seeds;
}

void mutate_manifests(std::string& input, Dice& dice) {
  Archive archive = Archive::unpack(input);
  if (archive.files.empty() || dice.one_in(20)) {
    archive.mutate_layout(dice);
  } else {
    std::string& text = dice.pick(archive.files).second;
    mutate_json_text(text, dice);
    if (!dice.one_in(20)) reseal_json(text);
  }
  input = archive.pack();
}

}  // namespace

const Target kManifestTarget{"manifest", run_manifests, manifest_seeds, mutate_manifests};

}  // namespace embank::fuzz
