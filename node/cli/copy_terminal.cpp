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
  // It starts anew after each message, so that the short updates of a watch show no progress.
  std::mutex mutex;
  std::optional<ProgressLine> line;
  const auto print = [&](std::ostream& stream, const std::string& text) {
    const std::lock_guard lock(mutex);
    line.reset();
    stream << text + "\n" << std::flush;
  };
  const auto show = [&](std::uint64_t done, std::uint64_t total) {
    const std::lock_guard lock(mutex);
    if (!line) line.emplace("done");
    line->show(done, total);
  };
  run_copy(options, {[&](const std::string& text) { print(std::cout, text); },
                     [&](const std::string& text) { print(std::cerr, "embank: " + text); }, show,
                     [] { return copy_is_stopped.load(); }});
}

}  // namespace embank
