// Seconds spent in each kind of op. It costs nothing while it is off.
#pragma once

#include <map>
#include <string>
#include <utility>

#include "runtime/pool.h"

namespace tokenloom {

class Stopwatch {
  public:
    using Timings = std::map<std::string, double>;

    explicit Stopwatch(const Pool& pool) : pool_(&pool) {}

    // Books the time since the last lap under `name`; an empty name only restarts the clock.
    void lap(std::string_view name) {
        if (!on_) return;
        const auto now = pool_->now();
        if (!name.empty()) timings_[std::string(name)] += Seconds(now - start_).count();
        start_ = now;
    }

    // Also turns it on.
    Timings take() {
        on_ = true;
        return std::exchange(timings_, {});
    }

    void stop() { *this = Stopwatch(*pool_); }

  private:
    const Pool* pool_;
    bool on_ = false;
    Timings timings_;
    Clock::time_point start_;
};

}  // namespace tokenloom
