// A linear layer: an optional norm, the product with a packed matrix, and an epilogue.
#pragma once

#include "ops/row_norm.h"

namespace tokenloom {

// The input of the layer being run. One serves all layers.
struct PreparedRows {
    // Some rows' share of it. Each section of the layer's matrix has lines of its own, in turn.
    struct View {
        uint8_t* lines;
        float* scales;
        int32_t* sums;
        int rows;
    };

    Buffer lines, scales, sums;
    Buffer section_outputs;  // of a joined matrix, before they are finished
    View view{};

    void reserve(size_t line_bytes, size_t row_count);
    FloatRows reserve_section_outputs(size_t row_count, int panels);
    void release();
};

// What adapters add to the rows of one layer.
struct Deltas {
    const RowDelta* rows = nullptr;         // null when they add nothing
    const int* order = nullptr;             // the rows, with those of one adapter together
    std::span<const Expansion* const> ups;  // of each adapter in use
};

class Linear {
  public:
    // `bias` may be empty. A gate that is `clamped` has no activation.
    Linear(std::shared_ptr<Matrix> matrix, RowNorm norm, std::span<const float> bias, bool adds,
           Activation activation, std::optional<ClampedGate> clamped = {});

    const Matrix& matrix() const { return *matrix_; }
    bool adds() const { return epilogue_ == Epilogue::add; }
    int input_width() const { return matrix_->width(); }
    int output_width() const { return matrix_->gated() ? matrix_->outputs() / 2 : matrix_->outputs(); }
    Upcoming weights() const { return weights_of(matrix_->section(0)); }
    // Whether it has sections whose panels are not the layer's own.
    bool needs_finishing() const { return !columns_.empty(); }
    bool prepares_like(const Linear& other) const;

    // Each is one job for all threads. A layer that needs finishing takes one more.
    void prepare(Device& device, FloatRows input, int rows, PreparedRows& prepared, Deltas deltas = {}) const;
    void multiply(Device& device, PreparedRows& prepared, FloatRows output, Upcoming upcoming,
                  Deltas deltas = {}) const;

    // Their pieces, for a job that spans several layers. Stored panels are those of each section in turn.
    size_t line_bytes(int rows) const;
    void prepare_row(Device& device, const float* row, const PreparedRows::View& into, int index,
                     uint8_t* bf16_copy, uint8_t* scratch) const;
    void copy_row(const PreparedRows::View& from, int source, const PreparedRows::View& into,
                  int target) const;
    int stored_panels() const { return stored_panels_; }
    std::span<const uint8_t> stored_panel(int panel) const;
    // Of the view's rows from `first` to `end`. It leaves bare sums if the layer needs finishing.
    Product product(int stored_panel, const PreparedRows::View& input, int first, int end,
                    FloatRows output) const;
    void finish(Device& device, int panel, FloatRows sums, int rows, FloatRows output,
                const RowDelta* deltas) const;

  private:
    struct Place {
        int section, panel;
    };

    static Upcoming weights_of(const Matrix& matrix) {
        return {matrix.bytes().data(), matrix.panel_bytes(), matrix.panels()};
    }
    Place locate(int stored_panel) const;
    Activations section_input(int section, const PreparedRows::View& view, int first) const;
    void set_epilogue(Product& product, int panel, FloatRows output) const;
    void prepare_with_deltas(Device& device, FloatRows input, const PreparedRows& prepared,
                             Deltas deltas) const;
    int row_parts(const Device& device, int rows) const;
    void prepare_part(Device& device, const float* row, const PreparedRows::View& into, int index, int part,
                      int parts, uint8_t* scratch) const;
    int row_blocks(const Device& device, int rows) const;
    void multiply_stored(Device& device, const PreparedRows::View& input, FloatRows output, Upcoming upcoming,
                         Deltas deltas) const;

    std::shared_ptr<Matrix> matrix_;
    RowNorm norm_;
    std::vector<float> bias_;
    Epilogue epilogue_;
    Activation activation_;
    std::optional<ClampedGate> clamped_;
    int stored_panels_ = 0;
    std::vector<int> columns_;  // where each panel's lanes lie among the sections' outputs
};

// Runs it on the calling thread.
inline void run_product(Device& device, const Product& product, int thread) {
    if (is_block_scaled(product.format)) device.kernels.multiply_blocks(product);
    else device.kernels.multiply(product, device.scratch(thread));
}

}  // namespace tokenloom
