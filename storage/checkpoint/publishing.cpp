#include "storage/checkpoint/publishing.h"

#include "core/model/errors.h"

namespace embank {

void add_extra(FileSystem& files, const Path& partial, Manifest& manifest, const Extra& extra) {
  if (extra.empty()) return;
  TensorFileWriter file(files, partial / "extra.safetensors", manifest.labels(), extra.size(), 1,
                        1);
  for (const auto& [name, bytes] : extra) {
    file.add({{concat(manifest.extra_names.size()), "U8", {bytes.size()}, bytes}});
    manifest.extra_names.push_back(name);
  }
  manifest.extra_file = file.finish();
}

StoredCheckpoint publish_checkpoint(FileSystem& files, const Path& directory,
                                    const Manifest& manifest) {
  const Path partial = directory.string() + kPartial;
  const std::string text = to_file_text(manifest);
  // What a reader would refuse, such as partitions that are not covered once, is not published.
  parse_manifest(partial / kManifestName, text);
  const Bytes bytes = bytes_of(text);
  const auto file = files.create(partial / kManifestName);
  file->write(0, {&bytes, 1});
  file->sync();
  files.sync_directory(partial);
  files.rename(partial, directory);
  files.sync_directory(directory.parent_path());
  return {directory, manifest, text.size()};
}

}  // namespace embank
