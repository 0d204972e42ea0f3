#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "node/http/messages.h"

namespace embank {

// A route whose response may block, and so is made on a thread of its own. All requests that wait
// share one response, which is begun after they arrived, so it is never older than any of them.
// Destroying the route waits for the response that is being made, and drops later requests.
class SlowRoute {
 public:
  SlowRoute(const char* thread_name, std::function<HttpResponse()> make);

  void ask(Respond respond);

 private:
  void run(const std::stop_token& stop);

  const std::function<HttpResponse()> make_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<Respond> waiting_;
  std::jthread thread_;
};

}  // namespace embank
