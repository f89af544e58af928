// A mixture of experts. Rows are grouped by expert, so each expert's weights are read once, and a layer
// takes the same few jobs however many experts it uses.
#pragma once

#include "ops/linear.h"
#include "runtime/group.h"

namespace tokenloom {

// A pick is one row's use of one expert. One workspace serves all layers.
struct MixtureWorkspace {
    struct Group {
        int expert, first_place, rows;
        PreparedRows::View input;
        int first_task;
    };
    std::vector<int> experts, places;     // by pick; places are the picks in the order of their experts
    std::vector<float> shares;            // by pick
    std::vector<int> sources, groups_at;  // by place: its row, and its group
    std::vector<Group> groups;
    std::vector<int> task_groups;
    Buffer scores, inner, outputs, own_columns;

    void release() {
        for (Buffer* buffer : {&scores, &inner, &outputs, &own_columns}) buffer->release();
    }
};

// How scores become shares, where that is not by a plain softmax. The vectors are empty, or have an entry for
// each expert.
struct Scoring {
    bool is_sigmoid = false;
    std::vector<float> choice_bias{};  // added to the shares for the choice only
    float epsilon = 0;                 // added to the sum that renormalizing divides by
    std::vector<float> gains{};        // multiply the shares last
};

class Mixture {
  public:
    // Expert i is `downs[i]` of `ups[i]`. With a split, they have only this shard's outputs.
    Mixture(Linear router, std::vector<Linear> ups, std::vector<Linear> downs, int chosen, bool renormalize,
            std::optional<Split> up_split = {}, std::optional<Split> down_split = {}, Scoring scoring = {});

    int width() const { return ups_[0].input_width(); }
    int routed_width() const { return router_.input_width(); }
    Upcoming weights() const { return router_.weights(); }
    size_t scratch_bytes() const { return round_up(ups_.size(), 16) * 4; }

    // Writes the experts' results to `total`, or adds them onto it. It may be either input.
    void run(Device& device, FloatRows routed, FloatRows input, FloatRows total, bool adds, int rows,
             PreparedRows& prepared, MixtureWorkspace& work, Upcoming upcoming) const;

  private:
    void route(Device& device, FloatRows input, int rows, PreparedRows& prepared,
               MixtureWorkspace& work) const;
    void choose(const float* scores, const float* shares, int* experts, float* chosen_shares) const;
    void group(MixtureWorkspace& work) const;
    void combine(Device& device, FloatRows outputs, FloatRows total, bool adds, int rows,
                 const MixtureWorkspace& work, Upcoming upcoming) const;

    Linear router_;
    std::vector<Linear> ups_, downs_;
    int chosen_;
    bool renormalize_;
    std::optional<Split> up_split_, down_split_;
    Scoring scoring_;
    bool ups_prepare_alike_ = true;
};

}  // namespace tokenloom
