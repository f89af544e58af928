// Rotary positions: the cosines and sines of a step's rows.
#pragma once

#include <numbers>
#include <vector>

#include "runtime/batch.h"

namespace tokenloom {

struct Rotary {
    std::vector<float> frequencies;  // in radians a position; none for a layer that does not rotate
    double scale = 1;
    std::vector<int> axes{};  // whose position turns each frequency; none for the position in the sequence

    bool operator==(const Rotary&) const = default;
    size_t row_floats() const { return 2 * frequencies.size(); }
    bool fits(int dim) const {
        const auto is_axis = [](int axis) { return axis >= 0 && axis < RopePosition::kAxes; };
        return row_floats() <= size_t(dim) && (axes.empty() || axes.size() == frequencies.size()) &&
               std::ranges::all_of(axes, is_axis);
    }

    // Taylor series, because the C library's sine differs between machines.
    void write(const RopePosition& position, float* rotation) const {
        constexpr double kTurn = 2 * std::numbers::pi, kRounder = 0x1.8p52;
        const size_t half = frequencies.size();
        for (size_t i = 0; i < half; ++i) {
            const int64_t place = axes.empty() ? position.in_sequence : position.on_axis[axes[i]];
            const double angle = double(place) * frequencies[i];
            const double x = angle - (angle / kTurn + kRounder - kRounder) * kTurn;
            double cosine = 1, sine = 1;
#pragma GCC unroll 16
            for (int n = 22; n > 0; n -= 2) {
                cosine = 1 - cosine * (x * x * (1.0 / (n * (n - 1))));
                sine = 1 - sine * (x * x * (1.0 / (n * (n + 1))));
            }
            rotation[i] = float(cosine * scale);
            rotation[half + i] = float(sine * x * scale);
        }
    }

    // `rotation` is from `write`.
    void turn(const float* head, int dim, const float* rotation, float* turned) const {
        const int half = int(frequencies.size());
        const float *const cosines = rotation, *const sines = rotation + half;
        for (int i = 0; i < half; ++i) turned[i] = head[i] * cosines[i] - head[half + i] * sines[i];
        for (int i = 0; i < half; ++i) turned[half + i] = head[half + i] * cosines[i] + head[i] * sines[i];
        std::copy(head + 2 * half, head + dim, turned + 2 * half);
    }
};

}  // namespace tokenloom
