#include "storage/checkpoint/checkpoint_chain.h"

#include <deque>

#include "base/parallel.h"
#include "core/kernels/row_format.h"
#include "storage/fs/damage.h"

namespace embank {

StoredCheckpoint StoredCheckpoint::at(ReadableFiles& files, const Path& directory,
                                      ManifestCache* cache) {
  const Path file = directory / kManifestName;
  const std::string text = reading(file, [&] { return files.read_all(file); });
  if (cache != nullptr) return {directory, cache->summary(file, text), text.size()};
  return {directory, parse_manifest(file, text), text.size()};
}

CheckpointInfo StoredCheckpoint::info() const {
  std::uint64_t bytes = manifest_bytes;
  for (const FileRecord& file : manifest.files()) bytes += file.size;
  return {.id = to_hex(manifest.id),
          .version = manifest.version,
          .path = directory,
          .bytes = bytes,
          .full = !manifest.parent,
          .automatic = manifest.automatic,
          .created = manifest.created,
          .purpose = manifest.purpose,
          .saved_tables = manifest.tables_of_save(),
          .serial = manifest.serial};
}

std::shared_ptr<void> StoredCheckpoint::pin(ReadableFiles& files) const {
  const Path file = directory / kManifestName;
  auto pinned = reading(file, [&] { return files.pin(file); });
  for (const FileRecord& each : manifest.files()) check_size(files, directory, each);
  return pinned;
}

CheckpointChain::CheckpointChain(std::shared_ptr<ReadableFiles> files, const Path& directory,
                                 ManifestCache* cache)
    : files_(std::move(files)) {
  links_.push_back(StoredCheckpoint::at(*files_, directory, cache));
  while (true) {
    const StoredCheckpoint& link = links_.back();
    pins_.push_back(link.pin(*files_));
    if (!link.manifest.parent) break;
    links_.push_back(parent_of(link, cache));
  }
  std::reverse(links_.begin(), links_.end());
}

StoredCheckpoint CheckpointChain::parent_of(const StoredCheckpoint& child,
                                            ManifestCache* cache) const {
  const Manifest::Parent& wanted = child.manifest.parent.value();
  const Path folder = child.directory.parent_path();
  std::optional<StoredCheckpoint> found;
  const auto look_in = [&](const std::string& name) {
    return failure_of([&] {
      StoredCheckpoint other = StoredCheckpoint::at(*files_, folder / name, cache);
      if (other.manifest.id == wanted.id && other.manifest.serial < child.manifest.serial) {
        found = std::move(other);
      }
    });
  };
  const std::optional<Error> failure = look_in(wanted.directory);
  if (failure && failure->kind() != ErrorKind::corrupt_checkpoint) throw Error(*failure);
  // The parent's directory may have been renamed.
  for (const std::string& name : found ? std::vector<std::string>() : files_->list(folder)) {
    if (!found && !name.ends_with(kPartial)) look_in(name);
  }
  if (found) return std::move(*found);
  const Path expected = folder / wanted.directory / kManifestName;
  throw damaged(child.directory / kManifestName, "is incremental, and needs its parent beside it: ",
                (failure ? *failure : damaged(expected, "is of another checkpoint")).what());
}

bool CheckpointChain::is_long() const {
  // However small the store, this many increments are worth their files.
  constexpr std::size_t kFewIncrements = 16;
  // A reader holds a descriptor for each.
  constexpr std::size_t kMostIncrements = 128;
  // To open a file and parse its header takes about as long as to read this much.
  constexpr std::uint64_t kBytesPerFile = std::uint64_t{256} << 10;

  std::uint64_t full = 0;
  std::uint64_t added = 0;
  std::uint64_t cost = 0;
  for (const StoredCheckpoint& link : links_) {
    const bool is_full = &link == &links_.front();
    for (std::size_t t = 0; t < link.manifest.table_count(); ++t) {
      const StoredTable& table = link.manifest.table_at(t);
      // A new full checkpoint would not have a table that was dropped.
      if (is_full && newest().manifest.find_table(table.id) == nullptr) continue;
      // A removed id counts as the row that it has made useless.
      const std::uint64_t row = sizeof(Id) + reply_bytes_per_id(ReadKind::retrieve, table.spec);
      for (const StoredShard& shard : table.shards)
        (is_full ? full : added) += row * (shard.rows + shard.pending + shard.removed);
    }
    if (!is_full) cost += link.info().bytes + kBytesPerFile * link.manifest.files().size();
  }
  const std::size_t increments = links_.size() - 1;
  return (added > 0 && added >= full) || (increments >= kFewIncrements && cost >= full) ||
         increments >= kMostIncrements;
}

std::uint64_t CheckpointChain::bytes() const {
  std::uint64_t total = 0;
  for (const StoredCheckpoint& link : links_) total += link.info().bytes;
  return total;
}

void ChainReader::merge(const StoredTable& table, const TableSink& sink) {
  for (std::size_t step = 0; step < links_.size(); ++step) {
    const std::size_t i = sink.newest_first ? links_.size() - 1 - step : step;
    current_ = &links_[i];
    const StoredTable* const own = current_->manifest.find_table(table.id);
    if (own == nullptr) continue;
    std::vector<ShardFile> files;
    for (const StoredShard& shard : own->shards) {
      if (sink.skips && sink.skips(shard)) continue;
      for (const FileRecord& file : shard.files) {
        files.push_back({&shard,
                         file.size,
                         {files_, current_->directory, current_->manifest, table.spec, file}});
      }
    }
    const bool is_oldest = i == 0 || links_[i - 1].manifest.find_table(table.id) == nullptr;
    if (sink.newest_first) sink.store(files, is_oldest);
    for (const ShardFile& file : files) {
      for (const RowFile::Chunk& chunk : file.rows.removals())
        sink.remove(file.rows.removed(chunk));
    }
    if (!sink.newest_first) sink.store(files, is_oldest);
  }
  current_ = &links_.back();
}

const StoredCheckpoint* ChainReader::dense_link() const {
  for (auto link = links_.rbegin(); link != links_.rend(); ++link) {
    if (link->manifest.dense && !link->manifest.dense->files.empty()) return &*link;
  }
  return nullptr;
}

void ChainReader::read_dense(const ClusterMap& cluster, NodeNumber node,
                             const std::function<void(Tensor, Array<float>)>& take) {
  const std::optional<StoredDense>& stored = links_.back().manifest.dense;
  if (!stored) return;
  const StoredCheckpoint* const link = dense_link();
  if (link == nullptr) {
    throw damaged(links_.back().directory / kManifestName,
                  "has dense parameters, but no file of them");
  }
  current_ = link;
  std::deque<TensorFile> files;
  for (const FileRecord& record : link->manifest.dense.value().files) {
    files.emplace_back(files_, link->directory, record, link->manifest.labels());
  }
  const std::uint64_t slots = slot_names(stored->optimizer).size();
  const bool rowwise = stored->optimizer.kind == Optimizer::Kind::rowwise_adagrad;
  for (std::size_t i = 0; i < stored->parameters.size(); ++i) {
    const auto& [name, shape] = stored->parameters[i];
    if (cluster.holder_of_dense(name) != node) continue;
    const std::string prefix = concat(i, ".");
    // If no file has the tensor, reading it from the last file gives the error.
    const TensorFile& file = *std::find_if(files.begin(), files.end() - 1, [&](const auto& each) {
      return each.entries().contains(prefix + "values");
    });
    const auto values = file.read<float>(prefix + "values", "F32", shape);
    const std::uint64_t width =
        rowwise && !values.empty() && !shape.empty() ? shape[0] : values.size();
    take({name, shape, values},
         file.read<float>(prefix + "slots", "F32", {slots, slots > 0 ? width : 0}));
  }
}

std::vector<DenseValues> CheckpointChain::dense(const ClusterMap& cluster, NodeNumber node) const {
  std::vector<DenseValues> all;
  reader().read_dense(cluster, node, [&](const Tensor& each, const Array<float>& slots) {
    all.push_back({each.name, each.shape, each.values, slots});
  });
  return all;
}

Extra CheckpointChain::extra() const {
  const Manifest& manifest = newest().manifest;
  Extra all;
  if (!manifest.extra_file) return all;
  const TensorFile file(*files_, newest().directory, *manifest.extra_file, manifest.labels());
  for (std::size_t i = 0; i < manifest.extra_names.size(); ++i) {
    all[manifest.extra_names[i]] = file.read(concat(i));
  }
  return all;
}

void CheckpointChain::verify(Progress& progress, Scope scope) const {
  std::vector<std::pair<const StoredCheckpoint*, FileRecord>> all;
  for (const StoredCheckpoint& link : links_) {
    const auto add = [&](const std::vector<FileRecord>& files) {
      for (const FileRecord& file : files) all.emplace_back(&link, file);
    };
    if (scope == Scope::everything) {
      add(link.manifest.files());
      continue;
    }
    for (const auto& table : newest().manifest.table_positions) {
      if (const StoredTable* const own = link.manifest.find_table(table.first)) add(own->files());
    }
  }
  parallel_for(all.size(), bytes(), [&](std::size_t i) {
    const auto& [link, record] = all[i];
    TensorFile(*files_, link->directory, record, link->manifest.labels())
        .verify(std::size_t{1} << 20, [&](std::size_t size) { progress.advance(size); });
  });
}

FileRecord write_dense(FileSystem& files, const Path& directory, const Manifest& manifest,
                       const std::vector<DenseValues>& parameters, const ClusterMap& cluster,
                       NodeNumber node) {
  std::size_t rank = 2;
  for (const DenseValues& parameter : parameters) rank = std::max(rank, parameter.shape.size());
  TensorFileWriter file(files, directory / (file_prefix(cluster, node) + "dense.safetensors"),
                        manifest.labels(), parameters.size(), 2, rank);
  const std::uint64_t slots = slot_names(manifest.dense.value().optimizer).size();
  // Both lists are in the order of the names.
  std::size_t i = 0;
  for (const auto& [name, shape, values, state] : parameters) {
    while (manifest.dense->parameters.at(i).name != name) ++i;
    file.add({{concat(i, ".values"), "F32", shape, std::as_bytes(std::span(values))},
              {concat(i, ".slots"), "F32", Shape{slots, slots > 0 ? state.size() / slots : 0},
               std::as_bytes(std::span(state))}});
  }
  return file.finish();
}

}  // namespace embank
