#include "client/session/node_checkpoints.h"

#include <cstring>
#include <utility>

namespace embank {
namespace {

// For calls that a rollback does not concern.
template <class Request>
auto call_unstamped(Session& session, const Request& request) {
  return session.call(request, session.unstamped(session.deadline()));
}

class FilesOfNode final : public ReadableFiles {
 public:
  explicit FilesOfNode(std::shared_ptr<Session> session) : session_(std::move(session)) {}

  std::uint64_t size(const Path& file) override { return fetch(file, 0, 0).file_size; }

  std::size_t read(const Path& file, std::uint64_t offset, std::span<std::byte> out) override {
    std::size_t done = 0;
    while (done < out.size()) {
      const std::size_t wanted = std::min(out.size() - done, ReadCheckpoint::kMostBytes);
      const Array<const std::byte> got = fetch(file, offset + done, wanted).bytes;
      if (got.empty() || got.size() > wanted) break;
      std::memcpy(out.data() + done, got.data(), got.size());
      done += got.size();
    }
    return done;
  }

  std::vector<std::string> list(const Path&) override { return {}; }

  // The node itself keeps a checkpoint that is being read from being removed.
  std::shared_ptr<void> pin(const Path&) override { return nullptr; }

 private:
  CheckpointBytes fetch(const Path& file, std::uint64_t offset, std::uint64_t size) {
    return call_unstamped(
        *session_, ReadCheckpoint{file.parent_path().filename(), file.filename(), offset, size});
  }

  std::shared_ptr<Session> session_;
};

}  // namespace

JobReply run_job(Session& session, JobRequest request) {
  const bool restoring = request.kind == JobRequest::Kind::restore;
  // A checkpoint must fail if the store has lost what this client saw. A restore need not care.
  JobReply reply = request.kind == JobRequest::Kind::checkpoint
                       ? session.call(request, session.begin(session.deadline()))
                       : call_unstamped(session, request);
  const JobRequest again{JobRequest::Kind::await, request.job, request.until};
  for (Deadline stalled = session.deadline(); reply.state < request.until;) {
    if (stalled.passed()) {
      throw Error(ErrorKind::timeout,
                  concat(restoring ? "the restore" : "the checkpoint", " made no progress for ",
                         stalled.timeout_seconds(), " s. The node may yet finish it"));
    }
    if (session.options().on_progress) session.options().on_progress(reply.progress);
    const JobReply earlier = reply;
    try {
      reply = call_unstamped(session, again);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::rolled_back)
        session.start_over({error.epoch(), error.version()});
      throw;
    }
    if (reply.progress != earlier.progress || reply.state != earlier.state)
      stalled = session.deadline();
  }
  return reply;
}

std::shared_ptr<ReadableFiles> files_of_node(std::shared_ptr<Session> session) {
  return std::make_shared<FilesOfNode>(std::move(session));
}

}  // namespace embank
