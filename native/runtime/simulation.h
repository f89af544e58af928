// Estimates how long jobs would take on more threads than there are cores. Their tasks are cut for those
// threads, run one after another, and timed.
#pragma once

#include <algorithm>
#include <chrono>
#include <queue>
#include <utility>
#include <vector>

namespace tokenloom {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// How far ahead a thread looks next for a run to take tasks from. Only the caller looks at every run, which
// covers for a thread that is not running. So the probes do not grow with the square of the threads.
constexpr int next_offset(int thread, int offset) { return offset + (thread ? std::max(offset, 1) : 1); }

class Simulation {
  public:
    // `job_cost` is what it takes to hand a job to the threads and to learn that they have finished.
    Simulation(int threads, Seconds job_cost) : threads_(threads), job_cost_(job_cost) {}

    int threads() const { return threads_; }

    // The jobs that follow are those since the last call, again. Each task counts with its least time, since
    // one interruption would otherwise hold up all the threads.
    void repeat() { next_job_ = 0; }

    // Calls run(task, thread) on this thread for every task.
    // Returns how much sooner they would have finished.
    template <class Run, class FirstTask>
    Seconds run_job(const Run& run, const FirstTask& first_task) {
        const auto start = Clock::now();
        if (next_job_ == jobs_.size()) jobs_.emplace_back();
        std::vector<Seconds>& times = jobs_[next_job_++];
        if (std::ssize(times) != first_task(threads_)) times.assign(first_task(threads_), Seconds::max());
        std::vector<std::pair<int, int>> left;  // of each thread's run
        auto last = start;
        for (int thread = 0; thread < threads_; ++thread) {
            const auto [first, end] = left.emplace_back(first_task(thread), first_task(thread + 1));
            for (int task = first; task < end; ++task) {
                run(task, thread);
                const auto now = Clock::now();
                times[task] = std::min<Seconds>(times[task], now - std::exchange(last, now));
            }
        }
        const Seconds together = (times.size() > 1 ? job_cost_ : Seconds{}) + finish_time(times, left);
        return Clock::now() - start - together;
    }

  private:
    Seconds finish_time(const std::vector<Seconds>& times, std::vector<std::pair<int, int>>& left) const {
        using Turn = std::pair<Seconds, int>;  // when a thread is free
        std::priority_queue<Turn, std::vector<Turn>, std::greater<>> turns;
        for (int thread = 0; thread < threads_; ++thread) turns.push({{}, thread});
        Seconds latest{};
        while (!turns.empty()) {
            const auto [now, thread] = turns.top();
            turns.pop();
            latest = now;
            for (int offset = 0; offset < threads_; offset = next_offset(thread, offset)) {
                auto& [next, end] = left[(thread + offset) % threads_];
                if (next == end) continue;
                turns.push({now + times[offset ? --end : next++], thread});
                break;
            }
        }
        return latest;
    }

    int threads_;
    Seconds job_cost_;
    std::vector<std::vector<Seconds>> jobs_;
    size_t next_job_ = 0;
};

}  // namespace tokenloom
