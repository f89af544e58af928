// What is done to a row on its way into an op: a norm, or only a gain for each channel.
#pragma once

#include <optional>

#include "ops/matrix.h"

namespace tokenloom {

class RowNorm {
  public:
    // In order: `centered` subtracts the mean, `epsilon` divides by the root mean square, the gains
    // multiply, and the shifts, if there are any, are added.
    explicit RowNorm(std::span<const float> gains, std::optional<float> epsilon = {}, bool centered = false,
                     std::span<const float> shifts = {})
        : width_(int(gains.size())),
          gains_(std::make_shared<std::vector<float>>(padded_vector(gains, width_))),
          epsilon_(epsilon),
          centered_(centered) {
        if (gains.empty()) throw std::invalid_argument("a norm needs a width");
        if (!shifts.empty()) shifts_ = padded_vector(shifts, width_);
    }

    int width() const { return width_; }
    bool operator==(const RowNorm&) const = default;  // true only of copies

    Preparation preparation(Arithmetic arithmetic = Arithmetic::f32) const {
        return {arithmetic,
                width_,
                gains_->data(),
                epsilon_.has_value(),
                epsilon_.value_or(0),
                centered_,
                shifts_.empty() ? nullptr : shifts_.data()};
    }

    // A row is `runs` runs of `width()` columns. The device needs `row_scratch_bytes(width())` of scratch.
    void apply(Device& device, FloatRows input, int rows, FloatRows output, bool adds, int runs = 1) const {
        const Preparation how = preparation();
        device.pool.run(rows, [&](int row, int thread) {
            for (int first = 0; first < runs * width_; first += width_) {
                device.kernels.normalize(how, input.row(row) + first, output.row(row) + first, adds,
                                         device.scratch(thread));
            }
        });
    }

  private:
    int width_;
    std::shared_ptr<const std::vector<float>> gains_;  // all the experts of a layer may have the same
    std::vector<float> shifts_;
    std::optional<float> epsilon_;
    bool centered_;
};

}  // namespace tokenloom
