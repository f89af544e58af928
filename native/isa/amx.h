// AMX as a MatrixUnit (kernels/matrix_unit.h). The including file defines the instructions, so that a test
// can put a model in their place.
#pragma once

namespace tokenloom {
namespace {

// A row of a weight tile is one unit of 16 outputs, which is how a panel already lies.
template <int Bytes>
class MatrixUnit {
  public:
    static constexpr int kRows = 16;

    MatrixUnit() {
        struct alignas(kLine) {
            uint8_t palette = 1, start_row = 0, reserved[14] = {};
            // Four tiles of sums, two of inputs and two of weights.
            uint16_t row_bytes[16] = {kLine, kLine, kLine, kLine, Bytes, Bytes, kLine, kLine};
            uint8_t rows[16] = {kRows, kRows, kRows, kRows, kRows, kRows, Bytes / 4, Bytes / 4};
        } config;
        configure_tiles(&config);
    }
    ~MatrixUnit() { release_tiles(); }  // or every context switch would save them

    static INLINE void arrange(Words even, Words odd, uint8_t* rows, int at) {
        store(rows + at, even);
        store(rows + kPanelRow + at, odd);
    }

    // Calls take turns with the tiles, so that one need not wait until the last one's sums are stored.
    INLINE void multiply(const uint8_t* weights, const uint8_t* inputs, size_t row_stride, size_t step_stride,
                         int steps, uint8_t* sums) {
        if ((odd_ = !odd_)) multiply_in<0, 4>(weights, inputs, row_stride, step_stride, steps, sums);
        else multiply_in<2, 5>(weights, inputs, row_stride, step_stride, steps, sums);
    }

  private:
    template <int Sums, int Inputs>
    static INLINE void multiply_in(const uint8_t* weights, const uint8_t* inputs, size_t row_stride,
                                   size_t step_stride, int steps, uint8_t* sums) {
        zero_tile<Sums>();
        zero_tile<Sums + 1>();
        for (int step = 0; step < steps; ++step, weights += Bytes * kPanel, inputs += step_stride) {
            load_tile<Inputs>(inputs, row_stride);
            load_tile<6>(weights, kPanelRow);
            multiply_tiles<Sums, Inputs, 6>();
            load_tile<7>(weights + kLine, kPanelRow);
            multiply_tiles<Sums + 1, Inputs, 7>();
        }
        store_tile<Sums>(sums, kPanelRow);
        store_tile<Sums + 1>(sums + kLine, kPanelRow);
    }

    bool odd_ = false;
};

}  // namespace
}  // namespace tokenloom
