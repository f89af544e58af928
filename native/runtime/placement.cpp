#include "runtime/placement.h"

#include <algorithm>
#include <set>

#include "runtime/buffer.h"

#ifdef __linux__
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace tokenloom {
namespace {

enum Policy { kPreferred = 1, kInterleave = 3 };

void set_policy([[maybe_unused]] Policy policy, const std::set<int>& nodes, [[maybe_unused]] size_t first,
                [[maybe_unused]] size_t end) {
    std::vector<unsigned long> mask(*nodes.rbegin() / 64 + 1);
    for (const int node : nodes) mask[node / 64] |= 1ul << node % 64;
#ifdef __linux__
    int chosen = 0;  // by the operator, as with numactl
    if (syscall(SYS_get_mempolicy, &chosen, nullptr, 0, nullptr, 0) || chosen) return;
    syscall(SYS_mbind, first, end - first, policy, mask.data(), mask.size() * 64 + 1, 0);
#endif
}

}  // namespace

#ifdef __linux__
std::vector<int> allowed_cpus() {
    cpu_set_t set;
    std::vector<int> cpus;
    if (sched_getaffinity(0, sizeof set, &set)) return cpus;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu)
        if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
    return cpus;
}

void run_only_on(const std::vector<int>& cpus) {
    cpu_set_t set;
    CPU_ZERO(&set);
    for (const int cpu : cpus) CPU_SET(cpu, &set);
    sched_setaffinity(0, sizeof set, &set);
}

void move_to(const std::vector<int>& cpus) {
    if (std::ranges::count(cpus, sched_getcpu())) return;
    const std::vector<int> allowed = allowed_cpus();
    if (allowed.empty()) return;  // more CPUs than a set holds
    run_only_on(cpus);
    run_only_on(allowed);
}
#else
void move_to(const std::vector<int>&) {}
std::vector<int> allowed_cpus() { return {}; }
void run_only_on(const std::vector<int>&) {}
#endif

void interleave_memory(const Placement& placement, uint8_t* data, size_t bytes) {
    const std::set<int> nodes(placement.nodes.begin(), placement.nodes.end());
    const size_t start = reinterpret_cast<size_t>(data);
    if (nodes.size() > 1) set_policy(kInterleave, nodes, start, start + round_up(bytes, Buffer::kHugePage));
}

// A node gets only whole huge pages, and none of a small matrix such as an expert: each range is a mapping,
// of which a process may have 65,530.
void divide_memory(const Placement& placement, uint8_t* data, size_t bytes) {
    constexpr size_t kPage = Buffer::kHugePage;
    const std::vector<int>& nodes = placement.nodes;
    const size_t start = reinterpret_cast<size_t>(data), threads = nodes.size();
    for (size_t first = 0, end = 0; !placement.cpus.empty() && first < threads; first = end) {
        while (end < threads && nodes[end] == nodes[first]) ++end;
        const size_t from = round_up(start + bytes * first / threads, kPage),
                     to = (start + bytes * end / threads) / kPage * kPage;
        if (end - first < threads && to > from + kPage) set_policy(kPreferred, {nodes[first]}, from, to);
    }
}

}  // namespace tokenloom
