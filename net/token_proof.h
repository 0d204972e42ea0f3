// How one end of a connection shows that it has a token, without sending it: by an HMAC-SHA256 of
// the other end's random challenge, keyed by the token.
#pragma once

#include <array>
#include <span>
#include <string_view>

namespace embank {

using Challenge = std::array<unsigned char, 32>;
using Proof = std::array<unsigned char, 32>;

Challenge draw_challenge();

// The role says who proves, so that a proof for one purpose is of no use for another.
Proof make_proof(std::string_view token, std::string_view role,
                 std::span<const unsigned char> challenge);

// A client's role says whether it speaks TLS. A proof that was made in the clear therefore cannot
// be passed on to a node that asks for TLS.
std::string_view client_role(bool speaks_tls);

// Its time does not depend on how much of the offer is right.
bool is_same_proof(std::span<const unsigned char> offered, const Proof& expected);

}  // namespace embank
