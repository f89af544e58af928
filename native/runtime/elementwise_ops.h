// The ops that make one pass over each row, with no matrix and no state.
#pragma once

#include <cmath>

#include "runtime/op.h"

namespace tokenloom {

// activation(x * factor)
class ActivateOp : public Op {
  public:
    ActivateOp(Activation activation, float factor, Value input, Value output)
        : activation_(activation), factor_(factor), input_(input), output_(output) {}

    void join(Workspace& work) override {
        work.check(input_, input_.width);
        work.check_whole_slot(output_, input_.width);
    }
    void run(Workspace& work, const Step& step) const override {
        const auto activate = [&](int row, int) {
            work.device->kernels.activate_run(activation_, work[input_].row(row), input_.width, factor_, 1,
                                              work[output_].row(row));
        };
        work.device->pool.run(step.rows, activate, step.upcoming);
        work.stopwatch.lap("elementwise");
    }

  private:
    Activation activation_;
    float factor_;
    Value input_, output_;
};

class ClampOp : public Op {
  public:
    ClampOp(float low, float high, Value input, Value output)
        : low_(low), high_(high), input_(input), output_(output) {}

    void join(Workspace& work) override {
        for (const Value value : {input_, output_}) work.check(value, input_.width);
    }
    void run(Workspace& work, const Step& step) const override {
        const auto clamp = [&](int row, int) {
            const float* const values = work[input_].row(row);
            std::transform(values, values + input_.width, work[output_].row(row),
                           [low = low_, high = high_](float x) { return std::min(std::max(x, low), high); });
        };
        work.device->pool.run(step.rows, clamp, step.upcoming);
        work.stopwatch.lap("elementwise");
    }

  private:
    float low_, high_;
    Value input_, output_;
};

// norm(x) * activation(factors). Each factor multiplies an equal run of columns, and so does the norm.
class MultiplyOp : public Op {
  public:
    MultiplyOp(std::optional<RowNorm> norm, Value input, Activation activation, Value factors, Value output,
               bool adds)
        : norm_(std::move(norm)),
          activation_(activation),
          input_(input),
          factors_(factors),
          output_(output),
          adds_(adds) {}

    void join(Workspace& work) override {
        work.check(factors_, factors_.width);
        work.check(input_, int(round_up(input_.width, factors_.width)));
        work.check(output_, int(round_up(input_.width, norm_ ? norm_->width() : 1)));
        work.check(output_, input_.width);
        work.device->reserve_scratch(2 * row_scratch_bytes(input_.width));
    }
    void run(Workspace& work, const Step& step) const override {
        const auto multiply = [&](int row, int thread) { multiply_row(work, row, thread); };
        work.device->pool.run(step.rows, multiply, step.upcoming);
        work.stopwatch.lap("elementwise");
    }

  private:
    void multiply_row(const Workspace& work, int row, int thread) const {
        const Kernels& kernels = work.device->kernels;
        const int width = input_.width, run = width / factors_.width;
        uint8_t* const scratch = work.device->scratch(thread);
        float* const factors = reinterpret_cast<float*>(scratch + row_scratch_bytes(width));
        kernels.activate_run(activation_, work[factors_].row(row), factors_.width, 1, 1, factors);
        for (int index = factors_.width - 1; run > 1 && index >= 0; --index)
            std::fill_n(factors + index * run, run, float{factors[index]});

        const float* values = work[input_].row(row);
        if (norm_) {
            float* const normalized = factors + round_up(width, 16);
            for (int first = 0; first < width; first += norm_->width())
                kernels.normalize(norm_->preparation(), values + first, normalized + first, false, scratch);
            values = normalized;
        }
        float* const output = work[output_].row(row);
        if (adds_)
            for (int i = 0; i < width; ++i) output[i] += values[i] * factors[i];
        else
            for (int i = 0; i < width; ++i) output[i] = values[i] * factors[i];
    }

    std::optional<RowNorm> norm_;
    Activation activation_;
    Value input_, factors_, output_;
    bool adds_;
};

// The square root of x . y / sqrt(width), with the product's sign. It is 0 or at least 1e-3 in size.
class SimilarityOp : public Op {
  public:
    SimilarityOp(Value x, Value y, Value output) : x_(x), y_(y), output_(output) {}

    void join(Workspace& work) override {
        for (const Value value : {x_, y_}) work.check(value, x_.width);
        work.check(output_, 1);
    }
    void run(Workspace& work, const Step& step) const override {
        constexpr int kParts = 16;
        work.device->pool.run(step.rows, [&](int row, int) {
            const float *const x = work[x_].row(row), *const y = work[y_].row(row);
            float parts[kParts] = {}, total = 0;
            for (int first = 0; first < x_.width; first += kParts)
                for (int i = 0; i < std::min(kParts, x_.width - first); ++i)
                    parts[i] += x[first + i] * y[first + i];
            for (const float part : parts) total += part;
            const float root = std::sqrt(std::max(std::abs(total) / std::sqrt(float(x_.width)), 1e-6f));
            *work[output_].row(row) = total == 0 ? 0 : std::copysign(root, total);
        });
        work.stopwatch.lap("elementwise");
    }

  private:
    Value x_, y_, output_;
};

// x * (1 + gain * ln(1 + position / period)), with a whole quotient.
class ScaleByPositionOp : public Op {
  public:
    ScaleByPositionOp(int period, double gain, Value input, Value output)
        : period_(period), gain_(gain), input_(input), output_(output) {}

    void join(Workspace& work) override {
        if (period_ < 1) throw std::invalid_argument("a period needs at least one position");
        work.check(input_, input_.width);
        work.check_whole_slot(output_, input_.width);
    }
    void run(Workspace& work, const Step& step) const override {
        const Kernels& kernels = work.device->kernels;
        const std::vector<int> positions = step.batch.positions();
        work.device->pool.run(step.rows, [&](int row, int) {
            const float factor = float(1 + gain_ * kernels.logarithm(1.0 + positions[row] / period_));
            kernels.activate_run(Activation::none, work[input_].row(row), input_.width, factor, 1,
                                 work[output_].row(row));
        });
        work.stopwatch.lap("elementwise");
    }
    bool needs_all_rows() const override { return true; }

  private:
    int period_;
    double gain_;
    Value input_, output_;
};

// For heads that attention does not rotate itself.
class RotateOp : public Op {
  public:
    RotateOp(int dim, Rotary rotary, Value input, Value output)
        : dim_(dim), rotary_(std::move(rotary)), input_(input), output_(output) {}

    void join(Workspace& work) override {
        if (dim_ < 1 || input_.width % dim_ || !rotary_.fits(dim_))
            throw std::invalid_argument("a rope does not fit its heads");
        for (const Value value : {input_, output_}) work.check(value, input_.width);
    }
    void run(Workspace& work, const Step& step) const override {
        const std::vector<RopePosition> positions = rope_positions(step.batch.spans);
        work.device->pool.run(step.rows, [&](int row, int thread) {
            float* const rotation = reinterpret_cast<float*>(work.device->scratch(thread));
            rotary_.write(positions[row], rotation);
            for (int first = 0; first < input_.width; first += dim_)
                rotary_.turn(work[input_].row(row) + first, dim_, rotation, work[output_].row(row) + first);
        });
        work.stopwatch.lap("elementwise");
    }
    bool needs_all_rows() const override { return true; }

  private:
    int dim_;
    Rotary rotary_;
    Value input_, output_;
};

}  // namespace tokenloom
