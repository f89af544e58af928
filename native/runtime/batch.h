// The tokens of one step, and their rows.
#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <span>
#include <vector>

#include "layout.h"

namespace tokenloom {

// The pages that get a sequence's state as it is before a position.
struct Snapshot {
    int position;
    std::vector<int> pages;
};

// A token's place for a rope: in its sequence, and on each axis of an image.
struct RopePosition {
    static constexpr int kAxes = 3;

    int in_sequence;
    std::array<int64_t, kAxes> on_axis;
};

// One sequence's share of a step.
struct Span {
    int first_row, rows;
    int start;                          // position of its first token
    int first_page;                     // index into Batch::pages
    std::span<const float> embeds{};    // replaces the embeddings of its first rows
    std::span<const float> supplied{};  // one row for each token, for a program with a second input
    int64_t adapter = 0;                // 0 is none
    int second_segment = INT_MAX;       // the first position in segment 1
    size_t first_window_page = 0;       // index into Batch::window_pages
    std::vector<int> state{};           // its pages
    std::vector<Snapshot> snapshots{};
    bool is_draft = false;                  // the state is left as it is, until some of the rows are accepted
    std::span<const int> rope_positions{};  // of its first rows, on each axis
    int rope_shift = 0;                     // added to the other rows' positions, on every axis
    int mutual_rows = 0;                    // its first rows, which see each other in some layers
};

inline RopePosition rope_position(const Span& span, int row) {
    RopePosition position{span.start + row, {}};
    const size_t first = size_t(row) * RopePosition::kAxes;
    if (first < span.rope_positions.size())
        std::copy_n(&span.rope_positions[first], RopePosition::kAxes, position.on_axis.begin());
    else position.on_axis.fill(int64_t{position.in_sequence} + span.rope_shift);
    return position;
}

inline std::vector<RopePosition> rope_positions(const std::vector<Span>& spans) {
    std::vector<RopePosition> by_row;
    for (const Span& span : spans)
        for (int row = 0; row < span.rows; ++row) by_row.push_back(rope_position(span, row));
    return by_row;
}

struct Batch {
    std::vector<int> tokens;
    std::vector<Span> spans;
    std::vector<int> pages;         // the spans' page tables, one after another
    std::vector<int> outputs;       // rows whose results are wanted, ascending
    std::vector<int> window_pages;  // as `pages`, with several for each block, and -1 before a span's window

    std::vector<int> positions() const {
        std::vector<int> by_row;
        for (const Span& span : spans)
            for (int row = 0; row < span.rows; ++row) by_row.push_back(span.start + row);
        return by_row;
    }
};

// Float rows, `stride` floats apart.
struct FloatRows {
    float* data;
    size_t stride;

    float* row(size_t index) const { return data + index * stride; }
    FloatRows from(size_t index) const { return {row(index), stride}; }
};

// Leaves room for whole panels. The odd line keeps a tile's rows out of each other's cache sets.
constexpr size_t row_stride(int width) { return round_up(width, kPanel) + kLine / 4; }

}  // namespace tokenloom
