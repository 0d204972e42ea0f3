#include "core/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <new>

namespace embank {
namespace {

std::size_t round_up(std::size_t size, std::size_t unit) {
  return (size + unit - 1) / unit * unit;
}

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

Pages::~Pages() {
  if (data_ != nullptr) munmap(data_, size_);
}

void Pages::hide_from_children() const {
  madvise(data_, size_, MADV_DONTFORK);
}

void Pages::release(std::size_t from, std::size_t count) const {
  madvise(data_ + from, count, MADV_DONTNEED);
}

}  // namespace embank
