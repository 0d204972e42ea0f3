#include "node/http/gate.h"

#include <arpa/inet.h>
#include <openssl/evp.h>

#include "base/text.h"

namespace embank {
namespace {

// Empty if the text is not base64.
std::string from_base64(std::string_view text) {
  std::string digits(text.substr(0, text.find_last_not_of('=') + 1));
  // OpenSSL would read an = in the middle as a digit, and skip blanks and dashes at the end.
  if (digits.find_first_of("=- \t") != std::string::npos) return {};
  // It wants whole groups of four digits, and a client may leave the padding out.
  const std::size_t size = digits.size() * 3 / 4;
  digits.resize((digits.size() + 3) / 4 * 4, 'A');
  std::vector<unsigned char> bytes(digits.size());
  const int decoded = EVP_DecodeBlock(bytes.data(), reinterpret_cast<unsigned char*>(digits.data()),
                                      static_cast<int>(digits.size()));
  return decoded < 0 ? "" : std::string(bytes.data(), bytes.data() + size);
}

std::string offered_token(std::string_view authorization) {
  const std::size_t space = authorization.find_first_of(" \t");
  if (space == std::string_view::npos) return {};
  const std::string scheme = lowercase(authorization.substr(0, space));
  const std::string_view credentials = bare_token(authorization.substr(space));
  if (scheme == "bearer") return std::string(credentials);
  if (scheme != "basic") return {};
  const std::string user_and_password = from_base64(credentials);
  const std::size_t colon = user_and_password.find(':');
  return colon == std::string::npos ? std::string() : user_and_password.substr(colon + 1);
}

// Whether the Host header is a domain name, whose owner decides which address it stands for.
bool is_foreign_name(std::string_view host) {
  if (host.starts_with('[')) return false;
  std::string name = lowercase(host.substr(0, host.find(':')));
  if (name.ends_with('.')) name.pop_back();
  in_addr address{};
  return name.find('.') != std::string::npos && !name.ends_with(".localhost") &&
         inet_pton(AF_INET, name.c_str(), &address) != 1;
}

// DNS rebinding: a web page can point its own name at 127.0.0.1, and then read what is there. Only
// browsers are refused, so that scrapers may come through any tunnel.
bool may_be_rebound(const HttpRequest& request) {
  const auto has = [&](std::string_view name) { return request.headers.contains(name); };
  const bool is_browser =
      has("accept-language") || request.header("user-agent").starts_with("Mozilla/");
  // Unlike X-Forwarded-For, a script cannot set these. Under a foreign name, a browser sends the
  // second over HTTPS only.
  const bool came_by_proxy = has("via") || has("sec-fetch-mode");
  return is_browser && !came_by_proxy && is_foreign_name(request.header("host"));
}

}  // namespace

std::optional<HttpResponse> HttpGate::refusal_of(const HttpRequest& request) const {
  // This is not a 401, at which a browser would ask for the token and send it in the clear.
  if (needs_tls && !request.is_encrypted) {
    return line_response(403, "use https://; only /healthz and /readyz are served without TLS");
  }
  if (tokens.rights_of(offered_token(request.header("authorization"))) == Rights::none) {
    HttpResponse response = line_response(
        401, "give a token of this node, as `Authorization: Bearer` or as the password");
    response.headers = {{"WWW-Authenticate", R"(Basic realm="embank", charset="UTF-8")"}};
    return response;
  }
  if (tokens.write.empty() && listens_on_loopback && may_be_rebound(request)) {
    return line_response(403,
                         "this node has no token, so a browser must call it localhost or use an IP "
                         "address. Set token_file, or have the proxy add a Via header");
  }
  return std::nullopt;
}

}  // namespace embank
