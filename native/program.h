// A model's forward pass as a flat list of ops, recorded once and replayed for every step.
#pragma once

#include <chrono>
#include <map>
#include <string>
#include <variant>

#include "attention.h"
#include "linear.h"
#include "retained_rows.h"

namespace tokenloom {

// Ops read and write slots: float rows of a fixed width, one row for each token of the step.
class Program {
  public:
    explicit Program(std::shared_ptr<Device> device) : device_(std::move(device)) {}

    int add_slot(int width);
    // Each row of `table` is multiplied by `gains` as it is read.
    void add_embedding(std::shared_ptr<Matrix> table, std::span<const float> gains, int output);
    void add_linear(std::string name, Linear linear, int input, int output);
    void add_attention(int input, int output);
    void add_supplied(int output);
    // Writes from `column` on. With `epsilon`, rows are divided by their root mean square before the gains.
    void add_copy(int input, int output, int column, std::span<const float> gains,
                  std::optional<float> epsilon);
    void add_retain(int input);
    // These two come last. `norm` is the final norm's own weight, without the head's quantizing gains.
    void set_attention(int heads, int kv_heads, int dim, std::vector<float> frequencies, int pages);
    void set_head(Linear head, int input, std::span<const float> norm, std::optional<float> epsilon);

    void forward(const Batch& batch);
    // These take a range of the last step's outputs. The logits last until the next call.
    FloatRows logits(int first, int count);
    void hidden_states(int first, int count, float* states);
    void raw_states(int first, int count, float* states);

    // Reads what earlier steps retained for a range of one sequence's positions.
    void retained(std::span<const int> pages, int start, int count, float* rows);
    void copy_page(int source, int target);

    int vocab_size() const { return head_.value().linear.output_width(); }
    int hidden_size() const { return head_.value().linear.input_width(); }
    int retained_width() const { return retained_.value().width(); }

    // Seconds spent in each kind of op since the last call. Only the first call turns the timing on.
    std::map<std::string, double> take_timings();

  private:
    struct Slot {
        int width;
        Buffer memory;
        FloatRows rows() const { return {memory.data<float>(), row_stride(width)}; }
    };
    struct EmbeddingOp {
        std::shared_ptr<Matrix> table;
        std::vector<float> gains;
        int output;
    };
    struct LinearOp {
        std::string name;
        Linear linear;
        int input, output;
    };
    struct AttentionOp {
        int layer, input, output;
    };
    struct SuppliedOp {
        int output;
    };
    struct CopyOp {
        int input, output, column;
        std::vector<float> gains;
        std::optional<float> epsilon;
    };
    struct RetainOp {
        int input;
    };
    struct Head {
        Linear linear;
        int input;
        std::vector<float> norm;
        std::optional<float> epsilon;
    };

    void check_slot(int slot, int width) const;
    Attention& ready();
    void embed(const EmbeddingOp& op, const Batch& batch);
    void supply(const SuppliedOp& op, const Batch& batch);
    void copy(const CopyOp& op);
    void retain(const RetainOp& op, const Batch& batch);
    void keep_only(const std::vector<int>& rows);
    Upcoming weights_after(size_t op) const;
    FloatRows final_rows(int first, int count);
    void lap(const std::string& name);

    std::shared_ptr<Device> device_;
    std::vector<Slot> slots_;
    std::vector<std::variant<EmbeddingOp, LinearOp, AttentionOp, SuppliedOp, CopyOp, RetainOp>> ops_;
    size_t last_op_on_all_rows_ = 0;
    int layers_ = 0;
    std::optional<Attention> attention_;
    std::optional<Head> head_;
    std::optional<RetainedRows> retained_;

    int rows_ = 0;
    PreparedRows prepared_;
    Buffer logits_;
    std::optional<std::map<std::string, double>> timings_;
    std::chrono::steady_clock::time_point lap_start_;
};

}  // namespace tokenloom
