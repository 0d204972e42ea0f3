#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

namespace embank {

inline constexpr std::size_t kHugePage = std::size_t{2} << 20;

// Zeroed address space straight from the kernel. A page takes memory only once it is written.
class Pages {
 public:
  Pages() = default;
  // Asks for huge pages if it spans one. Throws std::bad_alloc.
  explicit Pages(std::size_t size);
  // For memory that is all used, in random order. Blocks smaller than a huge page share one, which
  // avoids most TLB misses. `children` says whether a forked child gets the pages.
  enum class Children : std::uint8_t { inherit, lack };
  static Pages packed(std::size_t size, Children children);

  Pages(Pages&& other) noexcept { swap(other); }
  Pages& operator=(Pages&& other) noexcept {
    Pages(std::move(other)).swap(*this);
    return *this;
  }
  ~Pages();

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }

  // A forked child does not get these pages, so the parent never pays for copy-on-write.
  void hide_from_children() const;

  // Gives whole pages back to the kernel. They read as zeros afterwards.
  void release(std::size_t from, std::size_t count) const;

 private:
  void swap(Pages& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
  }

  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace embank
