// Low-rank adapters. Their products ride in a linear layer's own two jobs, so they add no job to a step.
#pragma once

#include <map>

#include "ops/linear.h"

namespace tokenloom {

// Adds up * (down * x) to a run of one linear layer's outputs.
struct LowRank {
    int layer;
    int first_output, outputs, rank;
    std::span<const float> down, up;  // rank by the layer's inputs, after their gains; outputs by rank
};

class Adapter {
  public:
    struct Layer {
        int ranks = 0;
        const uint8_t* down = nullptr;
        std::vector<Expansion> up;
    };

    Adapter(const std::vector<const Linear*>& linears, const std::vector<LowRank>& parts);

    const Layer& layer(int index) const { return layers_[index]; }
    int most_ranks() const { return most_ranks_; }

  private:
    uint16_t* allocate(size_t values) {
        return memory_.data<uint16_t>() + std::exchange(used_, used_ + values);
    }
    void pack_down(Layer& layer, const Matrix& base, const std::vector<LowRank>& parts);
    Expansion pack_up(const Matrix& base, const std::vector<LowRank>& parts, int panel, int first_lane);

    Buffer memory_;
    size_t used_ = 0;
    std::vector<Layer> layers_;
    int most_ranks_ = 0;
};

// The loaded adapters, and which of them each row of the step takes.
class Adapters {
  public:
    void add(int64_t number, Adapter adapter);
    void remove(int64_t number);

    void plan(const Batch& batch);
    void keep_only(const std::vector<int>& rows);
    // Lasts until the next call.
    Deltas deltas(int layer);
    void release() { shrunk_.release(); }

  private:
    void sort_rows();

    std::map<int64_t, Adapter> loaded_;
    std::vector<const Adapter*> by_row_;  // empty when no row has one
    std::vector<int> order_;
    std::vector<RowDelta> deltas_;
    std::vector<const Expansion*> ups_;
    size_t shrunk_stride_ = 0;
    Buffer shrunk_;
};

}  // namespace tokenloom
