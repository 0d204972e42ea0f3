#pragma once

#include "core/model/place.h"
#include "storage/rows/block_array.h"

namespace embank {

// Hands out the places of a shard. Freed ones are taken before unused ones.
class PlacePool {
 public:
  // Every place that was ever taken is below this.
  std::size_t end() const { return end_; }

  // So that give_back() cannot fail. Throws std::bad_alloc.
  void reserve(std::size_t places) { free_.reserve(places, free_count_); }

  Place take() { return free_count_ > 0 ? free_at(--free_count_) : static_cast<Place>(end_++); }
  void give_back(Place place) { free_at(free_count_++) = place; }

  // A place that will be taken soon, for prefetching, or kNoPlace.
  Place upcoming() const {
    return free_count_ >= kAhead ? free_at(free_count_ - kAhead) : kNoPlace;
  }

 private:
  static constexpr std::size_t kAhead = 8;

  Place& free_at(std::size_t i) const { return *reinterpret_cast<Place*>(free_.at(i)); }

  BlockArray free_{sizeof(Place)};
  std::size_t free_count_ = 0;
  std::size_t end_ = 0;
};

}  // namespace embank
