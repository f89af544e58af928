// Seconds spent in each kind of op. It costs nothing while it is off.
#pragma once

#include <chrono>
#include <map>
#include <string>
#include <utility>

namespace tokenloom {

class Stopwatch {
  public:
    using Timings = std::map<std::string, double>;

    // Books the time since the last lap under `name`; an empty name only restarts the clock.
    void lap(std::string_view name) {
        if (!on_) return;
        const auto now = std::chrono::steady_clock::now();
        if (!name.empty()) timings_[std::string(name)] += std::chrono::duration<double>(now - start_).count();
        start_ = now;
    }

    // Also turns it on.
    Timings take() {
        on_ = true;
        return std::exchange(timings_, {});
    }

    void stop() { *this = {}; }

  private:
    bool on_ = false;
    Timings timings_;
    std::chrono::steady_clock::time_point start_;
};

}  // namespace tokenloom
