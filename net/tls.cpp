#include "net/tls.h"

#include <kj/compat/tls.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <ctime>
#include <system_error>

#include "core/model/errors.h"

namespace embank {
namespace {

// KJ 0.9 matches no certificate with an IP address, reads at most ten authorities, and has no way
// to its OpenSSL context. An explicit instantiation may name a private member.
void* kj::TlsContext::*openssl_context_member();

template <void* kj::TlsContext::*Member>
struct ContextOpener {
  friend void* kj::TlsContext::*openssl_context_member() { return Member; }
};

template struct ContextOpener<&kj::TlsContext::ctx>;

int verify_name_or_address(X509_STORE_CTX* check, void*) {
  X509_VERIFY_PARAM* const wanted = X509_STORE_CTX_get0_param(check);
  const char* const host = X509_VERIFY_PARAM_get0_host(wanted, 0);
  if (host != nullptr && X509_VERIFY_PARAM_set1_ip_asc(wanted, host) == 1) {
    X509_VERIFY_PARAM_set1_host(wanted, nullptr, 0);
  }
  return X509_verify_cert(check);
}

void check_loaded(int result, const char* key, const std::string& path) {
  const unsigned long first = ERR_get_error();
  ERR_clear_error();
  if (result == 1) return;
  const char* const reason = ERR_reason_error_string(first);
  throw invalid_argument(
      "cannot use ", key, " ", printable(path), ": ",
      ERR_SYSTEM_ERROR(first) ? std::generic_category().message(ERR_GET_REASON(first))
      : ERR_GET_REASON(first) == X509_R_KEY_VALUES_MISMATCH
          ? "it is not the key of the certificate"
          : concat("it must be in PEM format, with no password (", reason ? reason : "?", ")"));
}

std::chrono::sys_seconds expiry_of(const X509* certificate) {
  std::tm utc{};
  ASN1_TIME_to_tm(X509_get0_notAfter(certificate), &utc);
  return std::chrono::sys_seconds(std::chrono::seconds(timegm(&utc)));
}

}  // namespace

void present_certificate(SSL_CTX* context, const TlsFiles& files) {
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  // OpenSSL would ask for a password on the terminal.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return -1; });
  // Nobody resumes a session, and a ticket would only look like a reply.
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION);
  check_loaded(SSL_CTX_use_certificate_chain_file(context, files.cert_file.c_str()), "cert_file",
               files.cert_file);
  check_loaded(SSL_CTX_use_PrivateKey_file(context, files.key_file.c_str(), SSL_FILETYPE_PEM),
               "key_file", files.key_file);
  if (SSL_CTX_check_private_key(context) != 1) {
    ERR_clear_error();
    throw invalid_argument("cannot use key_file ", printable(files.key_file),
                           ": it is not the key of the certificate");
  }
}

OpenSslGuard::OpenSslGuard() {
  thread_local const struct AtThreadEnd {
    ~AtThreadEnd() {
      const ForkGuard guard;
      OPENSSL_thread_stop();
    }
  } at_thread_end;
}

Tls::Tls(Role role, const TlsFiles& files) {
  const OpenSslGuard guard;
  kj::TlsContext::Options options;
  options.useSystemTrustStore = false;
  options.verifyClients = role == Role::peer;
  context_ = std::make_unique<kj::TlsContext>(options);
  auto* const context = static_cast<SSL_CTX*>(*context_.*openssl_context_member());
  // Messages carry their length, so truncation is noticed without TLS's closing alert.
  SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
  if (role != Role::client) present_certificate(context, files);
  if (role == Role::server) return;
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  check_loaded(SSL_CTX_load_verify_file(context, files.ca_file.c_str()), "ca_file", files.ca_file);
  SSL_CTX_set_cert_verify_callback(context, verify_name_or_address, nullptr);
  // A node shows one certificate to all, and it is often issued for servers alone.
  SSL_CTX_set_purpose(context, X509_PURPOSE_SSL_SERVER);
}

Tls::~Tls() {
  const OpenSslGuard guard;
  context_ = nullptr;
}

Tls::Certificate Tls::certificate(const std::string& host) const {
  auto* const context = static_cast<SSL_CTX*>(*context_.*openssl_context_member());
  X509* const certificate = SSL_CTX_get0_certificate(context);
  std::chrono::sys_seconds expires = expiry_of(certificate);
  STACK_OF(X509)* chain = nullptr;
  SSL_CTX_get0_chain_certs(context, &chain);
  for (int i = 0; i < sk_X509_num(chain); ++i)
    expires = std::min(expires, expiry_of(sk_X509_value(chain, i)));
  const int as_address = X509_check_ip_asc(certificate, host.c_str(), 0);
  const bool names_host =
      as_address >= 0 ? as_address == 1
                      : X509_check_host(certificate, host.c_str(), host.size(), 0, nullptr) == 1;
  ERR_clear_error();
  return {expires, names_host};
}

kj::Promise<Tls::Stream> Tls::accept(Stream socket) const {
  return kj::evalNow([&] { return context_->wrapServer(kj::mv(socket)); });
}

kj::Promise<Tls::Stream> Tls::connect(Stream socket, const std::string& host) const {
  return kj::evalNow([&] { return context_->wrapClient(kj::mv(socket), host.c_str()); });
}

std::optional<std::string> tls_objection(const kj::Exception& failure) {
  const std::string_view text = failure.getDescription().cStr();
  const auto after = [&](std::size_t mark, std::size_t skip) {
    return printable(text.substr(mark + skip));
  };
  if (text.find("wrong version number") != std::string_view::npos)
    return "the other end does not speak TLS";
  if (text.find("is not trusted") != std::string_view::npos) {
    return "its certificate is not trusted: " + after(text.rfind(" = "), 3);
  }
  if (text.find("OpenSSL error") != std::string_view::npos) return after(text.rfind(':'), 1);
  return std::nullopt;
}

}  // namespace embank
