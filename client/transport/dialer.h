#pragma once

#include <atomic>

#include "client/transport/connection.h"

namespace embank {

// Opens connections to one node, by whichever of its addresses answers. Safe for many threads.
class Dialer {
 public:
  Dialer(std::vector<Address> addresses, DialOptions options)
      : addresses_(std::move(addresses)), options_(std::move(options)) {}

  std::size_t addresses() const { return addresses_.size(); }

  // As Store::transport.
  const char* latest_transport() const {
    return shared_memory_ ? "shared memory" : options_.tls ? "tls" : "tcp";
  }

  // Throws NoAnswer, or Error if either end does not trust the other.
  std::unique_ptr<Connection> dial(const Deadline& deadline);

  // The next dial begins with the next address.
  void pass_over() { preferred_ = (preferred_ + 1) % addresses_.size(); }

 private:
  std::unique_ptr<Connection> dial_each_once(const Deadline& deadline);

  const std::vector<Address> addresses_;
  const DialOptions options_;
  std::atomic<std::size_t> preferred_ = 0;   // The address that answered last.
  std::atomic<bool> shared_memory_ = false;  // Whether that connection has it.
};

}  // namespace embank
