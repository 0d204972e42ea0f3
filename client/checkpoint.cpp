#include <cstring>

#include "client/session/client_state.h"
#include "core/kernels/hash.h"
#include "core/specs/spec_rules.h"
#include "storage/checkpoint/checkpoint_folder.h"
#include "storage/checkpoint/log_ahead.h"

namespace embank {
namespace {

// For calls that a rollback does not concern.
template <class Request>
auto call_unstamped(Session& session, const Request& request) {
  return session.call(request, session.unstamped());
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

// Starts a job, and polls it until it has reached the state `request.until`.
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

Checkpoint open_in_place(const std::shared_ptr<ReadableFiles>& files, const Path& directory,
                         ClientOptions options) {
  const auto chain = std::make_shared<CheckpointChain>(files, directory);
  return {chain, info_with_tags(*files, chain->newest()), std::move(options)};
}

}  // namespace

Checkpoint Checkpoint::open(const std::string& path, ClientOptions options) {
  const auto files = local_file_system();
  return open_in_place(files, locate_current_checkpoint(*files, path), std::move(options));
}

Checkpoint Checkpoint::open(const std::string& path, std::optional<Version> version,
                            const std::string& id, ClientOptions options) {
  const WhichCheckpoint which{id, version};
  if (which.is_newest()) return open(path, std::move(options));
  check_not_url("the checkpoint's path", path);
  const auto files = local_file_system();
  return open_in_place(files, locate_checkpoint(*files, path, which), std::move(options));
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

PendingCheckpoint Store::begin_checkpoint(const Extra& extra,
                                          const CheckpointOptions& options) const {
  if (options.tag) check_name("tag", *options.tag);
  for (const auto& each : extra) check_name("part of extra", each.first);
  Session& session = client_->session();
  client_->pushes().wait_for_earlier(session.deadline());
  const std::uint64_t job = random_bits();
  const JobReply reply = run_job(session, {.kind = JobRequest::Kind::checkpoint,
                                           .job = job,
                                           .until = JobState::started,
                                           .full = options.full,
                                           .extra = extra,
                                           .tag = options.tag,
                                           .purpose = options.purpose,
                                           .saved_tables = options.saved_tables});
  return {client_, job, reply.checkpoint.version};
}

void Store::untag(const std::string& tag) const {
  check_name("tag", tag);
  run_job(client_->session(), {.kind = JobRequest::Kind::untag, .job = random_bits(), .tag = tag});
}

std::vector<CheckpointInfo> Store::checkpoints(bool all_abandoned) const {
  using enum ListCheckpoints::Abandoned;
  const ListCheckpoints request{.abandoned = all_abandoned ? every : tagged};
  return call_unstamped(client_->session(), request).checkpoints;
}

CheckpointInfo Store::find_checkpoint(std::optional<Version> version, const std::string& id) const {
  const ListCheckpoints request{WhichCheckpoint{id, version}};
  return call_unstamped(client_->session(), request).checkpoints.at(0);
}

CheckpointInfo Store::restore(std::optional<Version> version, const std::string& id,
                              const RestoreOptions& options) const {
  Session& session = client_->session();
  client_->pushes().wait_for_earlier(session.deadline());
  const JobReply reply = run_job(session, {.kind = JobRequest::Kind::restore,
                                           .job = random_bits(),
                                           .which = {id, version},
                                           .restore = options});
  session.start_over(reply.stamp);
  client_->pushes().forget_rollbacks();
  return reply.checkpoint;
}

Checkpoint Store::at(std::optional<Version> version, const std::string& id) const {
  Session& session = client_->session();
  const CheckpointInfo info = find_checkpoint(version, id);
  // Reading in place is quicker, and pins the checkpoint for as long as it is open.
  std::shared_ptr<ReadableFiles> files = local_file_system();
  bool is_local = false;
  failure_of([&] { is_local = StoredCheckpoint::at(*files, info.path).info().id == info.id; });
  if (!is_local) files = std::make_shared<FilesOfNode>(session.shared_from_this());
  return {std::make_shared<CheckpointChain>(files, info.path), info, session.options()};
}

}  // namespace embank
