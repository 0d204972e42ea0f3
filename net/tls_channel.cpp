#include "net/tls_channel.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <array>
#include <cstring>
#include <exception>
#include <utility>

#include "base/text.h"
#include "embank/array.h"
#include "net/tls.h"

namespace embank {
namespace {

constexpr std::string_view kObjectionMark = "TLS: ";
constexpr std::size_t kRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;
constexpr std::size_t kMostSealedBytes = SSL3_RT_MAX_PACKET_SIZE;
// Many records go with each system call, and still few enough to stay in a core's cache.
constexpr std::size_t kBatchBytes = std::size_t{256} << 10;
constexpr std::size_t kFirstReadBytes = std::size_t{4} << 10;

// An error that other code has left in this thread's queue would be taken for ours.
struct InOpenSsl : OpenSslGuard {
  InOpenSsl() { ERR_clear_error(); }
};

// Sealed bytes between OpenSSL and the socket. An idle connection holds none.
class SealedBytes {
 public:
  std::span<std::byte> held() const { return {buffer_.data() + first_, end_ - first_}; }
  bool empty() const { return first_ == end_; }

  // At least that much room after what is held.
  std::span<std::byte> room(std::size_t least) {
    if (buffer_.size() - end_ < least) {
      const auto larger = Array<std::byte>::uninitialized(held().size() + least);
      std::ranges::copy(held(), larger.begin());
      end_ -= std::exchange(first_, 0);
      buffer_ = larger;
    }
    return std::span(buffer_).subspan(end_);
  }

  void grow(std::size_t bytes) { end_ += bytes; }

  void drop(std::size_t bytes) {
    first_ += bytes;
    if (empty()) *this = {};
  }

 private:
  Array<std::byte> buffer_;
  std::size_t first_ = 0;
  std::size_t end_ = 0;
};

class TlsChannel final : public Channel {
 public:
  TlsChannel(SSL* connection, kj::Own<Channel> plain) : plain_(kj::mv(plain)) {
    const OpenSslGuard guard;
    ssl_.reset(connection);
    method_.reset(BIO_meth_new(BIO_TYPE_SOURCE_SINK, "embank"));
    if (!ssl_ || !method_) throw std::bad_alloc();
    BIO_meth_set_read_ex(method_.get(), give_sealed);
    BIO_meth_set_write_ex(method_.get(), take_sealed);
    BIO_meth_set_ctrl(method_.get(), [](BIO*, int command, long, void*) -> long {
      return command == BIO_CTRL_FLUSH ? 1 : 0;
    });
    BIO* const both_ways = BIO_new(method_.get());
    if (both_ways == nullptr) throw std::bad_alloc();
    BIO_set_data(both_ways, this);
    SSL_set_bio(ssl_.get(), both_ways, both_ways);
  }

  ~TlsChannel() override {
    const OpenSslGuard guard;
    ssl_ = nullptr;
  }

  bool open() override {
    if (is_open_) return true;
    const InOpenSsl guard;
    while (!succeeded(SSL_do_handshake(ssl_.get()))) {
      flush();
      if (fetch(kFirstReadBytes)) continue;
      if (has_ended()) throw_disconnected("the other end closed it during TLS's handshake");
      return false;
    }
    flush();
    return is_open_ = true;
  }

  std::size_t read(std::span<std::byte> into) override {
    if (!open()) return 0;
    flush();
    const InOpenSsl guard;
    std::size_t done = 0;
    while (done < into.size()) {
      std::size_t count = 0;
      const bool has_bytes = !in_.empty() || SSL_pending(ssl_.get()) > 0;
      if (has_bytes &&
          succeeded(SSL_read_ex(ssl_.get(), &into[done], into.size() - done, &count))) {
        done += count;
      } else if (done > 0 || was_shut_down_ ||
                 !fetch(std::clamp(into.size(), kFirstReadBytes, kBatchBytes))) {
        break;
      }
    }
    return done;
  }

  std::size_t write(std::span<const iovec> pieces) override {
    if (!open() || !flush()) return 0;
    const InOpenSsl guard;
    std::size_t total = 0;
    for (const iovec& piece : pieces) total += piece.iov_len;
    total = std::min(total, kBatchBytes);
    constexpr std::size_t kBytesForSeal = kMostSealedBytes - kRecordBytes;
    out_.room(total + (total / kRecordBytes + 1) * kBytesForSeal);

    std::span<const std::byte> rest;
    const auto take = [&](std::size_t most) {
      for (; rest.empty(); pieces = pieces.subspan(1)) {
        rest = {static_cast<const std::byte*>(pieces[0].iov_base), pieces[0].iov_len};
      }
      const auto taken = rest.first(std::min(most, rest.size()));
      rest = rest.subspan(taken.size());
      return taken;
    };
    for (std::size_t done = 0; done < total; done += kRecordBytes) {
      const std::size_t size = std::min(kRecordBytes, total - done);
      std::span<const std::byte> record = take(size);
      // Each record costs a seal, so small pieces share one.
      std::array<std::byte, kRecordBytes> joined;
      if (record.size() < size) {
        for (auto end = std::ranges::copy(record, joined.begin()).out; end != &joined[0] + size;) {
          end = std::ranges::copy(take(&joined[0] + size - end), end).out;
        }
        record = std::span(joined).first(size);
      }
      std::size_t count = 0;
      if (!succeeded(SSL_write_ex(ssl_.get(), record.data(), size, &count))) {
        throw_disconnected("the other end has ended TLS");
      }
    }
    flush();
    return total;
  }

