// The tokens of one step.
#pragma once

#include <span>
#include <vector>

namespace tokenloom {

// One sequence's share of a step.
struct Span {
    int first_row, rows;
    int start;                        // position of its first token
    int first_page;                   // index into Batch::pages
    std::span<const float> embeds;    // replaces the embeddings of its first rows
    std::span<const float> supplied;  // one row for each token, for a program with a second input
};

struct Batch {
    std::vector<int> tokens;
    std::vector<Span> spans;
    std::vector<int> pages;    // the spans' page tables, one after another
    std::vector<int> outputs;  // rows whose results are wanted, ascending
};

}  // namespace tokenloom
