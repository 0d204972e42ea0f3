#include "core/model/access.h"

#include <algorithm>
#include <fstream>
#include <system_error>

#include "core/model/errors.h"

namespace embank {
namespace {

bool is_same_secret(std::string_view offered, std::string_view secret) {
  if (secret.empty()) return false;
  volatile std::size_t difference = offered.size() ^ secret.size();
  for (std::size_t i = 0; i < offered.size(); ++i) {
    difference = difference | static_cast<unsigned char>(offered[i] ^ secret[i % secret.size()]);
  }
  return difference == 0;
}

}  // namespace

Rights Tokens::rights_of(std::string_view offered) const {
  offered = bare_token(offered);
  if (write.empty() || is_same_secret(offered, write)) return Rights::write;
  return is_same_secret(offered, read) ? Rights::read : Rights::none;
}

std::string_view bare_token(std::string_view text) {
  constexpr std::string_view kMark = "\xef\xbb\xbf";
  constexpr std::string_view kSpace = " \t\r\n\v\f";
  if (text.starts_with(kMark)) text.remove_prefix(kMark.size());
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSpace)));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string read_token_file(std::string_view given_as, const std::string& path) {
  const auto refuse = [&](const auto&... why) {
    return invalid_argument("cannot use ", given_as, " ", printable(path), ": ", why...);
  };
  std::ifstream file(path, std::ios::binary);
  std::string text(kLongestToken + 1, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (file) throw refuse("it has more than ", kLongestToken, " bytes");
  if (!file.eof()) throw refuse(std::generic_category().message(errno));
  text.resize(static_cast<std::size_t>(file.gcount()));

  std::string token(bare_token(text));
  if (token.empty()) throw refuse("it is empty");
  if (token.starts_with("\xff\xfe") || token.starts_with("\xfe\xff")) {
    throw refuse("it is UTF-16: save it as UTF-8");
  }
  const auto is_control = [](unsigned char byte) { return byte < ' ' || byte == 0x7f; };
  if (!is_utf8(token) || std::ranges::any_of(token, is_control)) {
    throw refuse("it must hold one line of text, such as from `openssl rand -hex 32`");
  }
  return token;
}

}  // namespace embank
