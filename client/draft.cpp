#include "client/draft.h"

#include <utility>

#include "client/push.h"
#include "core/specs/spec_changes.h"
#include "core/specs/spec_json.h"

namespace embank {

void DraftState::check_usable(const ClientState& client, const CallContext& context) const {
  const std::string& name = table_->spec.name;
  if (&client != client_.get()) throw table_error(name, "its draft belongs to another client");
  if (is_over_) throw table_error(name, "its draft was published or dropped already");
  if (context.generation == generation_) return;
  throw Error(ErrorKind::rolled_back,
              concat("table ", quote(name), ": the store went back while its draft was filled"),
              context.seen.version, context.seen.epoch);
}

ChangeReply DraftState::commit(Change change, const Deadline& deadline) {
  Session& session = client_->session();
  const CallContext context = session.begin(deadline);
  check_usable(*client_, context);
  try {
    return session.commit(std::move(change), context);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found) throw;
    throw Error(error.kind(), concat("table ", quote(table_->spec.name), ": the store has dropped ",
                                     "its draft, as it does if a client is out of touch for long"));
  }
}

void DraftState::drop() {
  if (std::exchange(is_over_, true)) return;
  // The call has the stamp of the draft's creation. A store that has lost that version, and may
  // have given the id to another client's draft, refuses it.
  client_->drop_drafts({{table_->ref(), created_}});
}

std::uint64_t Draft::id() const {
  return state_->table().id;
}

const TableSpec& Draft::spec() const {
  return state_->table().spec;
}

Version Draft::assign(std::span<const Id> ids, std::span<const float> rows,
                      const std::map<std::string, std::span<const float>>& slots,
                      std::optional<std::uint64_t> steps) const {
  return state_->commit(prepare_assign(state_->table(), ids, rows, slots, steps)).version;
}

void Draft::drop() const {
  state_->drop();
}

Draft Store::create_draft(const TableSpec& spec) const {
  return create_draft_from_json(spec.name, stated_options(spec));
}

Draft Store::create_draft_from_json(const std::string& name, const std::string& options) const {
  const CreateTable create{.spec = parse_spec(name, options), .is_draft = true};
  client_->drop_drafts({});
  return client_->run([&](const CallContext& context) {
    ChangeReply reply;
    try {
      reply = client_->session().commit({create}, context, &reply);
    } catch (...) {
      // The draft was made just before the user interrupted the call.
      if (reply.table) DraftState(client_, reply, context.generation).drop();
      throw;
    }
    return Draft(std::make_shared<DraftState>(client_, reply, context.generation));
  });
}

Version Store::publish(const std::vector<DraftToPublish>& drafts) const {
  const CallContext context = client_->session().begin(client_->session().deadline());
  PublishDrafts publish;
  for (const auto& [draft, if_taken, keeps_steps, mark, provenance] : drafts) {
    draft->state().check_usable(*client_, context);
    publish.drafts.push_back(
        {draft->state().table().ref(), if_taken, keeps_steps, mark, provenance});
  }
  const Version version = client_->commit({std::move(publish)}, context).version;
  for (const DraftToPublish& each : drafts) {
    each.draft->state().note_published();
    client_->tables().expire(each.draft->spec().name);
  }
  return version;
}

}  // namespace embank
