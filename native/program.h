// A model's forward pass as a flat list of ops, recorded once and replayed for every step.
#pragma once

#include <chrono>
#include <map>
#include <string>
#include <variant>

#include "attention.h"
#include "linear.h"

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
    // These two come last. `norm` is the final norm's own weight, without the head's quantizing gains.
    void set_attention(int heads, int kv_heads, int dim, std::vector<float> frequencies, int pages);
    void set_head(Linear head, int input, std::span<const float> norm, float epsilon);

    void forward(const Batch& batch);
    // Both take a range of the last step's outputs. The logits last until the next call.
    FloatRows logits(int first, int count);
    void hidden_states(int first, int count, float* states);
    void copy_page(int source, int target) { ready().cache().copy(source, target); }

    int vocab_size() const { return head_.value().linear.output_width(); }
    int hidden_size() const { return head_.value().linear.input_width(); }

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
    struct Head {
        Linear linear;
        int input;
        std::vector<float> norm;
        float epsilon;
    };

    void check_slot(int slot, int width) const;
    Attention& ready();
    void embed(const EmbeddingOp& op, const Batch& batch);
    void keep_only(const std::vector<int>& rows);
    Upcoming weights_after(size_t op) const;
    FloatRows final_rows(int first, int count);
    void lap(const std::string& name);

    std::shared_ptr<Device> device_;
    std::vector<Slot> slots_;
    std::vector<std::variant<EmbeddingOp, LinearOp, AttentionOp>> ops_;
    int layers_ = 0;
    std::optional<Attention> attention_;
    std::optional<Head> head_;

    int rows_ = 0;
    PreparedRows prepared_;
    Buffer logits_;
    std::optional<std::map<std::string, double>> timings_;
    std::chrono::steady_clock::time_point lap_start_;
};

}  // namespace tokenloom
