#include "client/session/client_state.h"
#include "client/session/node_checkpoints.h"
#include "core/kernels/hash.h"
#include "core/model/spec_rules.h"
#include "storage/checkpoint/checkpoint_chain.h"
#include "storage/checkpoint/log_ahead.h"

namespace embank {
namespace {

std::vector<CheckpointInfo> list(Session& session, std::optional<WhichCheckpoint> only) {
  return session.call(ListCheckpoints{std::move(only)}, session.unstamped(session.deadline()))
      .checkpoints;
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
  return list(client_->session(), std::nullopt);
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
  const CheckpointInfo info = list(session, WhichCheckpoint{id, version}).at(0);
  // Reading in place is quicker, and pins the checkpoint for as long as it is open.
  std::shared_ptr<ReadableFiles> files = local_file_system();
  bool is_local = false;
  failure_of([&] { is_local = StoredCheckpoint::at(*files, info.path).info().id == info.id; });
  if (!is_local) files = files_of_node(session.shared_from_this());
  return {std::make_shared<CheckpointChain>(files, info.path), session.options()};
}

}  // namespace embank
