#pragma once

#include <algorithm>
#include <deque>

#include "base/assert.h"

namespace embank {

// A first-in, first-out queue in which an item can be hurried. Hurried items get only every other
// turn while others wait, so that they cannot starve the rest. The caller does the locking.
template <class Item>
class WaitingLine {
 public:
  std::size_t size() const { return usual_.size() + hurried_.size(); }
  bool empty() const { return size() == 0; }

  void push(Item item) { usual_.push_back(item); }

  // Does nothing if the item is not in the queue, or was hurried before.
  void hurry(Item item) {
    const auto found = std::find(usual_.begin(), usual_.end(), item);
    if (found == usual_.end()) return;
    hurried_.push_back(item);  // First, so that the item is not lost if this throws.
    usual_.erase(found);
  }

  Item pop() {
    EMBANK_ASSERT(!empty());
    last_was_hurried_ = !hurried_.empty() && (!last_was_hurried_ || usual_.empty());
    std::deque<Item>& line = last_was_hurried_ ? hurried_ : usual_;
    const Item item = line.front();
    line.pop_front();
    return item;
  }

 private:
  std::deque<Item> usual_;
  std::deque<Item> hurried_;
  bool last_was_hurried_ = false;
};

}  // namespace embank
