// HTTP's requests and responses as plain values, so that only the server needs Beast.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace embank {

// Any part of it may hold a token, so none goes into a log or a response.
struct HttpRequest {
  std::string method;
  std::string target;
  std::map<std::string, std::string, std::less<>> headers;  // By their names in lower case.
  bool is_encrypted = false;
  bool has_body = false;  // It is never read.

  std::string_view header(std::string_view name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? std::string_view() : found->second;
  }
};

struct HttpResponse {
  unsigned status = 200;
  const char* content_type = "";
  std::shared_ptr<const std::string> body;  // Many connections may send the same one.
  std::vector<std::pair<const char*, const char*>> headers;
};

inline HttpResponse content_response(const char* content_type, std::string body) {
  return {200, content_type, std::make_shared<const std::string>(std::move(body))};
}

inline HttpResponse line_response(unsigned status, const std::string& line) {
  return {status, "text/plain; charset=utf-8", std::make_shared<const std::string>(line + "\n")};
}

// To be called once, on any thread.
using Respond = std::function<void(HttpResponse)>;

}  // namespace embank
