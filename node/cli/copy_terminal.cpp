#include "node/cli/copy_terminal.h"

#include <atomic>
#include <csignal>
#include <iostream>

#include "node/cli/progress_line.h"

namespace embank {
namespace {

std::atomic<bool> copy_is_stopped = false;

void stop_copy_on(int number) {
  struct sigaction action {};
  // A signal that is ignored, as under nohup, stays so.
  if (sigaction(number, nullptr, &action) != 0 || action.sa_handler == SIG_IGN) return;
  action.sa_handler = [](int) { copy_is_stopped = true; };
  // The second signal does not wait for a disk that hangs.
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  sigaction(number, &action, nullptr);
}

}  // namespace

void copy_on_terminal(const CopyOptions& options) {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) stop_copy_on(number);
  // A limit on the size of files is then an error, like a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  ProgressLine line("done");
  const auto say = [&](const std::string& text) {
    line.clear();
    std::cout << text << "\n" << std::flush;
  };
  const auto warn = [&](const std::string& text) {
    line.clear();
    std::cerr << "embank: " + text + "\n";
  };
  run_copy(options, {say, warn, std::bind_front(&ProgressLine::show, &line),
                     [] { return copy_is_stopped.load(); }});
}

}  // namespace embank
