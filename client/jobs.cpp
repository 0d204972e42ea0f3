#include "client/session/client_state.h"

namespace embank {

void Store::join_job(const JobIdentity& identity) const {
  client_->session().join_job(identity);
}

Version Store::latest_change() const {
  return client_->session().unstamped().author.changed.version;
}

Usage Store::usage() const {
  return client_->session().usage();
}

// The call has no stamp, so that it does not use up a rollback that the caller has yet to hear of.
std::vector<TableActivity> Store::activity() const {
  Session& session = client_->session();
  return session.call(Describe{.activity = true}, session.unstamped()).activity;
}

}  // namespace embank
