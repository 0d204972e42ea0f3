// For clang-tidy alone. Cap'n Proto 0.9 expects C++20 to derive these, which Clang 16 does not.
#pragma once

namespace kj {
class StringPtr;
bool operator==(const char* left, const StringPtr& right);
bool operator!=(const char* left, const StringPtr& right);
}  // namespace kj
