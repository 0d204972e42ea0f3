#include <cstring>

#include "client/session/client_state.h"
#include "core/kernels/hash.h"
#include "core/model/spec_rules.h"
#include "storage/checkpoint/checkpoint_chain.h"
#include "storage/checkpoint/log_ahead.h"

namespace embank {
namespace {

// For calls that a rollback does not concern.
template <class Request>
auto call_unstamped(Session& session, const Request& request) {
  return session.call(request, {{}, session.deadline()});
}

// A node's checkpoints, for a client that cannot see its files.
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

// Starts a checkpoint or a restore, and polls it until it has reached the state `request.until`.
// The session's timeout bounds the time without progress.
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

}  // namespace

Checkpoint Checkpoint::open(const std::string& path, ClientOptions options) {
  const auto files = local_file_system();
  return {std::make_shared<CheckpointChain>(files, locate_current_checkpoint(*files, path)),
          std::move(options)};
}

CheckpointInfo Checkpoint::info() const {
  return chain_->newest().info();
}

std::vector<std::string> Checkpoint::extra_names() const {
  return chain_->newest().manifest.extra_names;
}

Extra Checkpoint::extra() const {
  return chain_->extra();
}

void Checkpoint::verify() const {
  Progress progress;
  progress.on_advance = options_.check_interrupt;
  chain_->verify(progress);
}

CheckpointInfo PendingCheckpoint::wait() const {
  return run_job(client_->session(), {JobRequest::Kind::await, job_}).checkpoint;
}

PendingCheckpoint Store::begin_checkpoint(const Extra& extra, bool full) const {
  for (const auto& each : extra) check_name("part of extra", each.first);
  Session& session = client_->session();
  client_->pushes().wait_for_earlier(session.deadline());
  const std::uint64_t job = random_bits();
  const JobReply reply =
      run_job(session, {JobRequest::Kind::checkpoint, job, JobState::started, full, extra});
  return {client_, job, reply.checkpoint.version};
}

std::vector<CheckpointInfo> Store::checkpoints() const {
  return call_unstamped(client_->session(), ListCheckpoints()).checkpoints;
}

CheckpointInfo Store::restore(std::optional<Version> version, const std::string& id) const {
  Session& session = client_->session();
  client_->pushes().wait_for_earlier(session.deadline());
  const JobReply reply = run_job(
      session, {.kind = JobRequest::Kind::restore, .job = random_bits(), .which = {id, version}});
  session.start_over(reply.stamp);
  client_->pushes().forget_rollbacks();
  return reply.checkpoint;
}

Checkpoint Store::at(std::optional<Version> version, const std::string& id) const {
  Session& session = client_->session();
  const CheckpointInfo info =
      call_unstamped(session, ListCheckpoints{WhichCheckpoint{id, version}}).checkpoints.at(0);
  // Reading in place is quicker, and pins the checkpoint for as long as it is open.
  std::shared_ptr<ReadableFiles> files = local_file_system();
  bool is_local = false;
  failure_of([&] { is_local = StoredCheckpoint::at(*files, info.path).info().id == info.id; });
  if (!is_local) files = std::make_shared<FilesOfNode>(session.shared_from_this());
  return {std::make_shared<CheckpointChain>(files, info.path), session.options()};
}

}  // namespace embank
