// The binary form of the log's records: the length of the fields, the fields, and then the arrays.
// Everything is in whole 64-bit words.
//
// A type's fields are listed once, in a function that takes either coder, so that the two
// directions cannot drift apart.
#pragma once

#include <bit>
#include <cstring>
#include <utility>

#include "base/checksum.h"
#include "core/model/errors.h"
#include "embank/array.h"

namespace embank::coding {

inline constexpr std::size_t kWord = sizeof(std::uint64_t);

inline std::size_t padding(std::size_t bytes) {
  return (kWord - bytes % kWord) % kWord;
}

class Encoder {
 public:
  void operator()(std::uint64_t number) {
    fields_.append(reinterpret_cast<const char*>(&number), kWord);
  }
  void operator()(double number) { (*this)(std::bit_cast<std::uint64_t>(number)); }
  void operator()(std::uint32_t number) { (*this)(std::uint64_t{number}); }
  void operator()(bool flag) { (*this)(std::uint64_t{flag}); }
  void operator()(const std::string& text) {
    (*this)(text.size());
    fields_.append(text).append(padding(text.size()), '\0');
  }
  template <class T>
  void operator()(const Array<T>& array) {
    static constexpr std::array<std::byte, kWord> kZeros{};
    (*this)(array.size());
    arrays_.push_back(std::as_bytes(std::span(array)));
    arrays_.push_back(std::span(kZeros).first(padding(array.size_bytes())));
  }
  template <class T>
  void operator()(const std::optional<T>& value) {
    maybe(value, [this](const T& present) { (*this)(present); });
  }
  template <class Enum>
  void choice(Enum value, Enum /*last*/) {
    (*this)(static_cast<std::uint64_t>(value));
  }
  template <class T, class Each>
  void maybe(const std::optional<T>& value, Each each) {
    (*this)(value.has_value());
    if (value) each(*value);
  }
  template <class Items, class Each>
  void list(const Items& items, Each each) {
    (*this)(items.size());
    for (const auto& item : items) each(item);
  }

  // Whether fields follow that a record may end without.
  static bool goes_on(bool needed) { return needed; }

  std::string take_fields() {
    const std::uint64_t size = fields_.size();
    std::memcpy(fields_.data(), &size, kWord);
    return std::move(fields_);
  }
  // They refer to what was encoded.
  std::vector<Bytes> take_arrays() { return std::move(arrays_); }

 private:
  std::string fields_ = std::string(kWord, '\0');
  std::vector<Bytes> arrays_;
};

// Throws invalid_argument. Arrays share the body's memory.
class Decoder {
 public:
  explicit Decoder(Array<const std::byte> body)
      : body_(std::move(body)), fields_end_(body_.size()) {
    const std::uint64_t size = word();
    require(size >= kWord && size <= body_.size() && size % kWord == 0, "has a wrong length");
    next_array_ = fields_end_ = size;
  }

  void operator()(std::uint64_t& number) { number = word(); }
  void operator()(double& number) { number = std::bit_cast<double>(word()); }
  void operator()(std::uint32_t& number) { number = static_cast<std::uint32_t>(word()); }
  void operator()(bool& flag) { flag = word() != 0; }
  void operator()(std::string& text) {
    const std::uint64_t size = word();
    text.assign(reinterpret_cast<const char*>(field(size)), size);
    field(padding(size));
  }
  template <class T>
  void operator()(Array<const T>& array) {
    const std::uint64_t count = word();
    require(next_array_ <= body_.size() && count <= (body_.size() - next_array_) / sizeof(T),
            "is too short");
    array = {};
    if (count > 0) array = {body_.owner(), reinterpret_cast<const T*>(&body_[next_array_]), count};
    next_array_ += array.size_bytes() + padding(array.size_bytes());
  }
  template <class T>
  void operator()(std::optional<T>& value) {
    maybe(value, [this](T& present) { (*this)(present); });
  }
  template <class Enum>
  void choice(Enum& value, Enum last) {
    const std::uint64_t number = word();
    require(number <= static_cast<std::uint64_t>(last), "is of an unknown kind");
    value = static_cast<Enum>(number);
  }
  template <class T, class Each>
  void maybe(std::optional<T>& value, Each each) {
    if (word() != 0) each(value.emplace());
  }
  template <class T, class Each>
  void list(std::vector<T>& items, Each each) {
    for (std::uint64_t left = word(); left > 0; --left) each(items.emplace_back());
  }

  bool goes_on(bool /*needed*/) const { return next_field_ < fields_end_; }

 private:
  static void require(bool holds, const char* otherwise) {
    if (!holds) throw invalid_argument("a record ", otherwise);
  }
  std::uint64_t word() {
    std::uint64_t number = 0;
    std::memcpy(&number, field(kWord), kWord);
    return number;
  }
  const std::byte* field(std::uint64_t bytes) {
    require(bytes <= fields_end_ - next_field_, "is too short");
    return body_.data() + std::exchange(next_field_, next_field_ + bytes);
  }

  Array<const std::byte> body_;
  std::size_t fields_end_;
  std::size_t next_field_ = 0;
  std::size_t next_array_ = 0;
};

template <class Coder, class... Values>
void code(Coder& coder, Values&... values) {
  (coder(values), ...);
}

void code_numbers(auto& coder, auto& numbers) {
  coder.list(numbers, [&](auto& each) { coder(each); });
}

}  // namespace embank::coding
