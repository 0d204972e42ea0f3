#include "net/token_proof.h"

#include <kj/debug.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include <vector>

namespace embank {

Challenge draw_challenge() {
  Challenge challenge{};
  const int drawn = RAND_bytes(challenge.data(), static_cast<int>(challenge.size()));
  KJ_ASSERT(drawn == 1);
  return challenge;
}

Proof make_proof(std::string_view token, std::string_view role,
                 std::span<const unsigned char> challenge) {
  std::vector<unsigned char> text(role.begin(), role.end());
  text.insert(text.end(), challenge.begin(), challenge.end());
  Proof proof{};
  const unsigned char* const made = HMAC(EVP_sha256(), token.data(), static_cast<int>(token.size()),
                                         text.data(), text.size(), proof.data(), nullptr);
  KJ_ASSERT(made != nullptr);
  return proof;
}

std::string_view client_role(bool speaks_tls) {
  return speaks_tls ? "client tls" : "client tcp";
}

bool is_same_proof(std::span<const unsigned char> offered, const Proof& expected) {
  return offered.size() == expected.size() &&
         CRYPTO_memcmp(offered.data(), expected.data(), expected.size()) == 0;
}

}  // namespace embank
