#include "runtime/pool.h"

#include <algorithm>

#include "layout.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace tokenloom {
namespace {

// Half of the smallest second-level cache in use.
constexpr size_t kMostFetchedAhead = 256 << 10;

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;
uint64_t float_mode() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "tokenloom runs on x86-64 and AArch64"
#endif

}  // namespace

FlushDenormals::FlushDenormals() : saved_(float_mode()) { set_float_mode(saved_ | kFlushBits); }
FlushDenormals::~FlushDenormals() { set_float_mode(saved_); }

// Passes the time between jobs: fetches the thread's upcoming weights, then spins, then yields the core.
class Pool::Waiter {
  public:
    Waiter(const Pool& pool, int thread, const Upcoming& upcoming) {
        const int first = pool.first_task(thread, upcoming.tasks);
        const int count = pool.first_task(thread + 1, upcoming.tasks) - first;
        next_ = upcoming.data + first * upcoming.task_bytes;
        end_ = next_ + std::min(count * upcoming.task_bytes, kMostFetchedAhead);
    }

    // Waits a moment, and returns for how long there has been nothing to do.
    Clock::duration wait() {
        if (next_ < end_) {
            for (int line = 0; line < 8; ++line, next_ += kLine) __builtin_prefetch(next_, 0, 2);
            return {};
        }
        relax();
        if (++spins_ % 16 == 0) {
            const auto now = Clock::now();
            if (spins_ == 16) idle_since_ = now;
            idle_ = now - idle_since_;
            if (idle_ > kSpinTime) std::this_thread::yield();
        }
        return idle_;
    }

  private:
    const uint8_t *next_, *end_;
    unsigned spins_ = 0;
    Clock::time_point idle_since_;
    Clock::duration idle_{};
};

Pool::Pool(int threads) : threads_(threads), cut_for_(threads), runs_(new Run[threads]) {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
}

Pool::~Pool() {
    stopping_ = true;
    ++generation_;
    generation_.notify_all();
    for (auto& worker : workers_) worker.join();
}

void Pool::run_job(int tasks, const Job& job) {
    const FlushDenormals flush;
    if (simulation_) {
        time_saved_ += simulation_->run_job([&](int task, int thread) { job.call(job.work, task, thread); },
                                            [&](int thread) { return first_task(thread, tasks); });
        return;
    }
    if (tasks <= 1 || cut_for_ == 1) {
        for (int task = 0; task < tasks; ++task) job.call(job.work, task, 0);
        return;
    }
    job_ = job;
    unfinished_.store(tasks, std::memory_order_relaxed);
    for (int thread = 0; thread < threads_; ++thread) {
        const uint64_t bounds =
            uint64_t(first_task(thread + 1, tasks)) << 32 | uint64_t(first_task(thread, tasks));
        runs_[thread].bounds.store(bounds, std::memory_order_release);
    }
    ++generation_;
    if (sleepers_ > 0) generation_.notify_all();

    Upcoming upcoming;
    unfinished_.fetch_sub(take_tasks(0, upcoming), std::memory_order_release);
    Waiter waiter(*this, 0, upcoming);
    while (unfinished_.load(std::memory_order_acquire) > 0) waiter.wait();
}

void Pool::simulate(int threads, Seconds job_cost) {
    cut_for_ = threads ? threads : threads_;
    simulation_ = threads ? std::optional(Simulation(threads, job_cost)) : std::nullopt;
}

// The tasks take long enough that no thread can do another's.
Seconds Pool::measure_job_cost() {
    constexpr auto kTaskTime = std::chrono::microseconds(5);
    std::vector<Seconds> costs(501);
    for (Seconds& cost : costs) {
        const auto start = Clock::now();
        run(threads_, [&](int, int) {
            for (const auto end = Clock::now() + kTaskTime; Clock::now() < end;) continue;
        });
        cost = Clock::now() - start - kTaskTime;
    }
    std::ranges::sort(costs);
    return costs[costs.size() / 2];
}

int Pool::take_tasks(int thread, Upcoming& upcoming) {
    int finished = 0;
    for (int offset = 0; offset < threads_; ++offset) {
        auto& run = runs_[(thread + offset) % threads_].bounds;
        const bool own = offset == 0;
        uint64_t bounds = run.load(std::memory_order_relaxed);
        while (uint32_t(bounds) < bounds >> 32) {
            const uint64_t rest = own ? bounds + 1 : bounds - (uint64_t{1} << 32);
            if (!run.compare_exchange_weak(bounds, rest, std::memory_order_acquire,
                                           std::memory_order_relaxed))
                continue;
            job_.call(job_.work, own ? int(uint32_t(bounds)) : int(rest >> 32), thread);
            if (finished++ == 0) upcoming = job_.upcoming;
            bounds = run.load(std::memory_order_relaxed);
        }
    }
    return finished;
}

void Pool::serve(int thread) {
    const FlushDenormals flush;
    for (;;) {
        const uint32_t seen = generation_;
        if (stopping_) return;
        Upcoming upcoming;
        if (const int finished = take_tasks(thread, upcoming))
            unfinished_.fetch_sub(finished, std::memory_order_release);
        Waiter waiter(*this, thread, upcoming);
        while (generation_.load(std::memory_order_acquire) == seen) {
            if (waiter.wait() < kAwakeTime) continue;
            ++sleepers_;
            generation_.wait(seen);
            --sleepers_;
        }
    }
}

}  // namespace tokenloom
