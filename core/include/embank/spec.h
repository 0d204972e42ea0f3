#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace embank {

inline constexpr std::uint32_t kMaxDim = 16384;
inline constexpr std::uint32_t kMaxShards = 1024;
inline constexpr std::size_t kMaxNameBytes = 255;
inline constexpr std::uint32_t kMaxAdmitAfter = 1U << 31;

// How rows are stored, or sent. Slots are always float32.
enum class DType : std::uint8_t { float32, float16, bfloat16 };

// A bag's weighted sum is divided by 1, the sum of its weights, or the root of their squares.
enum class Combiner : std::uint8_t { sum, mean, sqrtn };

// What a row holds before its first change: a function of the table's seed, the id and the column.
struct Initializer {
  enum class Kind : std::uint8_t { zeros, ones, constant, uniform, normal, truncated_normal };

  Kind kind = Kind::zeros;
  double value = 0;
  double low = -0.05;
  double high = 0.05;
  double mean = 0;
  double std = 0.05;

  static Initializer zeros() { return {.kind = Kind::zeros}; }
  static Initializer ones() { return {.kind = Kind::ones}; }
  static Initializer constant(double value) { return {.kind = Kind::constant, .value = value}; }
  static Initializer uniform(double low = -0.05, double high = 0.05) {
    return {.kind = Kind::uniform, .low = low, .high = high};
  }
  static Initializer normal(double mean = 0, double std = 0.05) {
    return {.kind = Kind::normal, .mean = mean, .std = std};
  }
  // Cut at two deviations, and not rescaled.
  static Initializer truncated_normal(double mean = 0, double std = 0.05) {
    return {.kind = Kind::truncated_normal, .mean = mean, .std = std};
  }
};

// Start from one of the named constructors, then set options. docs/tables.md has the formulas,
// and says which options each kind reads.
struct Optimizer {
  enum class Kind : std::uint8_t { sgd, adagrad, rowwise_adagrad, adam, ftrl };
  enum class Flavor : std::uint8_t { torch, tensorflow };

  Kind kind = Kind::sgd;
  Flavor flavor = Flavor::torch;
  double lr = 0.01;
  double weight_decay = 0;
  double momentum = 0;
  bool nesterov = false;
  double initial_accumulator = 0;
  double eps = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  bool amsgrad = false;
  double lr_power = -0.5;
  double l1 = 0;
  double l2 = 0;
  double l2_shrinkage = 0;
  double beta = 0;
  std::map<std::string, Initializer> slot_initial;

  // An optimizer with the defaults of the framework that `flavor` names.
  static Optimizer of(Kind kind, Flavor flavor = Flavor::torch, std::optional<double> lr = {});

  static Optimizer sgd(double lr) { return of(Kind::sgd, Flavor::torch, lr); }
  static Optimizer adagrad(double lr) { return of(Kind::adagrad, Flavor::torch, lr); }
  static Optimizer rowwise_adagrad(double lr) {
    return of(Kind::rowwise_adagrad, Flavor::torch, lr);
  }
  static Optimizer adam(double lr) { return of(Kind::adam, Flavor::torch, lr); }
  static Optimizer ftrl(double lr) { return of(Kind::ftrl, Flavor::torch, lr); }
};

// What one push may set for its step in place of the optimizer's options, as it may the lr. Those
// that the optimizer's kind lacks must keep their defaults.
struct Hyperparameters {
  double momentum = 0;  // It needs a stored momentum above 0, which gives the table that slot.
  bool nesterov = false;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 0;
  double weight_decay = 0;
  // These two make Adam the dense torch.optim.Adam. The first adds the weight decay to the
  // gradient, and the second multiplies eps by the root of the second moment's bias correction.
  bool couples_decay = false;
  bool scales_eps = false;

  static Hyperparameters of(const Optimizer& optimizer) {
    return {optimizer.momentum, optimizer.nesterov, optimizer.beta1,
            optimizer.beta2,    optimizer.eps,      optimizer.weight_decay};
  }
  bool operator==(const Hyperparameters&) const = default;
};

// Marks a table whose source did not say how it is trained. The first create_table without this
// mark sets the rest of the spec.
struct Imported {
  // The smallest vocabulary_size that holds the table's ids. Empty if an id is negative.
  std::optional<std::uint64_t> least_vocabulary;
};

// The spec of a stored table has its initializer, seed and shards filled in.
struct TableSpec {
  std::string name;
  std::uint32_t dim = 0;
  Optimizer optimizer;
  std::optional<Initializer> initializer;  // Default: truncated normal, std 1/sqrt(dim).
  std::optional<std::uint64_t> seed;       // Default: a hash of the name.
  DType dtype = DType::float32;
  Combiner combiner = Combiner::mean;
  std::optional<std::uint64_t> vocabulary_size;  // If set, ids must lie in [0, vocabulary_size).
  std::optional<std::uint32_t> shards;           // Default: the node's setting.
  std::string device = "auto";
  std::optional<Imported> imported;

  // Which ids get a row, and for how long. docs/retention.md has the rules.
  std::uint32_t admit_after = 1;
  std::uint64_t max_pending = 1 << 20;
  std::optional<std::uint64_t> ttl_steps;
  std::optional<std::uint64_t> max_rows;

  // Nobody has stated the optimizer, so a framework may replace it with that of its model. The
  // store sets this for a table that is created with the default optimizer, or is imported.
  bool follows_trainer = false;

  bool has_retention() const { return admit_after > 1 || ttl_steps || max_rows; }
};

// What becomes of a draft whose name a table has. These values are part of the log's format.
enum class IfTaken : std::uint8_t {
  keep,     // The table stays as it is, and the draft is dropped.
  replace,  // The draft takes the table's place.
  merge,    // The draft's rows and step count overwrite the table's, whose other rows stay.
};

}  // namespace embank
