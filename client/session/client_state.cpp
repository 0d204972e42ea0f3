#include "client/session/client_state.h"

#include "client/pull.h"
#include "client/push.h"

namespace embank {
namespace {

template <class Item>
auto tables_of(const std::vector<Item>& items) {
  return [&items] {
    std::vector<std::string> names;
    names.reserve(items.size());
    for (const Item& item : items) names.push_back(item.feature.table);
    return names;
  };
}

}  // namespace

bool ClientState::worth_repeating(const Error& error, const std::vector<std::string>& names,
                                  const Attempt& attempt) {
  const CallContext& context = attempt.context;
  // A client that had seen only the empty store has lost nothing.
  if (error.kind() == ErrorKind::rolled_back)
    return attempt.is_first && session_->lost_nothing_of(context.generation);
  if (names.empty()) return false;
  if (error.kind() == ErrorKind::not_found) {
    // A name that is not known explains the error, and is looked up again anyway.
    const auto is_known = [&](const auto& name) { return tables_.knows(name, context.generation); };
    if (std::ranges::all_of(names, is_known)) tables_.catch_up(names, context);
    if (attempt.is_first) return true;  // A pull has waited for its min_version by now.
  } else if (error.kind() == ErrorKind::invalid_argument) {
    try {
      // The tables get little time, so that a dead node does not delay the error for a bad
      // argument.
      constexpr std::size_t kShareOfTime = 30;
      tables_.refresh(names, context.until(context.deadline.share(kShareOfTime)));
    } catch (const NoAnswer&) {
      return false;
    }
  } else {
    return false;
  }
  // Another thread may have made the correction.
  return tables_.corrections() != attempt.corrections && !context.deadline.passed();
}

Pulled ClientState::pull(const std::vector<Lookup>& lookups, Version min_version) {
  return run(session_->deadline(), tables_of(lookups), [&](const CallContext& context) {
    try {
      return embank::pull(lookups, min_version, *session_, tables_, context);
    } catch (const Error& error) {
      // The table may exist by that version, so wait for the version before the pull is repeated.
      if (error.kind() == ErrorKind::not_found && min_version > 0) {
        session_->call(Read{.min_version = min_version}, context);
      }
      throw;
    }
  });
}

Version ClientState::push(const Push& push) {
  const Deadline deadline = session_->deadline();
  pushes_.wait_for_earlier(deadline);
  pushes_.throw_unread_errors(PushQueue::Before::push);
  return run(deadline, tables_of(push.gradients), [&](const CallContext& context) {
    return session_->commit(prepare_push(push, *session_, tables_, context), context).version;
  });
}

PendingPush ClientState::push_async(const Push& push) {
  pushes_.throw_unread_errors(PushQueue::Before::push);
  return run(session_->deadline(), tables_of(push.gradients), [&](const CallContext& context) {
    std::vector<PartSource> sources;
    Change change = prepare_push(push, *session_, tables_, context, &sources);
    return PendingPush(pushes_.add(std::move(change), std::move(sources), context));
  });
}

void ClientState::drop_drafts(std::vector<UnwantedDraft> drafts) {
  constexpr auto kLongestWait = std::chrono::seconds(3);
  const std::lock_guard lock(drafts_mutex_);
  unwanted_drafts_.insert(unwanted_drafts_.end(), drafts.begin(), drafts.end());
  // This often runs because of an interruption, and so must not look for one.
  const Deadline deadline = session_->deadline(true).within(kLongestWait);
  std::erase_if(unwanted_drafts_, [&](const UnwantedDraft& each) {
    // With no generation, a rollback is left for the user's next call to report. A drop can safely
    // be repeated, so it needs no number.
    const std::optional<Error> error = failure_of([&] {
      session_->call(Change{DropTable{each.draft.name, each.draft.id}},
                     session_->unstamped().having_seen(each.seen).until(deadline));
    });
    return !error || error->kind() == ErrorKind::not_found ||
           error->kind() == ErrorKind::rolled_back;
  });
}

ChangeReply ClientState::commit(Change change, const CallContext& context) {
  // A client's changes keep their order, but none waits for a round that other ranks must fill.
  if (!pushes_.waits_for_a_round()) pushes_.wait_for_earlier(context.deadline);
  return session_->commit(std::move(change), context);
}

}  // namespace embank
