#pragma once

#include <doctest/doctest.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <string>

namespace embank::testing {

// A real `embank serve` on a free port. It must exit cleanly, so a sanitizer's report fails a test.
class NodeProcess {
 public:
  NodeProcess() {
    std::array<int, 2> output{};
    REQUIRE(pipe(output.data()) == 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, output[1], STDOUT_FILENO);
    const std::array<const char*, 5> words{EMBANK_BINARY, "serve", "--listen", "127.0.0.1:0"};
    REQUIRE(posix_spawn(&pid_, words[0], &actions, nullptr, const_cast<char**>(words.data()),
                        environ) == 0);
    posix_spawn_file_actions_destroy(&actions);
    close(output[1]);
    for (char letter = 0; read(output[0], &letter, 1) == 1 && letter != '\n';) address_ += letter;
    close(output[0]);
    address_.erase(0, address_.rfind(' ') + 1);
  }
  NodeProcess(const NodeProcess&) = delete;
  NodeProcess& operator=(const NodeProcess&) = delete;

  ~NodeProcess() {
    kill(pid_, SIGTERM);
    int status = -1;
    waitpid(pid_, &status, 0);
    CHECK(status == 0);
  }

  const std::string& address() const { return address_; }

 private:
  pid_t pid_ = 0;
  std::string address_;
};

}  // namespace embank::testing
