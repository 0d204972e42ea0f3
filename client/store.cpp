#include <cstdlib>

#include "client/push.h"
#include "client/session/client_state.h"
#include "core/specs/spec_changes.h"
#include "core/specs/spec_json.h"
#include "core/specs/spec_rules.h"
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

DialOptions dial_options(const ClientOptions& options) {
  DialOptions dialling{.transport = options.transport};
  dialling.token = bare_token(options.token ? *options.token : default_token());
  if (dialling.token.size() > kLongestToken) {
    throw Error(ErrorKind::unauthorized,
                concat("no token has more than ", kLongestToken, " bytes"));
  }
  const std::string ca_file = options.ca_file.value_or(from_environment("EMBANK_CA_FILE"));
  if (!ca_file.empty())
    dialling.tls = std::make_shared<Tls>(Tls::Role::client, TlsFiles{.ca_file = ca_file});
  return dialling;
}

Description describe(ClientState& client, const Describe& request) {
  return client.run(
      [&](const CallContext& context) { return client.session().call(request, context); });
}

ChangeReply commit(ClientState& client, const Change& change) {
  return client.run([&](const CallContext& context) { return client.commit(change, context); });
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
  DialOptions dialling = dial_options(options);
  return {make_router(std::move(parsed), std::move(dialling)), std::move(options)};
}

Store::Store(std::shared_ptr<Transport> transport, ClientOptions options)
    : client_(std::make_shared<ClientState>(std::move(transport), std::move(options))) {
  client_->session().begin(client_->session().deadline());
}

Table Store::create_table(const TableSpec& spec, std::vector<std::string>* warnings) const {
  return create_table_from_json(spec.name, stated_options(spec), warnings);
}

Table Store::create_table_from_json(const std::string& name, const std::string& options,
                                    std::vector<std::string>* warnings) const {
  const CreateTable wanted{.spec = parse_spec(name, options), .stated = options};
  std::uint64_t generation = 0;
  const ChangeReply reply = client_->run([&](const CallContext& context) {
    generation = context.generation;
    return client_->commit({wanted}, context);
  });
  const TableInfo& table = *reply.table;
  client_->tables().learn(table, {reply.stamp.epoch, reply.version}, generation);
  if (wanted.spec.imported) return {client_, name};  // Its lr and initializer are only guesses.
  if (const std::optional<double> lr = stated_lr(wanted)) {
    const auto set_own_lr = [&](const TableInfo& of) {
      client_->tables().set_lr(of, lr != of.spec.optimizer.lr ? lr : std::nullopt, generation);
    };
    // This call may have replaced the default optimizer, which a rollback would bring back.
    if (table.id != table.origin && table.spec.optimizer.kind == Optimizer().kind) {
      TableInfo before = table;
      before.spec.optimizer = {};
      set_own_lr(before);
    }
    set_own_lr(table);
  }
  if (warnings != nullptr) *warnings = kept_differences(table.spec, wanted);
  return {client_, name};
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

Identities Store::identities(const std::optional<std::vector<std::string>>& names) const {
  client_->pushes().wait_for_earlier(client_->session().deadline());
  const Description found =
      describe(*client_, {names.value_or(std::vector<std::string>()), !names});
  Identities all{.is_read_only = found.is_read_only, .epoch = found.stamp.epoch};
  for (const TableInfo& table : found.tables) {
    all.tables.push_back(TableIdentity{table.spec.name, table.origin, table.mark, table.provenance,
                                       table.mark == initial_mark(table.spec)});
  }
  return all;
}

Version Store::drop_table(const std::string& name) const {
  const ChangeReply reply = commit(*client_, {DropTable{name}});
  client_->tables().forget(name);
  return reply.version;
}

Version Store::rename_table(const std::string& name, const std::string& new_name) const {
  return client_->run([&](const CallContext& context) {
    const ChangeReply reply = client_->commit({RenameTable{name, new_name}}, context);
    client_->tables().expire(name);
    client_->tables().relearn(new_name, context.having_seen(reply.stamp));
    return reply.version;
  });
}

std::uint64_t Store::tables_revision() const {
  return client_->tables().revision();
}

std::vector<OwnLr> Store::own_lrs() const {
  return client_->tables().own_lrs();
}

void Store::adopt_lrs(const std::vector<OwnLr>& rates) const {
  client_->tables().adopt_lrs(rates);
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

std::string Store::transport() const {
  return client_->session().transport_name();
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
