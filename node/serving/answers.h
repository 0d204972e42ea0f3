// A follower's replies from one version, without their stamps. They throw Error, and need the lock
// that reads take.
#pragma once

#include "node/serving/served_version.h"

namespace embank {

void answer(const ServedVersion& served, const Describe& request, Description& reply);
void answer(const ServedVersion& served, const Read& request, ReadReply& reply);
void answer(const ServedVersion& served, const ReadDense& request, DenseReply& reply);

// The version must have no overlays.
void answer(const ServedVersion& served, const Scan& request, ScanReply& reply);

// Only a create_table that changes nothing succeeds.
void answer(const ServedVersion& served, const Change& request, ChangeReply& reply);

}  // namespace embank
