#pragma once

#include <optional>

#include "core/model/access.h"
#include "node/http/messages.h"

namespace embank {

// Decides which requests may see more than the node's health.
struct HttpGate {
  const Tokens& tokens;
  bool needs_tls = false;
  bool listens_on_loopback = false;

  // Nothing if the request may pass.
  std::optional<HttpResponse> refusal_of(const HttpRequest& request) const;
};

}  // namespace embank
