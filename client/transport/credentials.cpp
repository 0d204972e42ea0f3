#include "client/transport/credentials.h"

#include <cstdlib>

#include "core/model/errors.h"
#include "embank/client.h"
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

}  // namespace

Credentials Credentials::from(const ClientOptions& options) {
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

}  // namespace embank