  bool flush() override {
    while (!out_.empty()) {
      const iovec piece{out_.held().data(), out_.held().size()};
      const std::size_t count = plain_->write({&piece, 1});
      if (count == 0) return false;
      out_.drop(count);
    }
    return true;
  }

  // Messages carry their length, so truncation is noticed without TLS's closing alert.
  bool has_ended() const override { return was_shut_down_ || plain_->has_ended(); }
  int socket() const override { return plain_->socket(); }
  LinkState state() const override { return plain_->state(); }

  short request_wakeup(Wants wants) override {
    if (!wants.to_read && !wants.to_write) return 0;
    // A read may have sent the sealed bytes, or ended the handshake, that a writer waits for.
    const bool to_write = !out_.empty() || (wants.to_write && is_open_);
    return plain_->request_wakeup({wants.to_read || !is_open_, to_write});
  }

 private:
  static int give_sealed(BIO* bio, char* to, std::size_t most, std::size_t* given) {
    SealedBytes& in = static_cast<TlsChannel*>(BIO_get_data(bio))->in_;
    BIO_clear_retry_flags(bio);
    *given = std::min(most, in.held().size());
    if (*given == 0) {
      BIO_set_retry_read(bio);
      return 0;
    }
    std::memcpy(to, in.held().data(), *given);
    in.drop(*given);
    return 1;
  }

  static int take_sealed(BIO* bio, const char* from, std::size_t size, std::size_t* taken) {
    SealedBytes& out = static_cast<TlsChannel*>(BIO_get_data(bio))->out_;
    // Only a write fills a batch. More is what a peer has provoked, and does not read.
    if (out.held().size() > 2 * kBatchBytes) return 0;
    try {
      std::memcpy(out.room(size).data(), from, size);
    } catch (const std::bad_alloc&) {
      return 0;
    }
    out.grow(*taken = size);
    return 1;
  }

  bool fetch(std::size_t most) {
    const std::size_t count = plain_->read(in_.room(most));
    in_.grow(count);
    in_.drop(0);
    return count > 0;
  }

  // False if OpenSSL needs more bytes, or the other end has said that none will come.
  bool succeeded(int result) {
    if (result == 1) return true;
    const int problem = SSL_get_error(ssl_.get(), result);
    was_shut_down_ = problem == SSL_ERROR_ZERO_RETURN;
    if (problem == SSL_ERROR_WANT_READ || was_shut_down_) return false;
    const std::string why = objection();
    ERR_clear_error();
    kj::runCatchingExceptions([this] { flush(); });  // The alert tells the other end why.
    if (why.empty()) throw_disconnected("TLS has broken off");
    kj::throwFatalException({kj::Exception::Type::FAILED, __FILE__, __LINE__,
                             kj::heapString(concat(kObjectionMark, why).c_str())});
  }

  std::string objection() const {
    if (const long verdict = SSL_get_verify_result(ssl_.get()); verdict != X509_V_OK) {
      return concat("its certificate is not trusted: verify failed: ",
                    X509_verify_cert_error_string(verdict));
    }
    const unsigned long first = ERR_peek_error();
    if (ERR_GET_REASON(first) == SSL_R_WRONG_VERSION_NUMBER) {
      return "the other end does not speak TLS";
    }
    const char* const reason = ERR_reason_error_string(first);
    return reason != nullptr ? reason : "";
  }

  kj::Own<Channel> plain_;
  std::unique_ptr<BIO_METHOD, decltype(&BIO_meth_free)> method_{nullptr, BIO_meth_free};
  std::unique_ptr<SSL, decltype(&SSL_free)> ssl_{nullptr, SSL_free};
  SealedBytes in_;
  SealedBytes out_;
  bool is_open_ = false;
  bool was_shut_down_ = false;
};

}  // namespace

kj::Own<Channel> tls_channel(SSL* connection, kj::Own<Channel> plain) {
  return kj::heap<TlsChannel>(connection, kj::mv(plain));
}

std::optional<std::string> tls_objection(const kj::Exception& failure) {
  const std::string_view text = failure.getDescription().cStr();
  if (!text.starts_with(kObjectionMark)) return std::nullopt;
  return printable(text.substr(kObjectionMark.size()));
}

}  // namespace embank
