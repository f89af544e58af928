// Drives the pool and a group of shards through every way in which they wait. The data is in plain memory,
// so that ThreadSanitizer reports any hand-over that the atomics do not order.
#include <cstdio>
#include <cstdlib>

#include "runtime/group.h"
#include "seeded.h"

using namespace tokenloom;

namespace {

void require(bool holds, const char* what) {
    if (holds) return;
    std::fprintf(stderr, "untrue: %s\n", what);
    std::_Exit(1);
}

// Now and then, for long enough that whoever waits goes to sleep.
void sometimes_pause(Random& random) {
    if (random.bits() % 64 == 0) std::this_thread::sleep_for(3 * kAwakeTime);
}

// Each job reads what other threads wrote in the last, and has fewer or more tasks than there are threads.
void check_pool(int threads, int jobs) {
    constexpr int kCells = 70;
    Random random;
    Pool pool(threads);
    std::vector<int> last(kCells), next(kCells), tasks_by_thread(threads);
    int all_tasks = 0;
    for (int job = 0; job < jobs; ++job) {
        const int tasks = int(random.bits() % kCells);
        const Upcoming upcoming{reinterpret_cast<const uint8_t*>(next.data()), sizeof(int), tasks};
        std::ranges::fill(next, 0);
        const auto work = [&](int task, int thread) {
            next[task] += last[kCells - 1 - task] % 1000 + 1;
            ++tasks_by_thread[thread];
            require(thread < pool.threads(), "a thread past the limit takes no task");
            if ((task + job) % 8 == 0) std::this_thread::yield();  // so that few cores interleave too
        };
        if (job % 50 == 0) limit_threads(int(random.bits() % (2 * threads)) / 3 * 3);
        pool.run(tasks, work, upcoming);
        for (int task = 0; task < kCells; ++task)
            require(next[task] == (task < tasks ? last[kCells - 1 - task] % 1000 + 1 : 0),
                    "a task runs once");
        all_tasks += tasks;
        last.swap(next);
        sometimes_pause(random);
    }
    limit_threads(0);
    for (const int count : tasks_by_thread) all_tasks -= count;
    require(all_tasks == 0, "a thread's number is its own");
}

void check_more_tasks_than_a_run_counts() {
    std::vector<int> runs(150'000);
    Pool(2).run(int(runs.size()), [&](int task, int) { ++runs[task]; });
    require(std::ranges::count(runs, 1) == std::ssize(runs), "each of very many tasks runs once");
}

void check_that_wrong_kernels_are_passed_over() {
    Kernels wrong = usable_kernels().back();
    wrong.isa = "wrong";
    wrong.multiply_blocks = [](const Product& product) {
        usable_kernels().back().multiply_blocks(product);
        product.output[0] = std::nextafter(product.output[0], 0.0f);
    };
    usable_kernels().insert(usable_kernels().begin(), wrong);
    require(Device(1, "").kernels.isa == std::string(usable_kernels()[1].isa), "wrong kernels are not used");
}

// Threads stand in for the shards' processes. The memory holds few rows, so a gather takes several turns.
void check_group() {
    constexpr int kWhole = 61, kMostRows = 20;
    const std::vector<int> widths{20, 7, 33, 1};
    alignas(2 * kLine) static uint8_t memory[8192];
    const auto serve = [&](int shard) {
        Random random;
        Device device(4, "");
        const Split split(std::make_shared<Group>(shard, int(widths.size()), memory, 60.0), widths);
        std::vector<float> own(kMostRows * kWhole), whole(own.size());
        for (int step = 0; step < 200; ++step) {
            const int rows = 1 + int(random.bits() % kMostRows);
            for (int at = 0; at < rows * kWhole; ++at) own[at] = float(step + at + split.first());
            if (step % int(widths.size()) == shard) std::this_thread::sleep_for(step % 5 * kAwakeTime);
            split.gather(device, {own.data(), kWhole}, rows, {whole.data(), kWhole});
            for (int at = 0; at < rows * kWhole; ++at)
                require(whole[at] == float(step + at), "a gather has every shard's columns of this step");
        }
    };
    std::vector<std::thread> shards;
    for (int shard = 0; shard < int(widths.size()); ++shard) shards.emplace_back(serve, shard);
    for (std::thread& shard : shards) shard.join();
}

}  // namespace

int main() {
    for (const int threads : {2, 3, 16}) check_pool(threads, 1500);
    for (int jobs = 0; jobs < 30; ++jobs) check_pool(16, jobs % 3);  // ends while its threads still start
    check_more_tasks_than_a_run_counts();
    check_that_wrong_kernels_are_passed_over();
    check_group();
}
