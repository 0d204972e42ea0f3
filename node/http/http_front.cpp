#include "node/http/http_front.h"

#include "core/errors.h"

namespace embank {

class HttpFront::Impl {};

HttpFront::HttpFront(const Address&, HttpParts) {
  throw invalid_argument("this build serves no HTTP");
}

HttpFront::~HttpFront() = default;

std::uint16_t HttpFront::port() const {
  return 0;
}

}  // namespace embank
