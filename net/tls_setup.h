// How embank sets up OpenSSL, for KJ's streams and Asio's alike. These throw Error, which names
// the file.
#pragma once

#include <chrono>

#include "core/model/access.h"

struct ssl_ctx_st;

namespace embank {

// The context then shows the certificate, and speaks TLS 1.2 or later.
void present_certificate(ssl_ctx_st* context, const TlsFiles& files);

// The context then trusts the certificates of that file.
void trust_authorities(ssl_ctx_st* context, const std::string& ca_file);

struct CertificateFacts {
  // The earliest expiry of all the certificates in the file, which may hold a chain.
  std::chrono::sys_seconds expires;
  bool names_host = false;
};

// These try the files on a throwaway context, to report errors before anything listens.
CertificateFacts check_certificate(const TlsFiles& files, const std::string& host = {});
void check_authorities(const std::string& ca_file);

}  // namespace embank
