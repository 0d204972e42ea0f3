#include "node/peer_proof.h"

#include <kj/debug.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include <array>
#include <memory>

namespace embank {
namespace {

using Block = std::array<unsigned char, 32>;

constexpr Block kGreeting{"embank peer link, version 1\n"};

struct Exchange {
  Block proof_of(std::string role, const std::string& token) const {
    role.append(opening[1].begin(), opening[1].end()).append(of_lead.begin(), of_lead.end());
    Block proof{};
    const unsigned char* const made = HMAC(
        EVP_sha256(), token.data(), static_cast<int>(token.size()),
        reinterpret_cast<const unsigned char*>(role.data()), role.size(), proof.data(), nullptr);
    KJ_ASSERT(made != nullptr);
    return proof;
  }

  bool heard_proof_of(const char* role, const std::string& token) const {
    return CRYPTO_memcmp(heard.data(), proof_of(role, token).data(), heard.size()) == 0;
  }

  std::array<Block, 2> opening{kGreeting};  // And the member's challenge.
  Block of_lead{};
  Block said{};
  Block heard{};
};

void draw_challenge(Block& challenge) {
  const int drawn = RAND_bytes(challenge.data(), static_cast<int>(challenge.size()));
  KJ_ASSERT(drawn == 1);
}

template <class Bytes>
kj::Promise<void> say_and_hear(kj::AsyncIoStream& stream, const Bytes& said, Block& heard) {
  return stream.write(&said, sizeof said).then([&] { return stream.read(&heard, sizeof heard); });
}

}  // namespace

kj::Promise<bool> prove_as_member(kj::AsyncIoStream& stream, const std::string& token) {
  const auto exchange = std::make_shared<Exchange>();
  draw_challenge(exchange->opening[1]);
  return say_and_hear(stream, exchange->opening, exchange->of_lead)
      .then([&stream, &token, exchange] {
        exchange->said = exchange->proof_of("member", token);
        return say_and_hear(stream, exchange->said, exchange->heard);
      })
      .then([&token, exchange] { return exchange->heard_proof_of("lead", token); });
}

kj::Promise<bool> prove_as_lead(kj::AsyncIoStream& stream, const std::string& token) {
  const auto exchange = std::make_shared<Exchange>();
  draw_challenge(exchange->of_lead);
  return stream.read(&exchange->opening, sizeof exchange->opening)
      .then([&stream, exchange] {
        if (exchange->opening[0] != kGreeting) {
          kj::throwFatalException(KJ_EXCEPTION(FAILED, "it is no embank node, or it speaks TLS"));
        }
        return say_and_hear(stream, exchange->of_lead, exchange->heard);
      })
      .then([&stream, &token, exchange] {
        const bool is_right = exchange->heard_proof_of("member", token);
        if (is_right) exchange->said = exchange->proof_of("lead", token);
        return stream.write(&exchange->said, sizeof(Block)).then([exchange, is_right] {
          return is_right;
        });
      });
}

}  // namespace embank
