// Takes --target=NAME beside libFuzzer's own flags. With --seeds=FOLDER, from the repository's
// root, it only writes the target's seeds there.
#include <sys/prctl.h>

#include <fstream>

#include "tests/fuzz/target.h"

namespace embank::fuzz {
namespace {

const Target* chosen_target = nullptr;

std::string_view flag_value(std::span<char*> arguments, std::string_view prefix) {
  for (const std::string_view argument : arguments) {
    if (argument.starts_with(prefix)) return argument.substr(prefix.size());
  }
  return {};
}

void write_seeds(const Path& folder) {
  std::size_t number = 0;
  for (const std::string& seed : chosen_target->seeds(std::filesystem::current_path())) {
    std::ofstream(folder / concat("seed-", number++), std::ios::binary) << seed;
  }
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(const int* count, char*** values) {
  const std::span arguments(*values, *count);
  for (const Target* target :
       {&kManifestTarget, &kCheckpointTarget, &kLogTarget, &kConfigTarget, &kRequestTarget}) {
    if (target->name == flag_value(arguments, "--target=")) chosen_target = target;
  }
  if (chosen_target == nullptr) {
    std::cerr << "Name a target with --target=NAME: scripts/fuzz lists them.\n";
    std::exit(2);
  }
  // Or each small table would cost the clearing of a huge page.
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
  if (const Path folder = flag_value(arguments, "--seeds="); !folder.empty()) {
    write_seeds(folder);
    std::exit(0);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  succeeds([&] { chosen_target->run({data, size}); });
  return 0;
}

extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t most,
                                               unsigned seed) {
  std::string input(data, size);
  Dice dice(seed);
  chosen_target->mutate(input, dice);
  return input.copy(data, most);
}

}  // namespace embank::fuzz
