// Zeroed, aligned memory that costs nothing until it is touched.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>
#include <utility>

#include "layout.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)0)
#endif

namespace tokenloom {

class Buffer {
  public:
    static constexpr size_t kHugePage = size_t{2} << 20;

    Buffer() = default;

    explicit Buffer(size_t size) : size_(size), mapped_(size + 2 * kHugePage) {
        mapping_ = mmap(nullptr, mapped_, kAccess, kFlags, -1, 0);
        if (mapping_ == MAP_FAILED) throw std::bad_alloc();
        data_ = reinterpret_cast<uint8_t*>(round_up(reinterpret_cast<size_t>(mapping_), kHugePage));
        ask_for_huge_pages();
        ASAN_POISON_MEMORY_REGION(data_ + size_, kHugePage);
    }

    Buffer(Buffer&& other) noexcept { *this = std::move(other); }

    Buffer& operator=(Buffer&& other) noexcept {
        std::swap(mapping_, other.mapping_);
        std::swap(data_, other.data_);
        std::swap(size_, other.size_);
        std::swap(mapped_, other.mapped_);
        return *this;
    }

    ~Buffer() {
        if (!mapping_) return;
        ASAN_UNPOISON_MEMORY_REGION(data_ + size_, kHugePage);
        munmap(mapping_, mapped_);
    }

    // Makes room for `size` bytes. Growing discards the contents.
    void reserve(size_t size) {
        if (size > size_) *this = Buffer(std::max(size, 2 * size_));
    }

    // Gives the memory back to the system. The addresses stay valid, and read as zeros.
    void release() {
        if (!mapping_) return;
        if (mmap(mapping_, mapped_, kAccess, kFlags | MAP_FIXED, -1, 0) == MAP_FAILED) throw std::bad_alloc();
        ask_for_huge_pages();
    }

    template <class T = uint8_t>
    T* data() const {
        return reinterpret_cast<T*>(data_);
    }
    size_t size() const { return size_; }

  private:
    static constexpr int kAccess = PROT_READ | PROT_WRITE,
                         kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

    // Small pages cost TLB misses and stop the hardware prefetcher every 4 KiB.
    void ask_for_huge_pages() {
#ifdef MADV_HUGEPAGE
        if (size_ >= kHugePage / 4) madvise(data_, round_up(size_, kHugePage), MADV_HUGEPAGE);
#endif
    }

    void* mapping_ = nullptr;
    uint8_t* data_ = nullptr;
    size_t size_ = 0;
    size_t mapped_ = 0;
};

}  // namespace tokenloom
