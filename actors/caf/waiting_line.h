#pragma once

#include <algorithm>
#include <deque>

namespace embank {

// First come, first served, except for those that are hurried. They get every other turn, so that
// no stream of them starves the rest.
template <class Item>
class WaitingLine {
 public:
  std::size_t size() const { return usual_.size() + hurried_.size(); }
  bool empty() const { return size() == 0; }

  void push(Item item) { usual_.push_back(item); }

  // Does nothing to one that does not wait, or was hurried before.
  void hurry(Item item) {
    const auto found = std::find(usual_.begin(), usual_.end(), item);
    if (found == usual_.end()) return;
    hurried_.push_back(item);  // First, so that the item is not lost if this throws.
    usual_.erase(found);
  }

  Item pop() {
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
