#include "net/tls.h"

#include <kj/compat/tls.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include "base/fork.h"
#include "base/text.h"
#include "net/tls_setup.h"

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

}  // namespace

Tls::Tls(Role role, const TlsFiles& files) {
  const ForkGuard guard;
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
  trust_authorities(context, files.ca_file);
  SSL_CTX_set_cert_verify_callback(context, verify_name_or_address, nullptr);
  // A node shows one certificate to all, and it is often issued for servers alone.
  SSL_CTX_set_purpose(context, X509_PURPOSE_SSL_SERVER);
}

Tls::~Tls() {
  const ForkGuard guard;
  context_ = nullptr;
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
