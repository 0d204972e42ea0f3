#include "node/http/status_server.h"

#include "core/model/errors.h"
#include "node/http/page_files.h"

namespace embank {
namespace {

constexpr const char* kMetricsType = "text/plain; version=0.0.4; charset=utf-8";
constexpr const char* kJsonType = "application/json";
constexpr const char* kPagePolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'";

// Drops the query, and the scheme and host that a proxy may leave in.
std::string_view path_of(std::string_view target) {
  target = target.substr(0, target.find('?'));
  const std::size_t scheme_end = target.find("://");
  if (target.starts_with('/') || scheme_end == std::string_view::npos) return target;
  const std::size_t slash = target.find('/', scheme_end + 3);
  return slash == std::string_view::npos ? "/" : target.substr(slash);
}

// Anybody may ask, so the answer omits the reason, which may name a table or a file.
HttpResponse readiness_of(StatusSource& source) {
  return failure_of([&] { source.check_ready(); }) ? line_response(503, "not ready")
                                                   : line_response(200, "ready");
}

double unix_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

StatusServer::StatusServer(const Address& address, HttpParts parts)
    : node_(parts),
      gate_{node_.tokens, node_.tls != nullptr, address.is_loopback()},
      start_time_(unix_time()),
      server_(listen_for_http(address, node_.tls)),
      readiness_("http-ready", [this] { return readiness_of(node_.source); }),
      metrics_("http-metrics",
               [this] { return content_response(kMetricsType, metrics_text(node_, start_time_)); }),
      store_("http-store", [this] { return content_response(kJsonType, store_json(node_)); }) {
  add_routes();
  server_->start([this](const HttpRequest& request, Respond respond) {
    if (const auto refusal = refusal_of(request)) return respond(*refusal);
    routes_.at(path_of(request.target))(std::move(respond));
  });
}

void StatusServer::add_routes() {
  const auto add_constant = [this](std::string_view path, const HttpResponse& response) {
    routes_[path] = [response](const Respond& respond) { respond(response); };
  };
  add_constant("/healthz", line_response(200, "ok"));
  routes_["/readyz"] = std::bind_front(&SlowRoute::ask, &readiness_);
  routes_["/metrics"] = std::bind_front(&SlowRoute::ask, &metrics_);
  routes_["/store.json"] = std::bind_front(&SlowRoute::ask, &store_);
  routes_["/traffic.json"] = [this](const Respond& respond) {
    respond(content_response(kJsonType, traffic_json(node_.traffic, start_time_)));
  };
  for (const PageFile& file : kPageFiles) {
    HttpResponse response = content_response(file.content_type, std::string(file.text));
    response.headers = {{"Content-Security-Policy", kPagePolicy}};
    add_constant(file.path, response);
  }
}

std::optional<HttpResponse> StatusServer::refusal_of(const HttpRequest& request) const {
  const std::string_view path = path_of(request.target);
  if (path != "/healthz" && path != "/readyz") {
    if (auto refusal = gate_.refusal_of(request)) return refusal;
  }
  if (!routes_.contains(path)) {
    return line_response(404, "not found; there are /, /metrics, /healthz and /readyz");
  }
  if (request.method != "GET" && request.method != "HEAD") {
    HttpResponse response = line_response(405, "only GET and HEAD are served");
    response.headers = {{"Allow", "GET, HEAD"}};
    return response;
  }
  if (request.has_body) return line_response(413, "a request must have no body");
  return std::nullopt;
}

}  // namespace embank
