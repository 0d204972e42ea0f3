#pragma once

#include <map>

#include "base/assert.h"
#include "embank/array.h"

namespace embank {

// The buffers of the received messages that are still being read, by their first byte. An array
// that is decoded from a message shares that message's buffer instead of copying from it.
using MessageBuffers = std::map<const void*, Array<std::byte>>;

// The whole buffer that `inside` points into, which must be one of `buffers`.
inline const Array<std::byte>& buffer_of(const void* inside, const MessageBuffers& buffers) {
  const auto after = buffers.upper_bound(inside);
  EMBANK_ASSERT(after != buffers.begin() && inside < std::prev(after)->second.end());
  return std::prev(after)->second;
}

}  // namespace embank
