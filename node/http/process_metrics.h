#pragma once

#include "node/http/exposition.h"

namespace embank {

// Under the names that Prometheus's clients use. What /proc does not tell is left out.
void expose_process(Exposition& out, double start_time);

}  // namespace embank
