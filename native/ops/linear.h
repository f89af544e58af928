// A linear layer: an optional norm, the product with a packed matrix, and an epilogue.
#pragma once

#include "ops/row_norm.h"

namespace tokenloom {

// The input of the layer being run. One serves all layers.
struct PreparedRows {
    Buffer lines, scales, sums;
    Activations view{};
    int rows = 0;

    void reserve(size_t line_bytes, size_t row_count);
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
    // `bias` may be empty.
    Linear(std::shared_ptr<Matrix> matrix, RowNorm norm, std::span<const float> bias, bool adds,
           Activation activation);

    const Matrix& matrix() const { return *matrix_; }
    bool adds() const { return epilogue_ == Epilogue::add; }
    int input_width() const { return matrix_->width(); }
    int output_width() const { return matrix_->gated() ? matrix_->outputs() / 2 : matrix_->outputs(); }
    Upcoming weights() const { return {matrix_->bytes().data(), matrix_->panel_bytes(), matrix_->panels()}; }

    // Each is one job for all threads.
    void prepare(Device& device, FloatRows input, int rows, PreparedRows& prepared, Deltas deltas = {}) const;
    void multiply(Device& device, const PreparedRows& prepared, FloatRows output, Upcoming upcoming,
                  Deltas deltas = {}) const;

    // Their pieces, for a job that spans several layers.
    size_t line_stride(const Device& device, int rows) const;
    Preparation preparation() const { return norm_.preparation(arithmetic_of(matrix_->format())); }
    Product product(int panel, const Activations& input, int rows, FloatRows output) const;

  private:
    int input_chunk_bytes(const Device& device) const {
        return device.kernels.input_chunk_bytes(arithmetic_of(matrix_->format()));
    }
    void prepare_with_deltas(Device& device, FloatRows input, const PreparedRows& prepared,
                             Deltas deltas) const;
    int row_blocks(const Device& device, int rows) const;

    std::shared_ptr<Matrix> matrix_;
    RowNorm norm_;
    std::vector<float> bias_;
    Epilogue epilogue_;
    Activation activation_;
};

}  // namespace tokenloom
