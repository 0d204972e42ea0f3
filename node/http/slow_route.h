#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "node/http/messages.h"

namespace embank {

// Makes a response that may block, on a thread of its own. All who wait share one, which is begun
// after they asked, so it is never older than the request.
class SlowRoute {
 public:
  SlowRoute(const char* thread_name, std::function<HttpResponse()> make);
  // Waits for the response that is being made. Later ones are never given.
  ~SlowRoute();

  void ask(Respond respond);

 private:
  void run();

  const std::function<HttpResponse()> make_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Respond> waiting_;
  bool is_stopping_ = false;
  std::thread thread_;
};

}  // namespace embank
