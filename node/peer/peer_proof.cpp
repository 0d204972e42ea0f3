#include "node/peer/peer_proof.h"

#include <kj/debug.h>

#include <memory>
#include <vector>

#include "net/token_proof.h"

namespace embank {
namespace {

using Block = std::array<unsigned char, 32>;

constexpr Block kGreeting{"embank peer link, version 1\n"};

struct Exchange {
  Block proof_of(const char* role, const std::string& token) const {
    std::vector<unsigned char> challenges(opening[1].begin(), opening[1].end());
    challenges.insert(challenges.end(), lead_challenge.begin(), lead_challenge.end());
    return make_proof(token, role, challenges);
  }

  bool heard_proof_of(const char* role, const std::string& token) const {
    return is_same_proof(heard, proof_of(role, token));
  }

  std::array<Block, 2> opening{kGreeting};  // The second block is the member's challenge.
  Block lead_challenge{};
  Block said{};
  Block heard{};
};

template <class Bytes>
kj::Promise<void> say_and_hear(kj::AsyncIoStream& stream, const Bytes& said, Block& heard) {
  return stream.write(&said, sizeof said).then([&] { return stream.read(&heard, sizeof heard); });
}

}  // namespace

kj::Promise<bool> prove_as_member(kj::AsyncIoStream& stream, const std::string& token) {
  const auto exchange = std::make_shared<Exchange>();
  exchange->opening[1] = draw_challenge();
  return say_and_hear(stream, exchange->opening, exchange->lead_challenge)
      .then([&stream, &token, exchange] {
        exchange->said = exchange->proof_of("member", token);
        return say_and_hear(stream, exchange->said, exchange->heard);
      })
      .then([&token, exchange] { return exchange->heard_proof_of("lead", token); });
}

kj::Promise<bool> prove_as_lead(kj::AsyncIoStream& stream, const std::string& token) {
  const auto exchange = std::make_shared<Exchange>();
  exchange->lead_challenge = draw_challenge();
  return stream.read(&exchange->opening, sizeof exchange->opening)
      .then([&stream, exchange] {
        if (exchange->opening[0] != kGreeting) {
          kj::throwFatalException(KJ_EXCEPTION(FAILED, "it is no embank node, or it speaks TLS"));
        }
        return say_and_hear(stream, exchange->lead_challenge, exchange->heard);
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
