#include "base/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <mutex>
#include <new>

#include "base/fork.h"

namespace embank {
namespace {

constexpr std::size_t kSmallestPacked = std::size_t{32} << 10;

std::size_t round_up(std::size_t size, std::size_t unit) {
  return (size + unit - 1) / unit * unit;
}

// The unused ends of the mappings that packed blocks are cut from. Each block is unmapped by itself
// when it is freed, so no block keeps another's memory alive.
struct Stock {
  std::mutex mutex;
  std::array<Pages, 2> rests;  // By Pages::Children.
};

}  // namespace

Pages::Pages(std::size_t size) : size_(round_up(size, static_cast<std::size_t>(getpagesize()))) {
  const std::size_t slack = size_ >= kHugePage ? kHugePage : 0;
  void* const mapped =
      mmap(nullptr, size_ + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<std::byte*>(mapped);
  if (slack == 0) return;
  const auto address = reinterpret_cast<std::uintptr_t>(mapped);
  const std::size_t head = round_up(address, kHugePage) - address;
  if (head > 0) munmap(mapped, head);
  data_ += head;
  munmap(data_ + size_, slack - head);
  madvise(data_, size_, MADV_HUGEPAGE);
}

Pages Pages::packed(std::size_t size, Children children) {
  constexpr std::size_t kStockBytes = 8 * kHugePage;
  const auto map = [children](std::size_t bytes) {
    Pages pages(bytes);
    if (children == Children::lack) pages.hide_from_children();
    return pages;
  };
  if (size < kSmallestPacked || size >= kHugePage) return map(size);

  size = round_up(size, static_cast<std::size_t>(getpagesize()));
  auto& stock = of_this_process<Stock>();
  const std::lock_guard lock(stock.mutex);
  Pages& rest = stock.rests.at(static_cast<std::size_t>(children));
  if (rest.size_ < size) rest = map(kStockBytes);
  Pages block;
  block.data_ = std::exchange(rest.data_, rest.data_ + size);
  block.size_ = size;
  rest.size_ -= size;
  return block;
}

Pages::~Pages() {
  if (size_ == 0) return;
  // This splits a shared huge page. Otherwise the kernel keeps all of it until memory is short.
  if (size_ >= kSmallestPacked && size_ < kHugePage) madvise(data_, size_, MADV_COLD);
  munmap(data_, size_);
}

void Pages::hide_from_children() const {
  madvise(data_, size_, MADV_DONTFORK);
}

void Pages::release(std::size_t from, std::size_t count) const {
  madvise(data_ + from, count, MADV_DONTNEED);
}

}  // namespace embank
