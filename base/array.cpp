#include "embank/array.h"

#include <bit>
#include <list>
#include <mutex>
#include <new>

#include "base/fork.h"
#include "base/pages.h"

namespace embank {
namespace {

// Below this size malloc reuses memory well by itself.
constexpr std::size_t kSmallestPooled = std::size_t{32} << 10;
constexpr std::size_t kMaxIdleBytes = std::size_t{256} << 20;
constexpr std::size_t kMaxIdleBlocks = 512;

#if defined(__SANITIZE_ADDRESS__) || defined(FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION)
constexpr bool kUsePool = false;  // So that the sanitizer sees the bounds of every array.
#else
constexpr bool kUsePool = true;
#endif

// Rounds up to one of four sizes for each power of two, so that blocks can be reused.
std::size_t size_class(std::size_t size) {
  const std::size_t step = std::bit_floor(size) / 4;
  return (size + step - 1) / step * step;
}

// Keeps idle blocks, the most recently used first.
class BlockPool {
 public:
  // A list of one element, so that giving a block back allocates nothing.
  using Block = std::list<Pages>;

  Block take(std::size_t size) {
    Block block;
    {
      const std::lock_guard lock(mutex_);
      // A block somewhat too large is better than a new one, when batches vary in size.
      const auto found = std::find_if(idle_.begin(), idle_.end(), [&](const Pages& pages) {
        return pages.size() >= size && pages.size() <= size + size / 2;
      });
      if (found != idle_.end()) {
        idle_bytes_ -= found->size();
        block.splice(block.end(), idle_, found);
        return block;
      }
    }
    block.push_back(Pages::packed(size_class(size), Pages::Children::inherit));
    return block;
  }

  void give_back(Block& block) {
    if (block.front().size() > kMaxIdleBytes) return;
    Block surplus;  // Unmapped after the lock is released.
    const std::lock_guard lock(mutex_);
    idle_bytes_ += block.front().size();
    idle_.splice(idle_.begin(), block);
    while (idle_bytes_ > kMaxIdleBytes || idle_.size() > kMaxIdleBlocks) {
      idle_bytes_ -= idle_.back().size();
      surplus.splice(surplus.end(), idle_, std::prev(idle_.end()));
    }
  }

 private:
  std::mutex mutex_;
  std::list<Pages> idle_;
  std::size_t idle_bytes_ = 0;
};

struct Loan {
  explicit Loan(std::size_t size) : block(of_this_process<BlockPool>().take(size)) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() { of_this_process<BlockPool>().give_back(block); }

  BlockPool::Block block;
};

}  // namespace

std::shared_ptr<std::byte> allocate_bytes(std::size_t size) {
  if (size < kSmallestPooled || !kUsePool) {
    return {static_cast<std::byte*>(::operator new(size)),
            [](std::byte* bytes) { ::operator delete(bytes); }};
  }
  const auto loan = std::make_shared<Loan>(size);
  return {loan, loan->block.front().data()};
}

}  // namespace embank
