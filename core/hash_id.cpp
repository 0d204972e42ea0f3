#define XXH_INLINE_ALL
#include <xxhash.h>

#include "embank/data.h"

namespace embank {

Id hash_id(std::string_view text) {
  return static_cast<Id>(XXH3_64bits(text.data(), text.size()));
}

}  // namespace embank
