#pragma once

#include "client/session/session.h"
#include "storage/fs/file_system.h"

namespace embank {

// Starts a checkpoint or a restore, and polls it until it has reached the state `request.until`.
// The session's timeout bounds the time without progress.
JobReply run_job(Session& session, JobRequest request);

// A node's checkpoints, for a client that cannot see its files.
std::shared_ptr<ReadableFiles> files_of_node(std::shared_ptr<Session> session);

}  // namespace embank
