#include "runtime/pool.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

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

std::atomic<int> thread_limit = 0;

}  // namespace

void limit_threads(int count) { thread_limit = std::max(count, 0); }

FlushDenormals::FlushDenormals() : saved_(float_mode()) { set_float_mode(saved_ | kFlushBits); }
FlushDenormals::~FlushDenormals() { set_float_mode(saved_); }

// Passes the time between jobs: fetches the thread's upcoming weights, then spins, then yields the core.
class Pool::Waiter {
  public:
    Waiter(int thread, int threads, const Upcoming& upcoming) {
        const int first = run_start(thread, upcoming.tasks, threads);
        const int count = run_start(thread + 1, upcoming.tasks, threads) - first;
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

Pool::Pool(int threads, std::vector<std::vector<int>> cpus) : all_threads_(threads), cpus_(std::move(cpus)) {
    if (threads < 1 || threads > kMostThreads)
        throw std::invalid_argument("a device needs from 1 to 2,047 threads");
    if (!cpus_.empty() && std::ssize(cpus_) != threads)
        throw std::invalid_argument("each thread needs its CPUs");
    runs_.reset(new Run[threads]);
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
}

Pool::~Pool() {
    stopping_ = true;
    notice_ = std::bit_cast<uint64_t>(Notice{notice().generation + 1, 0, kMostThreads});
    for (std::atomic<uint32_t>* const event : {&wake_ups_, &widenings_}) {
        ++*event;
        event->notify_all();
    }
    for (auto& worker : workers_) worker.join();
}

int Pool::threads() const {
    if (simulation_) return simulation_->threads();
    const int limit = thread_limit.load(std::memory_order_relaxed);
    return limit ? std::min(limit, all_threads_) : all_threads_;
}

Pool::Notice Pool::notice() const { return std::bit_cast<Notice>(notice_.load()); }

void Pool::run_job(int tasks, const Job& job) {
    const FlushDenormals flush;
    const int count = threads();
    if (simulation_) {
        time_saved_ += simulation_->run_job([&](int task, int thread) { job.call(job.work, task, thread); },
                                            [&](int thread) { return run_start(thread, tasks, count); });
    } else if (tasks <= 1 || count == 1) {
        for (int task = 0; task < tasks; ++task) job.call(job.work, task, 0);
    } else {
        const int most = std::min(count * 0xffff, (1 << 21) - 1);  // that Claims and a Notice can count
        for (Job part = job; part.first_task < tasks; part.first_task += most)
            share(std::min(most, tasks - part.first_task), count, part);
    }
}

void Pool::share(int tasks, int threads, const Job& job) {
    const Notice last = notice(), next{last.generation + 1, uint32_t(tasks), uint32_t(threads)};
    job_ = job;
    tasks_given_ += tasks;
    notice_ = std::bit_cast<uint64_t>(next);
    if (next.threads > last.threads) {
        ++widenings_;
        widenings_.notify_all();
    }
    if (sleepers_ > 0) {
        // After a pause, the caller may have woken on the core of a thread that cannot move.
        if (!cpus_.empty() && !thread_limit.load(std::memory_order_relaxed)) move_to(cpus_[0]);
        ++wake_ups_;
        wake_ups_.notify_all();
    }

    Waiter waiter(0, threads, take_tasks(next, 0));
    for (;; waiter.wait()) {
        uint64_t finished = 0;
        for (int thread = 0; thread < all_threads_; ++thread)
            finished += runs_[thread].finished.load(std::memory_order_acquire);
        if (finished == tasks_given_) return;
    }
}

void Pool::simulate(int threads, Seconds job_cost) {
    simulation_ = threads ? std::optional(Simulation(threads, job_cost)) : std::nullopt;
}

// The tasks take long enough that no thread can do another's.
Seconds Pool::measure_job_cost() {
    constexpr auto kTaskTime = std::chrono::microseconds(5);
    std::vector<Seconds> costs(501);
    for (Seconds& cost : costs) {
        const auto start = Clock::now();
        run(threads(), [&](int, int) {
            for (const auto end = Clock::now() + kTaskTime; Clock::now() < end;) continue;
        });
        cost = Clock::now() - start - kTaskTime;
    }
    std::ranges::sort(costs);
    return costs[costs.size() / 2];
}

// Returns a task of the owner's run, or -1. A thread that is late finds its job's runs all taken, or newer.
int Pool::claim(Notice notice, int owner, bool from_front) {
    const int first = run_start(owner, notice.tasks, notice.threads),
              end = run_start(owner + 1, notice.tasks, notice.threads);
    if (first == end) return -1;
    std::atomic<uint64_t>& word = runs_[owner].claims;
    for (uint64_t old = word.load(std::memory_order_acquire);;) {
        Claims claims = std::bit_cast<Claims>(old);
        if (claims.generation != notice.generation) {
            if (this->notice().generation != notice.generation) return -1;
            claims = {notice.generation, 0, 0};
        }
        if (claims.front + claims.back >= end - first) return -1;
        const int task = from_front ? first + claims.front++ : end - ++claims.back;
        if (word.compare_exchange_weak(old, std::bit_cast<uint64_t>(claims))) return task;
    }
}

Upcoming Pool::take_tasks(Notice notice, int thread) {
    Upcoming upcoming;
    uint64_t finished = 0;
    const int threads = notice.threads;
    for (int offset = 0; offset < threads; offset = next_offset(thread, offset)) {
        for (int task; (task = claim(notice, (thread + offset) % threads, offset == 0)) >= 0;) {
            job_.call(job_.work, job_.first_task + task, thread);
            if (finished++ == 0) upcoming = job_.upcoming;
        }
    }
    if (finished) runs_[thread].finished.fetch_add(finished, std::memory_order_release);
    return upcoming;
}

void Pool::serve(int thread) {
    const FlushDenormals flush;
    bool is_pinned = false;
    for (;;) {
        const uint32_t widenings = widenings_;
        const Notice seen = notice();
        if (stopping_) return;
        if (thread >= int(seen.threads)) {
            widenings_.wait(widenings);
            continue;
        }
        if (!cpus_.empty() && is_pinned != !thread_limit.load(std::memory_order_relaxed))
            run_only_on((is_pinned = !is_pinned) ? cpus_[thread] : allowed_cpus_);
        Waiter waiter(thread, seen.threads, take_tasks(seen, thread));
        while (notice().generation == seen.generation) {
            if (waiter.wait() < kAwakeTime) continue;
            const uint32_t wake_ups = wake_ups_;
            ++sleepers_;
            if (notice().generation == seen.generation) wake_ups_.wait(wake_ups);
            --sleepers_;
        }
    }
}

}  // namespace tokenloom
