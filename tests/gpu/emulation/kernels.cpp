// The kernels, unchanged, for the host's compiler.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "gpu/kernels/duplicates.cu"
#include "gpu/kernels/gather.cu"
#include "gpu/kernels/index.cu"
#include "gpu/kernels/sums.cu"
#include "gpu/kernels/update.cu"
// NOLINTEND(bugprone-suspicious-include)
