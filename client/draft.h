#pragma once

#include "client/session/client_state.h"

namespace embank {

// What stands behind a Draft. It drops the draft when it goes, unless that was published.
class DraftState {
 public:
  // `created` is the reply that made the draft, and `generation` is that of its call.
  DraftState(std::shared_ptr<ClientState> client, const ChangeReply& created,
             std::uint64_t generation)
      : client_(std::move(client)),
        table_(created.table),
        created_(created.stamp),
        generation_(generation) {}
  DraftState(const DraftState&) = delete;
  DraftState& operator=(const DraftState&) = delete;
  ~DraftState() { drop(); }

  const TableInfo& table() const { return *table_; }

  // Commits an assign to this draft.
  ChangeReply commit(Change change, const Deadline& deadline);
  ChangeReply commit(Change change) {
    return commit(std::move(change), client_->session().deadline());
  }

  // Throws unless the draft is that client's and still has every row that was assigned to it.
  void check_usable(const ClientState& client, const CallContext& context) const;
  void note_published() { is_over_ = true; }
  void drop();

 private:
  const std::shared_ptr<ClientState> client_;
  const std::shared_ptr<const TableInfo> table_;
  const Stamp created_;
  const std::uint64_t generation_;
  bool is_over_ = false;
};

}  // namespace embank
