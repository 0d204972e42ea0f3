#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

namespace embank {

// Writes Prometheus's text format, version 0.0.4: each family, and then its samples.
class Exposition {
 public:
  static constexpr const char* kContentType = "text/plain; version=0.0.4; charset=utf-8";

  struct Label {
    std::string_view name;
    std::string_view value;  // Any UTF-8.
  };
  using Labels = std::initializer_list<Label>;
  using Text = std::string_view;

  // Each of these begins a family, to which the samples that follow belong.
  Exposition& counter(Text name, Text help) { return family("counter", name, help); }
  Exposition& gauge(Text name, Text help) { return family("gauge", name, help); }
  Exposition& histogram(Text name, Text help) { return family("histogram", name, help); }

  void sample(std::uint64_t value, Labels labels = {}) { line("", labels, std::to_string(value)); }
  void sample(double value, Labels labels = {});
  void flag(bool value, Labels labels = {}) { sample(std::uint64_t{value}, labels); }
  // `counts` is not cumulative, and has one more than `bounds`.
  void buckets(std::span<const double> bounds, std::span<const std::uint64_t> counts, double sum,
               Labels labels = {});

  std::string finish() { return std::move(text_); }

 private:
  Exposition& family(std::string_view type, std::string_view name, std::string_view help);
  void line(std::string_view suffix, std::span<const Label> labels, std::string_view value);

  std::string text_;
  std::string family_;
};

}  // namespace embank
