#include "node/logging.h"

#include <poll.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include "core/specs/options.h"

namespace embank {
namespace {

class Log {
 public:
  // Never destroyed: threads may log while the process ends.
  static Log& instance() {
    static auto* const log = new Log();
    return *log;
  }

  void configure(LogSettings settings) {
    const std::lock_guard lock(mutex_);
    is_json = settings.format == LogSettings::Format::json;
    logger_.set_level(std::array{spdlog::level::info, spdlog::level::warn, spdlog::level::err}.at(
        static_cast<std::size_t>(settings.level)));
    if (is_json)
      return logger_.set_pattern(R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l","message":%v})",
                                 spdlog::pattern_time_type::utc);
    logger_.set_pattern("%Y-%m-%d %H:%M:%S.%e %^%l%$: %v");
  }

  void write(spdlog::level::level_enum level, const std::string& text) {
    const std::lock_guard lock(mutex_);
    if (!logger_.should_log(level)) return;
    constexpr int kPatienceMillis = 200;
    pollfd output{.fd = STDERR_FILENO, .events = POLLOUT};
    if (poll(&output, 1, dropped_ == 0 ? kPatienceMillis : 0) == 0) {
      ++dropped_;
      return;
    }
    if (dropped_ > 0)
      put(spdlog::level::warn, concat(std::exchange(dropped_, 0),
                                      " lines of this log were dropped, because nobody read it"));
    put(level, text);
  }

  std::atomic<bool> is_json = false;

 private:
  Log() { configure({}); }

  void put(spdlog::level::level_enum level, std::string_view text) {
    // A pipe that polls as writable has room for a line of this length.
    constexpr std::size_t kLongest = 3000;
    const std::string_view part = text.substr(0, kLongest);
    const bool is_clean =
        is_utf8(part) && std::ranges::none_of(part, [](unsigned char byte) { return byte < ' '; });
    const std::string line = is_clean ? std::string(part) : printable(part);
    logger_.log(level, "{}", is_json ? to_text(Json(line)) : line);
  }

  std::mutex mutex_;
  spdlog::logger logger_{"embank", std::make_shared<spdlog::sinks::stderr_color_sink_mt>()};
  std::uint64_t dropped_ = 0;
};

}  // namespace

void configure_log(LogSettings settings) {
  Log::instance().configure(settings);
}

bool log_is_json() {
  return Log::instance().is_json;
}

void log_info(const std::string& text) {
  Log::instance().write(spdlog::level::info, text);
}

void log_warning(const std::string& text) {
  Log::instance().write(spdlog::level::warn, text);
}

void log_error(const std::string& text) {
  Log::instance().write(spdlog::level::err, text);
}

}  // namespace embank
