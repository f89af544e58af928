// A linear layer: an optional norm, the product with a packed matrix, and an epilogue.
#pragma once

#include <optional>

#include "matrix.h"

namespace tokenloom {

// Float rows, `stride` floats apart, with room for whole panels.
struct FloatRows {
    float* data;
    size_t stride;
};

// The odd line keeps a tile's rows out of each other's cache sets.
constexpr size_t row_stride(int width) { return round_up(width, kPanel) + kLine / 4; }

// The input of the layer being run. One serves all layers.
struct PreparedRows {
    Buffer lines, scales, sums;
    Activations view{};
    int rows = 0;
};

class Linear {
  public:
    // With `epsilon`, rows are divided by their root mean square before the gains. `bias` may be empty.
    Linear(std::shared_ptr<Matrix> matrix, std::span<const float> gains, std::optional<float> epsilon,
           std::span<const float> bias, bool adds);

    int input_width() const { return matrix_->width(); }
    int output_width() const { return matrix_->gated() ? matrix_->outputs() / 2 : matrix_->outputs(); }
    Upcoming weights() const { return {matrix_->bytes().data(), matrix_->panel_bytes(), matrix_->panels()}; }

    void prepare(Device& device, FloatRows input, int rows, PreparedRows& prepared) const;
    void multiply(Device& device, const PreparedRows& prepared, FloatRows output, Upcoming upcoming) const;

  private:
    int input_chunk_bytes(const Device& device) const {
        return device.kernels.input_chunk_bytes(arithmetic_of(matrix_->format()));
    }
    int row_blocks(const Device& device, int rows) const;

    std::shared_ptr<Matrix> matrix_;
    std::vector<float> gains_, bias_;
    std::optional<float> epsilon_;
    Epilogue epilogue_;
};

}  // namespace tokenloom
