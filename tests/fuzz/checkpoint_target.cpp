// Whole checkpoints: read in place, loaded by a store or a cluster's node, and served by a
// follower.
#include "node/serving/version_loader.h"
#include "storage/checkpoint/checkpoint_table.h"
#include "tests/fuzz/mutations.h"
#include "tests/fuzz/sealing.h"
#include "tests/fuzz/workloads.h"

namespace embank::fuzz {
namespace {

enum class Use : std::uint8_t { start, read_in_place, follow, restore, join_cluster, count };

void read_in_place(const CheckpointChain& chain) {
  Progress progress;
  succeeds([&] { chain.verify(progress); });
  succeeds([&] { chain.dense(); });
  succeeds([&] { chain.extra(); });
  for (const StoredTable& stored : chain.newest().manifest.tables) {
    CheckpointTable table(chain, stored);
    table.size();
    table.read(kSampleIds, allocate_rows(stored.spec, kSampleIds.size(), true));
    std::uint64_t cursor = 0;
    do {
      table.scan(0, cursor);
    } while (cursor != 0);
  }
}

void ask_follower(const ServedVersion& served) {
  const auto attempt = [&]<class Request>(const Request& request) {
    typename Request::Reply reply;
    succeeds([&] { answer(served, request, reply); });
  };
  attempt(Describe{.everything = true, .usage = true});
  attempt(ReadDense());
  for (const ServedTable& table : served.tables) {
    const auto ids = Array<const Id>::borrow(kSampleIds);
    attempt(Read{ReadKind::pull, {ReadPart{table.info.ref(), ids}}});
    if (!served.has_overlays()) attempt(Scan{table.info.ref()});
  }
}

// A link at a time, and then the whole chain over what it serves.
void follow(const NodeContext& context, std::span<const StoredCheckpoint> links) {
  FairMutex reads;
  Progress progress;
  std::shared_ptr<ServedVersion> served;
  const auto move_to = [&](std::span<const StoredCheckpoint> next) {
    ChainReader reader(*context.files, next);
    served = load_version(context, served.get(), reader, reads, progress);
    ask_follower(*served);
    served = served->folded(reads, progress);
  };
  for (const StoredCheckpoint& link : links) move_to({&link, 1});
  move_to(links);
}

void run_checkpoints(std::string_view input) {
  const Archive archive = Archive::unpack(input);
  StoreSettings settings = durable_settings();
  const auto use = static_cast<Use>(archive.variant % 8 % static_cast<int>(Use::count));
  if (use == Use::read_in_place || use == Use::follow) {
    const NodeContext context = context_on(archive.in_memory(), settings);
    const CheckpointChain chain(context.files,
                                locate_checkpoint(*context.files, context.checkpoints()));
    return use == Use::follow ? follow(context, chain.links()) : read_in_place(chain);
  }
  if (use == Use::restore) {
    settings.storage.restore = std::exchange(settings.storage.checkpoint_dir, "/own");
  }
  if (use == Use::join_cluster) {
    settings.cluster = sample_cluster_settings(0).cluster;
    settings.node = archive.variant / 8 % 2;
  }
  open_and_use(archive, settings);
}

std::vector<std::string> checkpoint_seeds(const Path&) {
  std::vector<std::string> seeds;
  for (Archive& store : sample_stores(Saved::in_checkpoints)) {
    std::erase_if(store.files, [](const auto& file) {
      return !file.first.ends_with(".safetensors") && !file.first.ends_with(".json");
    });
    for (const auto& file : store.files) {
      if (file.first.ends_with(".safetensors")) reseal_tensor_file(store, file.first);
    }
    for (const int variant : {0, 1, 2, 3, 4, 12, 32, 192}) {
      store.variant = variant;
      seeds.push_back(store.pack());
    }
  }
  return seeds;
}

void mutate_tensor_file(std::string& file, Dice& dice) {
  constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);
  if (file.size() < kLengthBytes || dice.one_in(20)) return mutate_bytes(file);
  std::string header = file.substr(kLengthBytes, word_at(file, 0));
  std::string data = file.substr(kLengthBytes + header.size());
  dice.one_in(2) ? mutate_json_text(header, dice) : mutate_words(data, dice);
  file = word_bytes(header.size()) + header + data;
}

void mutate_checkpoints(std::string& input, Dice& dice) {
  Archive archive = Archive::unpack(input);
  if (archive.files.empty() || dice.one_in(15)) {
    archive.mutate_layout(dice);
  } else if (auto& [path, bytes] = dice.pick(archive.files); path.ends_with(".json")) {
    mutate_json_text(bytes, dice);
    reseal_json(bytes);
  } else {
    if (dice.one_in(20)) bytes = dice.pick(archive.files).second;
    mutate_tensor_file(bytes, dice);
    if (!dice.one_in(20)) reseal_tensor_file(archive, path);
  }
  input = archive.pack();
}

}  // namespace

const Target kCheckpointTarget{"checkpoint", run_checkpoints, checkpoint_seeds, mutate_checkpoints};

}  // namespace embank::fuzz
