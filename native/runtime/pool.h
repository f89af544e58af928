// A persistent thread pool with no barrier: a job ends when its tasks have, whoever ran them.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "runtime/placement.h"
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

// For a process that shares the cores: every pool then wakes at most `count` threads, and pins none. 0 ends
// it.
void limit_threads(int count);

class Pool {
  public:
    static constexpr int kMostThreads = 2047;

    // `cpus` is empty, or has each thread's. The caller is not pinned, since the threads that it starts later
    // would inherit that; the system gives it the core that is left.
    explicit Pool(int threads, std::vector<std::vector<int>> cpus = {});
    ~Pool();

    int all_threads() const { return all_threads_; }
    // That the next job will be cut for.
    int threads() const;

    // Each thread starts on its own run of tasks, in order, so that it streams through memory. One that
    // runs out takes tasks from the far end of the others' runs.
    int first_task(int thread, int tasks) const { return run_start(thread, tasks, threads()); }

    // Calls work(task, thread) for every task and waits. The caller is thread 0. `work` must not throw.
    template <class Work>
    void run(int tasks, const Work& work, Upcoming upcoming = {}) {
        const auto call = [](const void* work, int task, int thread) {
            (*static_cast<const Work*>(work))(task, thread);
        };
        run_job(tasks, {call, &work, upcoming, 0});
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
        int first_task;
    };
    // All that a thread knows of a job until it holds one of its tasks.
    struct Notice {
        uint32_t generation;
        uint32_t tasks : 21, threads : 11;
    };
    // What has been taken from a thread's run. Claims of an earlier generation count as none, so starting a
    // job writes nothing here.
    struct Claims {
        uint32_t generation;
        uint16_t front, back;
    };
    struct alignas(64) Run {
        std::atomic<uint64_t> claims{0};
        std::atomic<uint64_t> finished{0};  // by this thread, in all jobs: no counter is fought over
    };
    class Waiter;

    static int run_start(int thread, int tasks, int threads) {
        return int(int64_t{tasks} * thread / threads);
    }
    void run_job(int tasks, const Job& job);
    void share(int tasks, int threads, const Job& job);
    int claim(Notice notice, int owner, bool from_front);
    Upcoming take_tasks(Notice notice, int thread);
    Notice notice() const;
    void serve(int thread);

    const int all_threads_;
    const std::vector<std::vector<int>> cpus_;
    const std::vector<int> allowed_cpus_ = allowed_cpus();
    std::unique_ptr<Run[]> runs_;
    std::vector<std::thread> workers_;
    std::optional<Simulation> simulation_;
    alignas(64) Seconds time_saved_{};
    uint64_t tasks_given_ = 0;
    alignas(64) Job job_{};  // read only while holding a task, which keeps the job alive
    std::atomic<uint64_t> notice_{0};
    std::atomic<bool> stopping_{false};
    alignas(64) std::atomic<int> sleepers_{0};
    std::atomic<uint32_t> wake_ups_{0};
    std::atomic<uint32_t> widenings_{0};  // of the jobs, for which threads that were left out wait
};

}  // namespace tokenloom
