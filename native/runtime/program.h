// A model's forward pass as a flat list of ops, recorded once and replayed for every step.
#pragma once

#include "cache/retained_rows.h"
#include "ops/adapter.h"
#include "ops/attention.h"
#include "ops/lookup.h"
#include "ops/mixture.h"
#include "runtime/stopwatch.h"

namespace tokenloom {

// Ops read and write slots: float rows of a fixed width, one row for each token of the step.
class Program {
  public:
    explicit Program(std::shared_ptr<Device> device) : device_(std::move(device)) {}

    int add_slot(int width);
    void add_lookup(Lookup lookup, int output);
    // Returns the layer's number, by which an adapter names it.
    int add_linear(std::string name, Linear linear, int input, int output);
    void add_mixture(std::string name, Mixture mixture, int total);
    void add_attention(int input, int output);
    void add_supplied(int output);
    // Writes, or adds, from `column` on.
    void add_copy(int input, int output, int column, RowNorm norm, bool adds);
    void add_retain(int input);
    void add_gather(Split split, int input, int output, bool adds);
    // These two come last; a program without attention needs only the second. `layers` go with the
    // attention ops in order. `norm` is the final norm without the head's quantizing gains. With a `split`
    // of the vocabulary, only rank 0 gets the logits.
    void set_attention(int heads, int kv_heads, int dim, bool causal, std::vector<LayerHeads> layers,
                       int pages);
    void set_head(std::optional<Linear> head, int input, RowNorm norm, std::optional<Split> split = {});

    void add_adapter(int64_t number, const std::vector<LowRank>& parts);
    void remove_adapter(int64_t number) { adapters_.remove(number); }

    void forward(const Batch& batch);
    // These take a range of the last step's outputs. The logits last until the next call.
    FloatRows final_rows(int first, int count);
    FloatRows logits(int first, int count);
    void hidden_states(int first, int count, float* states);
    void raw_states(int first, int count, float* states);

    bool keeps_pages() const { return attention_ && attention_->causal(); }
    // Reads what earlier steps retained for a range of one sequence's positions.
    void retained(std::span<const int> pages, int start, int count, float* rows);
    void copy_page(int source, int target);
    // These take `page_bytes()` for each page.
    size_t page_bytes();
    void read_pages(std::span<const int> pages, uint8_t* rows);
    void write_pages(std::span<const int> pages, const uint8_t* rows);
    // Gives back the memory of the pages and of a step's rows.
    void release();

    int vocab_size() const;
    int hidden_size() const { return head_.value().norm.width(); }
    int retained_width() const { return retained_.value().width(); }

    Stopwatch stopwatch;

  private:
    struct Slot {
        int width;
        Buffer memory;
        FloatRows rows() const { return {memory.data<float>(), row_stride(width)}; }
    };
    struct LookupOp {
        Lookup lookup;
        int output;
    };
    struct LinearOp {
        std::string name;
        Linear linear;
        int number, input, output;
    };
    struct MixtureOp {
        std::string name;
        Mixture mixture;
        int total;
    };
    struct AttentionOp {
        int layer, input, output;
    };
    struct SuppliedOp {
        int output;
    };
    struct CopyOp {
        int input, output, column;
        RowNorm norm;
        bool adds;
    };
    struct RetainOp {
        int input;
    };
    struct GatherOp {
        Split split;
        int input, output;
        bool adds;
    };
    using Op =
        std::variant<LookupOp, LinearOp, MixtureOp, AttentionOp, SuppliedOp, CopyOp, RetainOp, GatherOp>;
    struct Head {
        std::optional<Linear> linear;
        int input;
        RowNorm norm;
        std::optional<Split> split;
    };
    struct Turn {
        const Batch& batch;
        Upcoming upcoming;  // the next weights to be multiplied
    };

    void check_slot(int slot, int width) const;
    void add(Op op, bool on_all_rows);
    void check_complete() const;
    KvCache& checked_cache(std::span<const int> pages);
    void run_in_groups(const Batch& batch);
    void run_ops(const Batch& batch);
    void run(const LookupOp& op, const Turn& turn);
    void run(const LinearOp& op, const Turn& turn);
    void run(const MixtureOp& op, const Turn& turn);
    void run(const AttentionOp& op, const Turn& turn);
    void run(const SuppliedOp& op, const Turn& turn);
    void run(const CopyOp& op, const Turn& turn);
    void run(const RetainOp& op, const Turn& turn);
    void run(const GatherOp& op, const Turn& turn);
    void keep_only(const std::vector<int>& rows);
    Upcoming weights_from(size_t op) const;

    std::shared_ptr<Device> device_;
    std::vector<Slot> slots_;
    std::vector<Op> ops_;
    size_t last_op_on_all_rows_ = 0;
    int layers_ = 0, linears_ = 0;
    std::optional<Attention> attention_;
    std::optional<Head> head_;
    std::optional<RetainedRows> retained_;
    Adapters adapters_;

    int rows_ = 0;         // that the ops are running on
    FloatRows results_{};  // the last step's outputs
    int result_count_ = 0;
    PreparedRows prepared_;
    MixtureWorkspace mixture_workspace_;
    Buffer gathered_, logits_, own_logits_;
};

}  // namespace tokenloom
