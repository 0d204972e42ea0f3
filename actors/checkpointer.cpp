#include "actors/checkpointer.h"

namespace embank {
namespace {

using Kind = JobNews::Kind;

constexpr auto kLease = std::chrono::minutes(10);

bool is_plain(const std::string& name) {
  return !name.empty() && name[0] != '.' && name.find_first_of({"/\0", 2}) == std::string::npos;
}

}  // namespace

std::optional<JobNews> Checkpointer::handle(const CheckpointerTask& task, Clock::time_point now) {
  now_ = now;
  return std::visit([&](const auto& typed) { return run(typed); }, task);
}

Checkpointer::News Checkpointer::run(const BeginTask& task) {
  std::optional<CheckpointChain> parent;
  if (!task.snapshot->full) {
    const auto problem = failure_of([&] { parent.emplace(site_.files, base_.value().directory); });
    if (problem) {
      if (base_) site_.warn(concat("the next checkpoint is a full one, because ", problem->what()));
      CheckpointWriter::settle(task, false);
      return JobNews{Kind::must_be_full};
    }
  }
  const std::optional<Error> failure = failure_of([&] {
    writer_.emplace(*site_.files, site_.checkpoints(), task, folder().last_serial() + 1,
                    parent ? &parent->newest() : nullptr);
  });
  if (!failure) return JobNews{Kind::started};
  CheckpointWriter::settle(task, false);
  return JobNews{Kind::written, failure};
}

Checkpointer::News Checkpointer::run(const SnapshotPiece& piece) {
  News news;
  if (writer_ && writer_->task().snapshot == piece.snapshot) {
    const std::optional<Error> failure = failure_of([&] {
      if (piece.log_segment > 0) site_.log().make_durable(piece.log_segment);
      writer_->add(piece);
      if (writer_->is_complete()) news = publish();
    });
    if (failure) {
      news = JobNews{Kind::written, failure};
      CheckpointWriter::settle(writer_->task(), false);
      failure_of([&] { CheckpointFolder::clear_partial(*site_.files, site_.checkpoints()); });
    }
    if (news) writer_.reset();
  }
  piece.snapshot->queued_bytes -= piece.bytes;
  if (piece.on_written) piece.on_written();
  return news;
}

JobNews Checkpointer::publish() {
  const StoredCheckpoint written = writer_->publish();
  JobNews news{.kind = Kind::written, .checkpoint = written.info()};
  CheckpointWriter::settle(writer_->task(), true);
  base_.reset();
  failure_of([&] { base_ = Base::of(CheckpointChain(site_.files, written.directory)); });
  news.next_is_full = !base_ || base_->chain_is_long;
  if (const auto problem = failure_of([&] { tidy(written.manifest.log_segment); })) {
    site_.warn(concat("old checkpoints or logs stay for now: ", problem->what()));
  }
  return news;
}

void Checkpointer::tidy(std::uint64_t log_segment) {
  if (log_segment > 0) site_.log().remove_before(log_segment);
  std::erase_if(leases_, [&](const auto& lease) { return lease.second.until < now_; });
  folder().prune(*site_.files, site_.settings.storage.keep);
}

Checkpointer::News Checkpointer::run(const VerifyTask& task) {
  JobNews news{Kind::verified};
  news.failure = failure_of([&] {
    verified_.emplace(site_.files, folder().find(task.which).directory);
    verified_->verify(*task.progress);
    news.checkpoint = verified_->newest().info();
    news.stamp = verified_->newest().manifest.stamp();
  });
  if (!news.failure) return news;
  verified_.reset();
  // The damage may be in what the next checkpoint would have built on.
  if (news.failure->kind() == ErrorKind::corrupt_checkpoint) base_.reset();
  return news;
}

Checkpointer::News Checkpointer::run(const RecordRestoreTask& task) {
  const std::optional<CheckpointChain> chain = std::exchange(verified_, {});
  if (!task.wanted) return std::nullopt;
  return JobNews{Kind::recorded, failure_of([&] {
                   record_restore(site_, chain.value().newest().manifest, task.history);
                 })};
}

Checkpointer::News Checkpointer::run(const ReloadTask& task) {
  JobNews news{Kind::reloaded};
  news.failure = failure_of([&] {
    news.state = std::make_shared<StoreState>(recover(site_, task.layouts, *task.progress));
    store_ = news.state->store;
    base_ = news.state->base;
  });
  return news;
}

Checkpointer::News Checkpointer::run(const CallPtr<ListCheckpoints>& call) {
  call->do_part([&] {
    const CheckpointFolder all = folder();
    const std::optional<WhichCheckpoint>& only = call->request.only;
    for (const auto* each :
         only ? std::vector{&all.find(*only)} : all.kept(site_.settings.storage.keep)) {
      call->reply.checkpoints.push_back(each->info());
    }
  });
  return std::nullopt;
}

Checkpointer::News Checkpointer::run(const CallPtr<ReadCheckpoint>& call) {
  call->do_part([&] {
    const auto& [directory, file, offset, size] = call->request;
    if (!is_plain(directory) || !is_plain(file) || size > ReadCheckpoint::kMostBytes ||
        offset > std::uint64_t{1} << 62 ||
        !(file == kManifestName || file.ends_with(".safetensors"))) {
      throw invalid_argument("only a checkpoint's own files can be read, up to ",
                             format_bytes(ReadCheckpoint::kMostBytes), " at a time");
    }
    const Path place = site_.checkpoints() / directory;
    leases_[directory] = {site_.files->pin(place / kManifestName), now_ + kLease};
    call->reply.file_size = site_.files->size(place / file);
    const auto bytes = Array<std::byte>::uninitialized(size);
    call->reply.bytes = bytes.slice(0, site_.files->read(place / file, offset, bytes));
  });
  return std::nullopt;
}

}  // namespace embank
