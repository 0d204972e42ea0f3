#pragma once

#include "tests/fuzz/target.h"
#include "tests/support/memory_files.h"

namespace embank::fuzz {

// Several files as one input: a byte, and for each file a line with its path, its length as a word,
// and its bytes.
struct Archive {
  // Up to where it makes no sense.
  static Archive unpack(std::string_view input);
  static Archive of(testing::MemoryFiles& files);
  // The paths start at `folder`.
  static Archive of_real_folder(const Path& folder);

  std::string pack() const;
  std::shared_ptr<testing::MemoryFiles> in_memory() const;

  // Loses a file, copies one over another, or changes a number in a path or the variant.
  void mutate_layout(Dice& dice);

  std::uint8_t variant = 0;  // What the target does with the files.
  std::map<std::string, std::string> files;
};

}  // namespace embank::fuzz
