// A model's forward pass as a flat list of ops, recorded once and replayed for every step.
#pragma once

#include "runtime/op.h"

namespace tokenloom {

class Program {
  public:
    explicit Program(std::shared_ptr<Device> device) : work_(std::move(device)) {}
    Program(const Program&) = delete;

    // These build a program, and `set_head` completes it. One with only the full cache group leaves out the
    // first, and one without attention the second.
    void set_groups(GroupSizes sizes, int pages);
    void set_attention(bool causal, std::vector<LayerHeads> layers, int pages);
    Value add_slot(int width);
    template <std::derived_from<Op> Kind>
    void add(Kind op) {
        add_op(std::make_unique<Kind>(std::move(op)));
    }
    // The logits are scaled, and with a `cap` they then become cap * tanh(logit / cap).
    void bound_logits(float scale, std::optional<float> cap);
    // `norm` is the final norm without the head's quantizing gains. With a `split` of the vocabulary, only
    // the first shard gets the logits.
    void set_head(std::optional<Linear> head, Value input, RowNorm norm, std::optional<Split> split = {});

    void add_adapter(int64_t number, const std::vector<LowRank>& parts);
    void remove_adapter(int64_t number) { work_.adapters.remove(number); }

    void forward(const Batch& batch);
    // Takes the first row of some of the last step's drafts, and how many rows of each to keep.
    void accept(const std::vector<std::pair<int, int>>& counts);
    // These take a range of the last step's outputs. The logits last until the next call.
    FloatRows final_rows(int first, int count);
    FloatRows logits(int first, int count);
    void hidden_states(int first, int count, float* states);
    void raw_states(int first, int count, float* states);

    bool keeps_pages() const {
        return work_.pages.has_groups() || (work_.attention && work_.attention->causal());
    }
    const GroupSizes& group_sizes() const { return work_.pages.sizes(); }
    // Reads what earlier steps retained for a range of one sequence's positions.
    void retained(std::span<const int> pages, int start, int count, float* rows);
    void copy_page(int source, int target);
    // A row is one block or one state, of `row_bytes`.
    size_t row_bytes(CacheGroup group = CacheGroup::full);
    size_t row_count(std::span<const int> pages, CacheGroup group);
    void read_pages(std::span<const int> pages, uint8_t* rows, CacheGroup group = CacheGroup::full);
    void write_pages(std::span<const int> pages, const uint8_t* rows, CacheGroup group = CacheGroup::full);
    // Gives back the memory of the pages and of a step's rows.
    void release();

    int vocab_size() const;
    int hidden_size() const { return head_.value().norm.width(); }
    int retained_width() const { return work_.retained.value().width(); }
    Stopwatch& stopwatch() { return work_.stopwatch; }

  private:
    struct Head {
        std::optional<Linear> linear;
        Value input;
        RowNorm norm;
        std::optional<Split> split;
    };

    Device& device() const { return *work_.device; }
    void add_op(std::unique_ptr<Op> op);
    void check_complete() const;
    PagePool& checked_pool(std::span<const int> pages);
    void bound(FloatRows logits, int rows, int width);
    void run_in_groups(const Batch& batch);
    int run_ops(const Batch& batch);
    void keep_only(const std::vector<int>& rows);
    Upcoming weights_from(size_t op) const;

    Workspace work_;
    std::vector<std::unique_ptr<Op>> ops_;
    size_t last_op_on_all_rows_ = 0;
    std::optional<Head> head_;
    float logit_scale_ = 1;
    std::optional<float> logit_cap_;

    FloatRows results_{};  // the last step's outputs
    int result_count_ = 0;
    Buffer gathered_, logits_, own_logits_;
};

}  // namespace tokenloom
