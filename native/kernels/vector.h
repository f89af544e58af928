// Vector types of kLanes lanes. Each instruction set's file defines kLanes, then includes this.
#pragma once

#include <cstring>

#include "kernels.h"

#define INLINE inline __attribute__((always_inline))
#define ALWAYS_INLINE __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define NO_UNROLL _Pragma("GCC unroll 1")
#define UNROLL _Pragma("GCC unroll 16")

// Everything in the kernel headers is local to its translation unit, so that the linker can never hand
// one instruction set's code to another.
namespace tokenloom {
namespace {

typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Words __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Halves __attribute__((vector_size(kLanes * 4)));
typedef int16_t SignedHalves __attribute__((vector_size(kLanes * 4)));

constexpr int kVectorBytes = kLanes * 4;

template <class T = Floats>
INLINE T load(const void* address) {
    T value;
    std::memcpy(&value, address, sizeof value);
    return value;
}

template <class T>
INLINE void store(void* address, T value) {
    std::memcpy(address, &value, sizeof value);
}

struct Pair {
    Floats first, second;
};

INLINE void store_pair(float* address, Pair pair) {
    store(address, pair.first);
    store(address + kLanes, pair.second);
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Words splat_unit(const void* address) { return load<uint32_t>(address) + Words{}; }

template <class T>
constexpr T smaller(T a, T b) {
    return a < b ? a : b;
}

}  // namespace
}  // namespace tokenloom
