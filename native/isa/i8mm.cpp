// NEON, with SMMLA for integer products of many rows. It multiplies two rows by two outputs over eight
// inputs.
#include "neon.h"

namespace tokenloom {
extern const Kernels kNeonKernels;

namespace {

constexpr const Kernels& kVectorKernels = kNeonKernels;

INLINE Ints first_halves(Ints a, Ints b) { return Ints(vzip1q_s64(int64x2_t(a), int64x2_t(b))); }
INLINE Ints second_halves(Ints a, Ints b) { return Ints(vzip2q_s64(int64x2_t(a), int64x2_t(b))); }

template <int Bytes>
struct MatrixUnit {
    static constexpr int kRows = 4;
    static constexpr int kPairs = 8;  // of outputs in a sweep, which makes 16 sums

    static INLINE void arrange(Words even, Words odd, uint8_t* rows, int at) {
        store_pair(reinterpret_cast<float*>(rows + 2 * at), interleave(Floats(even), Floats(odd)));
    }

    static INLINE void multiply(const uint8_t* weights, const uint8_t* inputs, size_t row_stride,
                                size_t step_stride, int steps, uint8_t* sums) {
        NO_UNROLL for (int at = 0; at < kPanelRow; at += kPairs * 8) {
            Ints tiles[kRows / 2][kPairs] = {};
            NO_UNROLL for (size_t step = 0; step < size_t(steps); ++step) {
                UNROLL for (int first = 0; first < Bytes; first += 16)
                    add(tiles, weights + (step * Bytes + first) * kPanel + 2 * at,
                        inputs + step * step_stride + first, row_stride);
            }
            UNROLL for (int row = 0; row < kRows; row += 2) {
                UNROLL for (int pair = 0; pair < kPairs; pair += 2) {
                    const Ints left = tiles[row / 2][pair], right = tiles[row / 2][pair + 1];
                    store(sums + row * kPanelRow + at + pair * 8, first_halves(left, right));
                    store(sums + (row + 1) * kPanelRow + at + pair * 8, second_halves(left, right));
                }
            }
        }
    }

    // Adds 16 inputs of every row.
    static INLINE void add(Ints (&tiles)[kRows / 2][kPairs], const uint8_t* weights, const uint8_t* inputs,
                           size_t row_stride) {
        Ints rows[kRows];
        UNROLL for (int row = 0; row < kRows; ++row) rows[row] = load<Ints>(inputs + row * row_stride);
        UNROLL for (int half = 0; half < 2; ++half) {
            UNROLL for (int pair = 0; pair < kPairs; ++pair) {
                const int8x16_t weight = load<int8x16_t>(weights + half * 2 * kPanelRow + pair * 16);
                UNROLL for (int row = 0; row < kRows; row += 2) {
                    const Ints input = half ? second_halves(rows[row], rows[row + 1])
                                            : first_halves(rows[row], rows[row + 1]);
                    Ints& tile = tiles[row / 2][pair];
                    tile = Ints(vmmlaq_s32(int32x4_t(tile), int8x16_t(input), weight));
                }
            }
        }
    }
};

}  // namespace
}  // namespace tokenloom

#include "../kernels/matrix_unit.h"

namespace tokenloom {
Kernels i8mm_kernels() { return with_matrix_unit("i8mm"); }
}  // namespace tokenloom
