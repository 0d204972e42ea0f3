#include "net/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <ctime>
#include <system_error>

#include "core/model/errors.h"

namespace embank {
namespace {

void free_context(SSL_CTX* context) {
  const OpenSslGuard guard;
  SSL_CTX_free(context);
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
  SSL_CTX* const context = SSL_CTX_new(TLS_method());
  if (context == nullptr) throw std::bad_alloc();
  context_.reset(context, free_context);
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION);
  // Rows are bulky, and AES-128 is the quickest of the three.
  SSL_CTX_set_ciphersuites(
      context, "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256");
  SSL_CTX_set_cipher_list(context, "ECDHE+AESGCM:ECDHE+CHACHA20");
  if (role != Role::client) present_certificate(context, files);
  if (role == Role::server) return;
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  check_loaded(SSL_CTX_load_verify_file(context, files.ca_file.c_str()), "ca_file", files.ca_file);
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  // A node shows one certificate to all, and it is often issued for servers alone.
  SSL_CTX_set_purpose(context, X509_PURPOSE_SSL_SERVER);
}

Tls::Certificate Tls::certificate(const std::string& host) const {
  SSL_CTX* const context = context_.get();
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

kj::Own<Channel> Tls::accept(kj::Own<Channel> plain) const {
  const OpenSslGuard guard;
  SSL* const connection = SSL_new(context_.get());
  kj::Own<Channel> channel = tls_channel(connection, kj::mv(plain));
  SSL_set_accept_state(connection);
  return channel;
}

kj::Own<Channel> Tls::connect(kj::Own<Channel> plain, const std::string& host) const {
  const OpenSslGuard guard;
  SSL* const connection = SSL_new(context_.get());
  kj::Own<Channel> channel = tls_channel(connection, kj::mv(plain));
  SSL_set_connect_state(connection);
  const bool is_address =
      X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(connection), host.c_str()) == 1;
  if (!is_address && (host.empty() || SSL_set1_host(connection, host.c_str()) != 1 ||
                      SSL_set_tlsext_host_name(connection, host.c_str()) != 1)) {
    throw invalid_argument("no certificate can name the host ", quote(host));
  }
  return channel;
}

}  // namespace embank
