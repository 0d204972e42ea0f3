// What a valid spec is, and its defaults.
#pragma once

#include <string_view>
#include <vector>

#include "embank/error.h"
#include "embank/spec.h"

namespace embank {

// An invalid_argument that knows which option is at fault, so that a configuration file can give
// the line.
class OptionError : public Error {
 public:
  using Path = std::vector<std::string>;

  OptionError(Path path, const std::string& problem);

  // A step of a path that picks an element of a list. It helps to find the line, and is not shown.
  static std::string element(std::size_t index) { return '\xff' + std::to_string(index); }
  static bool is_element(const std::string& step) { return step.starts_with('\xff'); }

  // Such as {"optimizer", "lr"}.
  const Path& path() const { return path_; }
  const std::string& problem() const { return problem_; }
  OptionError under(const std::string& parent) const;

 private:
  Path path_;
  std::string problem_;
};

// Runs `work`, and puts `parent` in front of the path of any OptionError.
template <class Work>
auto within(const std::string& parent, Work&& work) {
  try {
    return work();
  } catch (const OptionError& error) {
    throw error.under(parent);
  }
}

// These throw OptionError.
void check(const Initializer& initializer);
void check(const Optimizer& optimizer);
void check_lr(const Optimizer& optimizer, double lr);
void check_numbers(const Hyperparameters& step, const Optimizer& optimizer);
void check_device(const std::string& device);
// Fills in the initializer and the seed, and checks the options that depend on each other. Each
// option by itself is checked by spec_from_json.
TableSpec with_defaults(TableSpec spec);

// The N of "cuda:N".
std::optional<int> gpu_number(std::string_view device);

// `what` is "table" or "dense parameter". Throws Error.
void check_name(std::string_view what, std::string_view name);

// Whether the slot holds squares, so that it must not be negative.
bool is_second_moment(std::string_view slot);

}  // namespace embank
