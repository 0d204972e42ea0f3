#include "node/http/server.h"

#include <pthread.h>

// Boost 1.74 uses std::exchange without including it.
#include <utility>
// clang-format off
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/bind_handler.hpp>
#include <boost/beast/core/detect_ssl.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>
// clang-format on

#include <set>
#include <thread>

#include "core/model/errors.h"
#include "net/tls.h"
#include "node/logging.h"

namespace embank {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
namespace http = beast::http;
using asio::ip::tcp;
using beast::error_code;
using std::chrono::steady_clock;

constexpr std::size_t kMostConnections = 64;
// Room for the longest token, and for the cookies that a browser keeps for localhost.
constexpr std::uint32_t kMostHeaderBytes = 32 << 10;
constexpr std::size_t kMostUnsentBytes = 64 << 20;
// The kernel would let each socket's buffer grow to megabytes.
constexpr int kSendBufferBytes = 128 << 10;

constexpr std::chrono::seconds kRequestDeadline{10};  // A TLS handshake has as long.
constexpr std::chrono::seconds kResponseDeadline{30};
constexpr std::chrono::seconds kCloseDeadline{2};
constexpr std::chrono::milliseconds kAcceptRetry{100};
constexpr std::chrono::milliseconds kTimeToAsk{50};
constexpr std::chrono::milliseconds kTimeToBeAnswered{500};

using Parser = http::request_parser<http::empty_body>;

HttpRequest plain_request(const Parser& parser, bool is_encrypted) {
  const auto& message = parser.get();
  HttpRequest request{.method = std::string(message.method_string()),
                      .target = std::string(message.target()),
                      .is_encrypted = is_encrypted,
                      .has_body = !parser.is_done()};
  for (const auto& field : message) {
    request.headers.emplace(lowercase(field.name_string()), field.value());
  }
  return request;
}

bool is_malformed(error_code error) {
  return error.category() == make_error_code(http::error::bad_target).category() &&
         error != http::error::end_of_stream && error != http::error::partial_message;
}

// One client: its handshake, and then its requests one by one. Each step has a deadline.
class HttpConnection : public std::enable_shared_from_this<HttpConnection> {
 public:
  struct Owner {
    asio::io_context& io;
    HttpServer::Handler handler;
    std::function<void()> on_send;
    std::function<void(HttpConnection&)> on_close;
  };

  HttpConnection(tcp::socket socket, std::string peer, const Owner& owner)
      : socket_(std::move(socket)), peer_(std::move(peer)), owner_(owner), deadline_(owner.io) {}

  void start(asio::ssl::context* tls) {
    error_code ignored;
    socket_.set_option(tcp::no_delay(true), ignored);
    socket_.set_option(tcp::socket::send_buffer_size(kSendBufferBytes), ignored);
    if (tls == nullptr) return read_request();
    allow(kRequestDeadline);
    beast::async_detect_ssl(socket_, input_,
                            [self = shared_from_this(), tls](error_code error, bool is_encrypted) {
                              if (self->has_failed(error)) return;
                              is_encrypted ? self->shake_hands(*tls) : self->read_request();
                            });
  }

  void close() {
    if (!socket_.is_open()) return;
    error_code ignored;
    socket_.close(ignored);
    deadline_.cancel();
    owner_.on_close(*this);
  }

  const std::string& peer() const { return peer_; }
  bool is_being_answered() const { return is_being_answered_; }
  // When its current request or response began.
  steady_clock::time_point since() const { return since_; }
  // It is not closed for a newcomer before this, or a flood would leave no time to serve anybody.
  steady_clock::time_point safe_until() const {
    return since_ + (is_being_answered_ ? kTimeToBeAnswered : kTimeToAsk);
  }
  const std::string* unsent_body() const { return body_.get(); }

 private:
  // One type for all steps, so that Beast's operations are compiled only once.
  auto then(void (HttpConnection::*step)(error_code, std::size_t)) {
    return beast::bind_front_handler(step, shared_from_this());
  }

  template <class Operation>
  void on_stream(Operation operation) {
    tls_ ? operation(*tls_) : operation(socket_);
  }

  // Sets the deadline for the whole of the next step, so that trickling bytes cannot extend it.
  void allow(steady_clock::duration time) {
    since_ = steady_clock::now();
    deadline_.expires_at(since_ + time);
    deadline_.async_wait([self = shared_from_this()](error_code error) {
      if (!error && self->deadline_.expiry() <= steady_clock::now()) self->close();
    });
  }

  bool has_failed(error_code error) {
    if (error) close();
    return !socket_.is_open();
  }

