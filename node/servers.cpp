#include "node/servers.h"

#include <kj/async-unix.h>
#include <malloc.h>

#include <iostream>

#include "net/listening.h"
#include "node/logging.h"
#include "node/process.h"
#include "node/rpc/rpc_server.h"

namespace embank {
namespace {

// Gives freed memory back to the system. The allocator would keep each thread's peak for ever.
kj::Promise<void> keep_returning_memory(kj::Timer& timer) {
  return timer.afterDelay(15 * kj::SECONDS).then([&timer] {
    malloc_trim(0);
    return keep_returning_memory(timer);
  });
}

std::optional<std::chrono::sys_seconds> certificate_expiry(const AccessConfig& access) {
  if (!access.has_tls()) return std::nullopt;
  return Tls(Tls::Role::server, access.tls).certificate().expires;
}

}  // namespace

Servers::Servers(const NodeConfig& config, const StoreSettings& settings)
    : config_(config),
      listener_(listen_on(config.listen, io_)),
      address_{config.listen.host, static_cast<std::uint16_t>(listener_->getPort())} {
  const AccessConfig& access = config.access;
  if (access.clients_speak_tls()) tls_.emplace(Tls::Role::server, access.tls);
  if (!config.http) return;
  http_.emplace(*config.http, HttpParts{settings, access.tokens, tls_ ? &access.tls : nullptr,
                                        traffic_, status_source_, certificate_expiry(access)});
  log_info(concat("status page on ", tls_ ? "https://" : "http://",
                  Address{config.http->host, http_->port()}.to_string(), "/"));
}

void Servers::announce_ready() {
  if (--steps_until_ready_ != 0) return;
  std::cout << "ready on " + address_.to_string() + "\n" << std::flush;
  tell_service_manager("READY=1");
}

void Servers::answer_until_signal(NodeParts node, const std::function<void()>& shut_down,
                                  std::string_view consequence) {
  const std::uint64_t connections = affordable_connections(config_.max_connections);
  if (connections < std::min<std::uint64_t>(config_.max_connections, 2048)) {
    log_warning(concat("the limit on open files leaves room for only ", connections,
                       " connections: raise it, as with ulimit -n"));
  }
  kj::Timer& timer = io_.provider->getTimer();
  Dispatcher dispatcher(node, config_.access.tokens, config_.max_bytes_in_flight, traffic_,
                        log_warning, log_info);
  KJ_DEFER(io_.waitScope.cancelAllDetached());
  RpcServer rpc(dispatcher, io_, tls_ ? &*tls_ : nullptr, connections);
  announce_ready();
  io_.unixEventPort.onSignal(SIGTERM)
      .exclusiveJoin(io_.unixEventPort.onSignal(SIGINT))
      .ignoreResult()
      .exclusiveJoin(rpc.accept_from(*listener_))
      .exclusiveJoin(keep_returning_memory(timer))
      .wait(io_.waitScope);

  log_info(concat("shutting down", consequence));
  tell_service_manager("STOPPING=1");
  status_source_.close();
  listener_ = nullptr;
  shut_down();
  // Leaves time to answer the calls in flight, so that their clients know the outcome.
  timer.afterDelay(200 * kj::MILLISECONDS).wait(io_.waitScope);
}

}  // namespace embank
