#pragma once

#include "node/copy/copy_command.h"

namespace embank {

// Runs `embank copy` on this process's standard streams, until it ends or a signal stops it.
void copy_on_terminal(const CopyOptions& options);

}  // namespace embank
