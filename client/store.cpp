#include <cstdlib>

#include "client/push.h"
#include "client/session/client_state.h"
#include "core/model/spec_json.h"
#include "core/model/spec_rules.h"
#include "net/tls.h"

namespace embank {
namespace {

std::string from_environment(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string default_token() {
  std::string token = from_environment("EMBANK_TOKEN");
  const std::string path = from_environment("EMBANK_TOKEN_FILE");
  if (!token.empty() || path.empty()) return token;
  return read_token_file("EMBANK_TOKEN_FILE", path);
}

Credentials credentials_of(const ClientOptions& options) {
  Credentials credentials;
  credentials.token = bare_token(options.token ? *options.token : default_token());
  if (credentials.token.size() > kLongestToken) {
    throw Error(ErrorKind::unauthorized,
                concat("no token has more than ", kLongestToken, " bytes"));
  }
  const std::string ca_file = options.ca_file.value_or(from_environment("EMBANK_CA_FILE"));
  if (!ca_file.empty())
    credentials.tls = std::make_shared<Tls>(Tls::Role::client, TlsFiles{.ca_file = ca_file});
  return credentials;
}

Description describe(ClientState& client, const Describe& request) {
  return client.run(
      [&](const CallContext& context) { return client.session().call(request, context); });
}

ChangeReply commit(ClientState& client, const Change& change) {
  return client.run([&](const CallContext& context) { return client.commit(change, context); });
}

std::vector<std::string> kept_differences(const TableSpec& stored, const TableSpec& wanted) {
  std::vector<std::string> warnings;
  const auto compare = [&](const char* field, const std::string& was, const std::string& now) {
    if (was == now) return;
    warnings.push_back(
        concat("table ", quote(stored.name), " keeps its stored ", field, " ", was, ", not ", now));
  };
  compare("initializer", to_text(stored.initializer.value()), to_text(wanted.initializer.value()));
  compare("seed", concat(stored.seed.value()), concat(wanted.seed.value()));
  return warnings;
}

}  // namespace

Store Store::connect(const std::string& address, ClientOptions options) {
  return connect(std::vector{address}, std::move(options));
}

Store Store::connect(const std::vector<std::string>& addresses, ClientOptions options) {
  if (addresses.empty()) throw invalid_argument("connect needs at least one address");
  std::vector<Address> parsed;
  parsed.reserve(addresses.size());
  for (const std::string& address : addresses) parsed.push_back(Address::parse(address));
  Credentials credentials = credentials_of(options);
  return {make_router(std::move(parsed), std::move(credentials)), std::move(options)};
}

Store::Store(std::shared_ptr<Transport> transport, ClientOptions options)
    : client_(std::make_shared<ClientState>(std::move(transport), std::move(options))) {
  client_->session().begin(client_->session().deadline());
}

Table Store::create_table(const TableSpec& spec, std::vector<std::string>* warnings) const {
  const TableSpec wanted = normalized(spec);
  std::uint64_t generation = 0;
  const ChangeReply reply = client_->run([&](const CallContext& context) {
    generation = context.generation;
    return client_->commit({CreateTable{wanted}}, context);
  });
  client_->tables().learn(*reply.table, generation);
  const double lr = wanted.optimizer.lr;
  if (wanted.imported) return {client_, spec.name};  // Its lr and initializer are only guesses.
  client_->tables().set_lr(spec.name,
                           lr != reply.table->spec.optimizer.lr ? std::optional(lr) : std::nullopt,
                           generation, reply.table->id);
  if (warnings != nullptr) *warnings = kept_differences(reply.table->spec, wanted);
  return {client_, spec.name};
}

Table Store::table(const std::string& name) const {
  Table table(client_, name);
  table.spec();  // Throws if there is none.
  return table;
}

std::vector<std::string> Store::tables() const {
  std::vector<std::string> names;
  for (const TableInfo& table : describe(*client_, {.everything = true}).tables) {
    names.push_back(table.spec.name);
  }
  return names;
}

Version Store::drop_table(const std::string& name) const {
  const ChangeReply reply = commit(*client_, {DropTable{name}});
  client_->tables().forget(name);
  client_->tables().set_lr(name, std::nullopt);
  return reply.version;
}

Pulled Store::pull(const std::vector<Lookup>& lookups, Version min_version) const {
  return client_->pull(lookups, min_version);
}

Version Store::push(const Push& push) const {
  return client_->push(push);
}

PendingPush Store::push_async(const Push& push) const {
  return client_->push_async(push);
}

bool Store::init_dense(const std::vector<TensorView>& tensors, const Optimizer& optimizer,
                       Version version) const {
  within("optimizer", [&] { check(optimizer); });
  InitDense init{copy_tensors(tensors), parse_optimizer(to_text(optimizer)), version};
  return commit(*client_, {std::move(init)}).applied;
}

Version Store::assign_dense(const std::vector<TensorView>& tensors) const {
  return commit(*client_, {AssignDense{copy_tensors(tensors)}}).version;
}

std::optional<DenseSnapshot> Store::pull_dense(std::optional<Version> since,
                                               Version min_version) const {
  DenseReply reply = client_->run([&](const CallContext& context) {
    DenseReply answer = client_->session().call(ReadDense{since, min_version}, context);
    client_->tables().note_dense_pull(context.generation,
                                      answer.oldest_version.value_or(answer.stamp.version));
    return answer;
  });
  if (!reply.changed) return std::nullopt;
  return DenseSnapshot{reply.oldest_version.value_or(reply.stamp.version),
                       std::move(reply.tensors)};
}

Version Store::version() const {
  return describe(*client_, {}).stamp.version;
}

void Store::flush() const {
  // Each push ends by its own deadline. The grace lets flush report its error, not a timeout.
  constexpr auto kGrace = std::chrono::milliseconds(250);
  client_->pushes().wait_for_earlier(client_->session().deadline().extended(kGrace));
  client_->pushes().throw_unread_errors(PushQueue::Before::flush);
}

void Store::close() const {
  std::exception_ptr failure;
  try {
    flush();
  } catch (...) {
    failure = std::current_exception();
  }
  try {
    client_->session().close();
  } catch (...) {
    failure = std::current_exception();  // Changes were lost, which matters more.
  }
  client_->pushes().stop();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace embank
