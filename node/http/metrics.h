#pragma once

#include "node/http/node_view.h"

namespace embank {

// The text of /metrics. It blocks on the view, and leaves out what a node that is not ready cannot
// tell. `start_time` is in Unix time.
std::string metrics_text(const HttpParts& node, double start_time);

}  // namespace embank
