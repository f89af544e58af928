// One row for each token of the KV pool, which is shared, copied and evicted with its page.
#pragma once

#include <bit>
#include <cstring>

#include "buffer.h"

namespace tokenloom {

// Rows are rounded to bfloat16, whose range holds the outliers of a residual stream.
class RetainedRows {
  public:
    RetainedRows(int width, int pages) : width_(width), memory_(pages * page_bytes()) {}

    int width() const { return width_; }

    void write(int page, int position, const float* values) {
        uint16_t* const row = at(page, position);
        for (int i = 0; i < width_; ++i) {
            const auto bits = std::bit_cast<uint32_t>(values[i]);
            row[i] = uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
        }
    }

    void read(int page, int position, float* values) const {
        const uint16_t* const row = at(page, position);
        for (int i = 0; i < width_; ++i) values[i] = std::bit_cast<float>(uint32_t{row[i]} << 16);
    }

    void copy(int source, int target) { std::memmove(at(target, 0), at(source, 0), page_bytes()); }

  private:
    size_t page_bytes() const { return size_t(width_) * kPanel * 2; }
    uint16_t* at(size_t page, int position) const {
        return memory_.data<uint16_t>() + (page * kPanel + position % kPanel) * width_;
    }

    int width_;
    Buffer memory_;
};

}  // namespace tokenloom