  void shake_hands(asio::ssl::context& context) {
    allow(kRequestDeadline);
    tls_.emplace(socket_, context);
    tls_->async_handshake(asio::ssl::stream_base::server, input_.data(),
                          then(&HttpConnection::on_handshake));
  }

  void on_handshake(error_code error, std::size_t bytes_used) {
    if (has_failed(error)) return;
    input_.consume(bytes_used);
    read_request();
  }

  void read_request() {
    allow(kRequestDeadline);
    parser_.emplace();
    parser_->header_limit(kMostHeaderBytes);
    // No body is read. The parser would take the claim of a long one for a bad header.
    parser_->body_limit(std::numeric_limits<std::uint64_t>::max());
    on_stream([&](auto& stream) {
      http::async_read_header(stream, input_, *parser_, then(&HttpConnection::on_request));
    });
  }

  void on_request(error_code error, std::size_t) {
    if (has_failed(is_malformed(error) ? error_code() : error)) return;
    is_being_answered_ = true;
    allow(kResponseDeadline);
    if (error == http::error::header_limit || error == http::error::buffer_overflow) {
      return send(line_response(431, "the header is over " + format_bytes(kMostHeaderBytes)));
    }
    if (error) return send(line_response(400, "that is not an HTTP request"));
    owner_.handler(plain_request(*parser_, tls_.has_value()),
                   [&io = owner_.io, weak = weak_from_this()](HttpResponse response) {
                     asio::post(io, [weak, response = std::move(response)] {
                       if (const auto self = weak.lock()) self->send(response);
                     });
                   });
  }

  void send(const HttpResponse& response) {
    if (!socket_.is_open()) return;
    const auto& request = parser_->get();
    body_ = response.body;
    response_ = {};
    response_.result(response.status);
    response_.version(parser_->is_done() ? request.version() : 11);
    response_.keep_alive(parser_->is_done() && request.keep_alive());
    response_.content_length(body_->size());
    response_.set(http::field::content_type, response.content_type);
    response_.set(http::field::cache_control, "no-store");
    response_.set("X-Content-Type-Options", "nosniff");
    for (const auto& [name, value] : response.headers) response_.set(name, value);
    if (request.method() != http::verb::head) response_.body() = {body_->data(), body_->size()};
    on_stream([&](auto& stream) {
      http::async_write(stream, response_, then(&HttpConnection::on_sent));
    });
    owner_.on_send();
  }

  void on_sent(error_code error, std::size_t) {
    body_.reset();
    is_being_answered_ = false;
    if (has_failed(error)) return;
    if (response_.keep_alive()) return read_request();
    allow(kCloseDeadline);
    if (!tls_) return stop_sending();
    tls_->async_shutdown([self = shared_from_this()](error_code) { self->stop_sending(); });
  }

  // Closing with unread input would reset the connection, and the response might be lost.
  void stop_sending() {
    error_code error;
    socket_.shutdown(tcp::socket::shutdown_send, error);
    input_.clear();
    discard_input(error, 0);
  }

  void discard_input(error_code error, std::size_t) {
    if (has_failed(error)) return;
    socket_.async_read_some(input_.prepare(kMostHeaderBytes), then(&HttpConnection::discard_input));
  }

  tcp::socket socket_;
  std::optional<asio::ssl::stream<tcp::socket&>> tls_;
  const std::string peer_;
  const Owner& owner_;
  asio::steady_timer deadline_;
  steady_clock::time_point since_;
  bool is_being_answered_ = false;

  beast::flat_buffer input_{kMostHeaderBytes};
  std::optional<Parser> parser_;
  http::response<http::span_body<const char>> response_;
  std::shared_ptr<const std::string> body_;
};

std::optional<asio::ssl::context> tls_context(const TlsFiles* files) {
  if (files == nullptr) return std::nullopt;
  asio::ssl::context context(asio::ssl::context::tls_server);
  present_certificate(context.native_handle(), *files);
  return context;
}

tcp::acceptor acceptor_on(const Address& address, asio::io_context& io) {
  try {
    const auto found = tcp::resolver(io).resolve(address.host, std::to_string(address.port),
                                                 tcp::resolver::numeric_service);
    // A name such as localhost may have both kinds of address, and every client tries IPv4.
    const auto v4 = std::find_if(found.begin(), found.end(), [](const auto& entry) {
      return entry.endpoint().address().is_v4();
    });
    tcp::acceptor acceptor(io, (v4 == found.end() ? found.begin() : v4)->endpoint());
    acceptor.non_blocking(true);
    return acceptor;
  } catch (const boost::system::system_error& failure) {
    throw Error(ErrorKind::unavailable, concat("cannot listen for HTTP on ", address.to_string(),
                                               ": ", failure.code().message()));
  }
}

class Listener final : public HttpServer {
 public:
  Listener(const Address& address, const TlsFiles* tls)
      : tls_(tls_context(tls)),
        acceptor_(acceptor_on(address, io_)),
        port_(acceptor_.local_endpoint().port()) {}

