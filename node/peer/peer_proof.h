// How two nodes show each other that they have the same token, without sending it:
//
//   member: a greeting and a random challenge
//   lead:   a random challenge
//   member: HMAC-SHA256 of "member" and both challenges, keyed by the token
//   lead:   the same with "lead", or zeros if the member's proof was wrong
#pragma once

#include <kj/async-io.h>

#include <string>

namespace embank {

// The promise gives false if the other end has another token, and fails if that end is no embank
// node. The arguments must outlive the promise.
kj::Promise<bool> prove_as_member(kj::AsyncIoStream& stream, const std::string& token);
kj::Promise<bool> prove_as_lead(kj::AsyncIoStream& stream, const std::string& token);

}  // namespace embank
