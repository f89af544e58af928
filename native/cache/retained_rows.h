// One row for each token of the KV pool, which is shared, copied and evicted with its page.
#pragma once

#include <cstring>

#include "ops/matrix.h"

namespace tokenloom {

// Rows are rounded to bfloat16, whose range holds the outliers of a residual stream.
class RetainedRows {
  public:
    RetainedRows(int width, int pages) : width_(width), memory_(pages * page_bytes()) {}

    int width() const { return width_; }

    void write(int page, int position, const float* values) {
        uint16_t* const row = at(page, position);
        for (int i = 0; i < width_; ++i) row[i] = to_bf16(values[i]);
    }

    void read(int page, int position, float* values) const {
        const uint16_t* const row = at(page, position);
        for (int i = 0; i < width_; ++i) values[i] = std::bit_cast<float>(uint32_t{row[i]} << 16);
    }

    void copy(int source, int target) { std::memmove(at(target, 0), at(source, 0), page_bytes()); }
    void release() { memory_.release(); }

    size_t page_bytes() const { return size_t(width_) * kPanel * 2; }
    std::span<uint8_t> bytes(int page) const { return {memory_.data() + page * page_bytes(), page_bytes()}; }

  private:
    uint16_t* at(size_t page, int position) const {
        return memory_.data<uint16_t>() + (page * kPanel + position % kPanel) * width_;
    }

    int width_;
    Buffer memory_;
};

}  // namespace tokenloom