  ~Listener() override { stop(); }

  std::uint16_t port() const override { return port_; }

  void start(Handler handler) override {
    owner_.handler = std::move(handler);
    await_client();
    thread_ = std::thread([this] {
      // The connection whose step threw is left to its deadline.
      while (const auto failure = failure_of([&] { io_.run(); })) {
        log_warning(concat("an HTTP connection failed: ", failure->what()));
      }
    });
    pthread_setname_np(thread_.native_handle(), "http");
  }

  void stop() override {
    io_.stop();
    if (thread_.joinable()) thread_.join();
  }

 private:
  // Waits for a client without accepting it, so that room is made first, and only when needed.
  void await_client() {
    acceptor_.async_wait(tcp::acceptor::wait_read, [this](error_code) {
      steady_clock::time_point next = steady_clock::now() + kAcceptRetry;
      failure_of([&] { next = admit_client(); });
      if (next <= steady_clock::now()) return await_client();
      pause_.expires_at(next);
      pause_.async_wait([this](error_code) { await_client(); });
    });
  }

  // This and make_room return the time at which to look for the next client.
  steady_clock::time_point admit_client() {
    if (connections_.size() >= kMostConnections) return make_room();
    tcp::socket socket(io_);
    tcp::endpoint peer;
    error_code error;
    acceptor_.accept(socket, peer, error);
    if (error == asio::error::no_descriptors && !connections_.empty()) return make_room();
    if (error == asio::error::would_block || error == asio::error::connection_aborted) return {};
    if (error) return steady_clock::now() + kAcceptRetry;
    const auto connection =
        std::make_shared<HttpConnection>(std::move(socket), peer.address().to_string(), owner_);
    connections_.push_back(connection);
    connection->start(tls_ ? &*tls_ : nullptr);
    return {};
  }

  steady_clock::time_point make_room() {
    auto candidates = connections_;
    // Connections that are being answered are spared, unless they are more than half of all.
    const auto is_being_answered = std::mem_fn(&HttpConnection::is_being_answered);
    if (2 * std::ranges::count_if(candidates, is_being_answered) <= std::ssize(candidates)) {
      std::erase_if(candidates, is_being_answered);
    }
    // A host that floods the port pushes out its own connections.
    std::map<std::string, std::size_t> held;
    std::size_t most = 0;
    for (const auto& each : candidates) most = std::max(most, ++held[each->peer()]);
    std::erase_if(candidates, [&](const auto& each) { return held[each->peer()] < most; });

    const auto first = *std::ranges::min_element(candidates, {}, &HttpConnection::safe_until);
    if (first->safe_until() <= steady_clock::now()) first->close();
    return first->safe_until();
  }

  // Drops the clients that have been slow for longest.
  void limit_unsent_bytes() {
    auto newest_first = connections_;
    std::erase_if(newest_first, [](const auto& each) { return each->unsent_body() == nullptr; });
    std::ranges::sort(newest_first, std::greater(), &HttpConnection::since);
    std::set<const std::string*> kept;
    std::size_t bytes = 0;
    for (const auto& connection : newest_first) {
      const std::string* const body = connection->unsent_body();
      if (kept.contains(body)) continue;
      if (bytes > kMostUnsentBytes) {
        connection->close();
      } else {
        kept.insert(body);
        bytes += body->size();
      }
    }
  }

  void forget(const HttpConnection& connection) {
    std::erase_if(connections_, [&](const auto& each) { return each.get() == &connection; });
    pause_.cancel();  // There is room now.
  }

  std::optional<asio::ssl::context> tls_;
  asio::io_context io_{1};
  tcp::acceptor acceptor_;
  asio::steady_timer pause_{io_};
  const std::uint16_t port_;
  HttpConnection::Owner owner_{.io = io_,
                               .on_send = [this] { limit_unsent_bytes(); },
                               .on_close = [this](HttpConnection& closed) { forget(closed); }};
  std::vector<std::shared_ptr<HttpConnection>> connections_;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<HttpServer> listen_for_http(const Address& address, const TlsFiles* tls) {
  return std::make_unique<Listener>(address, tls);
}

}  // namespace embank
