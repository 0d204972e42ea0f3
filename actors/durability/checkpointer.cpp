#include "actors/durability/checkpointer.h"

namespace embank {
namespace {

using NewsKind = JobNews::Kind;

constexpr auto kLease = std::chrono::minutes(10);

// A restore that failed may have left its undo checkpoint as the newest. To go there when it is
// tried again would restore nothing, so such a one is passed over.
const StoredCheckpoint* target_of_restore(const CheckpointFolder& folder,
                                          const WhichCheckpoint& which) {
  const StoredCheckpoint* const found = &folder.find(which);
  if (!which.is_newest() || found->manifest.purpose != CheckpointPurpose::undo) return found;
  const History history = folder.origin().history;
  const Checkpoints current = folder.current();
  const auto meant = std::find_if(current.rbegin(), current.rend(), [&](const auto* each) {
    return each->manifest.purpose != CheckpointPurpose::undo ||
           std::ranges::any_of(history.epochs, [&](const Epoch& epoch) {
             return epoch.restored && epoch.start == each->manifest.version;
           });
  });
  return meant != current.rend() ? *meant : found;
}

}  // namespace

std::optional<JobNews> Checkpointer::handle(const CheckpointerTask& task, Clock::time_point now) {
  now_ = now;
  return std::visit([&](const auto& typed) { return run(typed); }, task);
}

Checkpointer::News Checkpointer::run(const BeginTask& task) {
  const bool leads = context_.settings.leads();
  const auto reclaim = [&] { own_folder_->reclaim(task.was_asked_to_be_full); };
  if (const auto away = leads ? failure_of(reclaim) : std::nullopt) {
    CheckpointWriter::settle(task, false);
    return JobNews{NewsKind::written, away};
  }
  if (const auto refusal = task.tag ? failure_of([&] { check_tag(*task.tag); }) : std::nullopt) {
    CheckpointWriter::settle(task, false);
    return JobNews{NewsKind::refused, refusal};
  }
  std::optional<CheckpointChain> parent;
  if (!task.snapshot->full && leads) {
    if (base_) {
      warn_if_fails("the next checkpoint is a full one, because ",
                    [&] { parent = chain_at(base_->directory); });
    }
    if (!parent) {
      CheckpointWriter::settle(task, false);
      return JobNews{NewsKind::must_be_full};
    }
  }
  const std::optional<Error> failure = failure_of([&] {
    writer_.emplace(*context_.files, context_.settings, task,
                    leads ? folder().last_serial() + 1 : 0, parent ? &parent->newest() : nullptr);
  });
  if (failure) return give_up(task, *failure);
  return leads ? News(JobNews{NewsKind::started}) : std::nullopt;
}

// A tag and an id are given in the same place, so no text may be both.
void Checkpointer::check_tag(const std::string& tag) {
  const CheckpointFolder all = folder();
  all.tags();  // If they are damaged, nothing is written.
  for (const StoredCheckpoint& each : all.all()) {
    if (to_hex(each.manifest.id) != tag) continue;
    throw invalid_argument("the tag ", quote(tag), " is the id of the checkpoint ",
                           printable(each.directory.string()), ": choose another");
  }
}

JobNews Checkpointer::give_up(const BeginTask& task, const Error& failure) {
  if (!context_.settings.leads()) {
    return {.kind = NewsKind::shared,
            .share = {task.manifest.id, context_.settings.node, failure.what(),
                      failure.kind() == ErrorKind::out_of_capacity}};
  }
  CheckpointWriter::settle(task, false);
  failure_of([&] {
    own_folder_->check();
    CheckpointFolder::clear_partial(*context_.files, context_.checkpoints());
  });
  return {NewsKind::written, failure};
}

template <class Step>
Checkpointer::News Checkpointer::write(Step step) {
  News news;
  const std::optional<Error> failure = failure_of([&] {
    step();
    if (!writer_->is_complete()) return;
    if (context_.settings.leads()) return void(news = publish());
    news = {.kind = NewsKind::shared, .share = writer_->finish_share()};
    log_segment_of_share_ = writer_->task().manifest.log_segment;
  });
  if (failure) news = give_up(writer_->task(), *failure);
  if (news) writer_.reset();
  return news;
}

Checkpointer::News Checkpointer::run(const SnapshotPiece& piece) {
  if (!writer_ || writer_->task().snapshot != piece.snapshot) return std::nullopt;
  return write([&] {
    // A segment that does not exist yet, because the disk is full, is synced when it is created.
    if (piece.log_segment > 0 && piece.log_segment <= context_.log().newest()) {
      context_.log().make_durable(piece.log_segment);
    }
    writer_->add(piece);
  });
}

Checkpointer::News Checkpointer::run(const NodeFiles& share) {
  if (!writer_ || writer_->task().manifest.id != share.checkpoint) return std::nullopt;
  return write([&] { writer_->add(share); });
}

Checkpointer::News Checkpointer::run(const EndShareTask& task) {
  writer_.reset();
  const std::uint64_t log_segment = std::exchange(log_segment_of_share_, 0);
  if (!task.published) {
    const std::string name = CheckpointFolder::member_directory_name(task.checkpoint, task.version,
                                                                     context_.settings.node);
    failure_of([&] { context_.files->remove_directory(context_.checkpoints() / name); });
  } else if (!task.keeps_log) {
    warn_if_fails("old logs stay for now: ", [&] { delete_log_before(log_segment); });
  }
  return std::nullopt;
}

JobNews Checkpointer::publish() {
  own_folder_->check();
  // A folder and its stand-in have the same id, and one may have replaced the other meanwhile.
  if (writer_->task().manifest.parent) chain_at(base_.value().directory);
  const StoredCheckpoint written = writer_->publish(carried_);
  JobNews news{.kind = NewsKind::written, .checkpoint = written.info(), .id = written.manifest.id};
  CheckpointWriter::settle(writer_->task(), true);
  base_.reset();
  warn_if_fails("the checkpoint just written cannot be opened: ",
                [&] { base_ = Base::of(chain_at(written.directory)); });
  news.has_base = base_.has_value();
  news.chain_is_long = base_ && base_->chain_is_long;
  news.keeps_log = own_folder_->has_stand_in();
  if (const std::optional<std::string>& tag = writer_->task().tag) {
    news.tag_failure = failure_of([&] {
      Tags tags = read_tags(*context_.files, context_.checkpoints());
      tags[*tag] = written.manifest.id;
      write_tags(*context_.files, context_.checkpoints(), tags);
      news.checkpoint.tags = {*tag};
    });
  }
  news.checkpoint.is_newest_save = written.manifest.purpose == CheckpointPurpose::save;
  warn_if_fails("old checkpoints or logs stay for now: ",
                [&] { tidy(written.manifest, news.keeps_log); });
  return news;
}

void Checkpointer::tidy(const Manifest& newest, bool keeps_log) {
  if (writer_->task().is_last || newest.log_segment == 0) own_folder_->unlink_log();
  if (!keeps_log) {
    delete_log_before(newest.log_segment);
  } else if (context_.settings.storage.logs_changes()) {
    context_.warn(concat("the log is kept, and grows, because the folder that was at ",
                         printable(context_.checkpoints().string()),
                         " before may come back. If it will not, delete it, or restart this node"));
  }
  // The restore that follows an undo checkpoint decides what is still wanted.
  if (newest.purpose == CheckpointPurpose::undo) return;
  newest.purpose == CheckpointPurpose::backup ? prune(newest.purpose) : prune();
}

void Checkpointer::prune(std::optional<CheckpointPurpose> only) {
  std::erase_if(leases_, [&](const auto& lease) { return lease.second.until < now_; });
  folder().prune(*context_.files, context_.settings.storage.keep, only);
  manifests_.forget_unused();
}

// The log's id is checked because another store may have taken the directory during the checkpoint.
void Checkpointer::delete_log_before(std::uint64_t segment) const {
  if (segment > 0 && context_.log().id() == log_id_) context_.log().remove_before(segment);
}

Checkpointer::News Checkpointer::run(const SealTask& task) {
  const std::optional<Error> gone = failure_of([&] {
    own_folder_->check();
    if (base_) chain_at(base_->directory);
  });
  if (gone) return JobNews{base_ ? NewsKind::must_be_full : NewsKind::sealed};
  if (!task.members_agree && own_folder_->was_linked()) return JobNews{NewsKind::sealed};
  warn_if_fails("", [&] { own_folder_->unlink_log(); });
  return JobNews{NewsKind::sealed};
}

Checkpointer::News Checkpointer::run(const UntagTask& task) {
  return JobNews{NewsKind::untagged, failure_of([&] {
                   own_folder_->check();
                   Tags tags = read_tags(*context_.files, context_.checkpoints());
                   if (tags.erase(task.tag) == 0) {
                     throw Error(ErrorKind::not_found, "there is no tag " + quote(task.tag));
                   }
                   write_tags(*context_.files, context_.checkpoints(), tags);
                 })};
}

Checkpointer::News Checkpointer::run(const VerifyTask& task) {
  JobNews news{NewsKind::verified};
  news.failure = failure_of([&] {
    if (!context_.settings.storage.has_checkpoints()) return;
    own_folder_->check();
    const CheckpointFolder all = folder();
    const auto* const target =
        task.is_rollback ? all.origin().checkpoint : target_of_restore(all, task.which);
    if (target == nullptr) return;
    verified_ = chain_at(target->directory);
    verified_->verify(*task.progress);
    news.checkpoint = all.describe({target}).front();
    news.checkpoint.abandoned = false;  // It is about to be the present.
    news.has_base = base_ && !failure_of([&] { chain_at(base_->directory); });
    news.stamp = verified_->newest().manifest.stamp();
    news.manifest = std::make_shared<Manifest>(verified_->newest().manifest);
  });
  if (!news.failure) return news;
  verified_.reset();
  // The damage may be in the chain that the next increment would extend, so make it a full one.
  if (news.failure->kind() == ErrorKind::corrupt_checkpoint) base_.reset();
  return news;
}

Checkpointer::News Checkpointer::run(const RecordRestoreTask& task) {
  const std::optional<CheckpointChain> chain = std::exchange(verified_, {});
  if (!task.wanted) return std::nullopt;
  return JobNews{NewsKind::recorded, failure_of([&] {
                   if (!context_.settings.storage.has_checkpoints()) return;
                   record_restore(context_, chain ? &chain->newest().manifest : nullptr,
                                  task.history);
                 })};
}

Checkpointer::News Checkpointer::run(const ReloadTask& task) {
  JobNews news{NewsKind::reloaded};
  news.failure = failure_of([&] {
    news.state = std::make_shared<StoreState>(
        recover(context_, task.layouts, *task.progress, Occasion::reload));
    store_ = news.state->store;
    log_id_ = news.state->log_id;
    base_ = news.state->base;
    carried_ = news.state->carried;
  });
  if (!news.failure && context_.settings.leads() && context_.settings.storage.has_checkpoints()) {
    warn_if_fails("old checkpoints stay for now: ", [&] { prune(); });
  }
  return news;
}

Checkpointer::News Checkpointer::run(const CallPtr<ListCheckpoints>& call) {
  call->do_part([&] {
    const CheckpointFolder all = folder();
    const auto& [only, abandoned] = call->request;
    call->reply.checkpoints =
        all.describe(only ? Checkpoints{&all.find(*only)}
                          : all.listed(context_.settings.storage.keep, abandoned));
  });
  return std::nullopt;
}

Checkpointer::News Checkpointer::run(const CallPtr<ReadCheckpoint>& call) {
  call->do_part([&] {
    check_checkpoint_read(call->request);
    const Path path = context_.checkpoints() / call->request.directory;
    leases_[call->request.directory] = {context_.files->pin(path / kManifestName), now_ + kLease};
    read_checkpoint_file(*context_.files, path, call->request, call->reply);
  });
  return std::nullopt;
}

}  // namespace embank
