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
                                  const CallContext& context) {
  // A client that had seen only the empty store has lost nothing.
  if (error.kind() == ErrorKind::rolled_back) return session_->lost_nothing_of(context.generation);
  if (error.kind() != ErrorKind::invalid_argument && error.kind() != ErrorKind::not_found) {
    return false;
  }
  try {
    // The tables get little time, so that a dead node does not delay the error for a bad argument.
    constexpr std::size_t kShareOfTime = 30;
    const bool replaced = tables_.refresh(
        names, {context.seen, context.deadline.share(kShareOfTime), context.generation});
    // Another thread may have learned of the new table first.
    return replaced || (error.kind() == ErrorKind::not_found && !names.empty());
  } catch (const NoAnswer&) {
    return false;
  }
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
    return PendingPush(pushes_.add(prepare_push(push, *session_, tables_, context), context));
  });
}

ChangeReply ClientState::commit(Change change, const CallContext& context) {
  // A client's changes keep their order, but none waits for a round that other ranks must fill.
  if (session_->settings().training.grads_to_wait == 1) pushes_.wait_for_earlier(context.deadline);
  return session_->commit(std::move(change), context);
}

}  // namespace embank
