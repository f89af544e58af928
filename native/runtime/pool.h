// A persistent thread pool with no barrier: a job ends when its tasks have, whoever ran them.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "runtime/simulation.h"

namespace tokenloom {

// Gaps between ops are shorter than this. A longer wait means that someone else needs the core.
constexpr auto kSpinTime = std::chrono::microseconds(20);
// Gaps between steps are shorter than this, so a busy server's threads never pay for a wake-up.
constexpr auto kAwakeTime = std::chrono::milliseconds(2);

#if defined(__x86_64__)
inline void relax() { __builtin_ia32_pause(); }
#else
inline void relax() { asm volatile("yield"); }
#endif

// Flushes denormals on this thread while it lives. vdpbf16ps always does, so every path must.
class FlushDenormals {
  public:
    FlushDenormals();
    ~FlushDenormals();
    FlushDenormals(const FlushDenormals&) = delete;

  private:
    uint64_t saved_;
};

// Memory that the next job will read, task by task. Threads that have to wait fetch their share of it.
struct Upcoming {
    const uint8_t* data = nullptr;
    size_t task_bytes = 0;
    int tasks = 0;
};

class Pool {
  public:
    explicit Pool(int threads);
    ~Pool();

    int threads() const { return cut_for_; }

    // Each thread starts on its own run of tasks, in order, so that it streams through memory. One that
    // runs out takes tasks from the far end of the others' runs.
    int first_task(int thread, int tasks) const { return int(int64_t{tasks} * thread / cut_for_); }

    // Calls work(task, thread) for every task and waits. The caller is thread 0. `work` must not throw.
    template <class Work>
    void run(int tasks, const Work& work, Upcoming upcoming = {}) {
        const auto call = [](const void* work, int task, int thread) {
            (*static_cast<const Work*>(work))(task, thread);
        };
        run_job(tasks, {call, &work, upcoming});
    }

    // From now on the caller runs every task, and `now` passes as if that many threads shared them.
    // With 0 threads the real ones work again.
    void simulate(int threads, Seconds job_cost);
    void repeat_simulation() { simulation_.value().repeat(); }
    bool is_simulating() const { return simulation_.has_value(); }
    Clock::time_point now() const { return Clock::now() - std::chrono::round<Clock::duration>(time_saved_); }
    // What a job costs beyond its tasks.
    Seconds measure_job_cost();

  private:
    struct Job {
        void (*call)(const void* work, int task, int thread);
        const void* work;
        Upcoming upcoming;
    };
    struct alignas(64) Run {
        std::atomic<uint64_t> bounds{0};  // next task in the low half, end in the high half
    };
    class Waiter;

    void run_job(int tasks, const Job& job);
    int take_tasks(int thread, Upcoming& upcoming);
    void serve(int thread);

    int threads_, cut_for_;
    std::unique_ptr<Run[]> runs_;
    std::vector<std::thread> workers_;
    std::optional<Simulation> simulation_;
    Seconds time_saved_{};
    alignas(64) Job job_{};  // read only while holding a task, which keeps the job alive
    alignas(64) std::atomic<uint32_t> generation_{0};
    std::atomic<bool> stopping_{false};
    alignas(64) std::atomic<int> unfinished_{0};
    alignas(64) std::atomic<int> sleepers_{0};
};

}  // namespace tokenloom
