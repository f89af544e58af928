// Where threads run and where weights lie. Both only advise the system, which may refuse: a container often
// does, and only Linux is asked at all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tokenloom {

struct Placement {
    std::vector<std::vector<int>> cpus;  // of each thread's core; empty if the threads may move
    std::vector<int> nodes;              // each pinned thread's, or else those that the threads may run on
};

std::vector<int> allowed_cpus();
void run_only_on(const std::vector<int>& cpus);
// Moves this thread there, and leaves it free to move again.
void move_to(const std::vector<int>& cpus);

// These do nothing with one node, and must come before the memory is touched.
void interleave_memory(const Placement& placement, uint8_t* data, size_t bytes);
// Puts each part of a matrix beside the thread that streams it.
void divide_memory(const Placement& placement, uint8_t* data, size_t bytes);

}  // namespace tokenloom
