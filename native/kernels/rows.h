// From float rows to units: norm, rotation and rounding. Activations and weights both come this way.
#pragma once

namespace tokenloom {
namespace {

INLINE int padded(int width) { return int(round_up(width, kInputMultiple)); }

INLINE void copy_padded(const float* row, int width, float* values) {
    std::memcpy(values, row, size_t(width) * 4);
    std::memset(values + width, 0, size_t(padded(width) - width) * 4);
}

inline float energy(const float* values, int count) {
    OrderedSum<kInputMultiple> sum;
    for (int block = 0; block < count; block += kInputMultiple) {
        UNROLL for (int i = 0; i < kInputMultiple; i += kLanes)
            sum.add(i, load(values + block + i) * load(values + block + i));
    }
    return sum.total();
}

INLINE void apply_gains(float* values, int count, const float* gains, float factor = 1) {
    for (int i = 0; i < count; i += kLanes) store(values + i, load(values + i) * factor * load(gains + i));
}

INLINE int rotation_stages(int count) { return 31 - __builtin_clz(unsigned(count)); }

// A Hadamard transform that works for any even length: each stage adds and subtracts the two halves and
// interleaves the results. It spreads outliers over the row, so that one scale serves the whole of it.
// Each stage doubles the energy. Returns whichever of the two buffers holds the result.
inline float* rotate(float* values, float* spare, int count) {
    for (int stage = rotation_stages(count); stage > 0; --stage) {
        for (int i = 0; i < count / 2; i += kLanes) {
            const Floats a = load(values + i), b = load(values + count / 2 + i);
            store_interleaved(spare + 2 * i, a + b, a - b);
        }
        float* const result = spare;
        spare = values;
        values = result;
    }
    return values;
}

// The transpose of `rotate`.
inline float* unrotate(float* __restrict values, float* __restrict spare, int count) {
    for (int stage = rotation_stages(count); stage > 0; --stage) {
        for (int i = 0; i < count / 2; ++i) {
            spare[i] = values[2 * i] + values[2 * i + 1];
            spare[count / 2 + i] = values[2 * i] - values[2 * i + 1];
        }
        std::memcpy(values, spare, size_t(count) * 4);
    }
    return values;
}

INLINE void write_f32(const float* values, int count, uint8_t* lines, size_t stride) {
    for (int first = 0; first < count; first += 16, lines += stride)
        std::memcpy(lines, values + first, kLine);
}

INLINE void write_bf16(const float* values, int count, uint8_t* lines, size_t stride) {
    for (int first = 0; first < count; first += 32, lines += stride) {
        for (int i = 0; i < 16; i += kLanes)
            store(lines + i * 4, bf16_pair(load(values + first + i), load(values + first + 16 + i)));
    }
}

struct Quantized {
    float scale;
    int32_t sum;
};

// Rounds to ±127: the AVX2 product cannot take -128.
inline Quantized write_int8(const float* values, int count, uint8_t* lines, size_t stride) {
    Floats peaks[2] = {};
    for (int i = 0; i < count; i += 2 * kLanes) {
        UNROLL for (int j = 0; j < 2; ++j) peaks[j] =
            maximum(magnitude(load(values + i + j * kLanes)), peaks[j]);
    }
    const float peak = largest_lane(maximum(peaks[0], peaks[1]));
    const float levels = peak > 1e-30f ? 127 / peak : 0;
    Words sums{};
    for (int first = 0; first < count; first += 64, lines += stride) {
        for (int i = 0; i < 16; i += kLanes) {
            Words unit{};
            UNROLL for (int byte = 0; byte < 4; ++byte) {
                const Words level =
                    Words(load(values + first + byte * 16 + i) * levels + kRounder) - Words(splat(kRounder));
                sums += level;
                unit |= (level & 0xff) << (8 * byte);
            }
            store(lines + i * 4, unit);
        }
    }
    return {peak / 127, lane_total(Ints(sums) << 8 >> 8)};
}

// Writes a padded row as lines `stride` apart. Uses `values` and as much again after it as scratch.
inline Quantized write_units(Arithmetic arithmetic, float* values, int count, uint8_t* lines, size_t stride) {
    if (arithmetic == Arithmetic::int8)
        return write_int8(rotate(values, values + count, count), count, lines, stride);
    if (arithmetic == Arithmetic::bf16) write_bf16(values, count, lines, stride);
    else write_f32(values, count, lines, stride);
    return {1, 0};
}

INLINE float* scaled_row(const Preparation& how, const float* row, uint8_t* scratch) {
    float* const values = reinterpret_cast<float*>(scratch);
    const int count = padded(how.width);
    copy_padded(row, how.width, values);
    const float factor =
        how.normalize ? 1 / __builtin_sqrtf(energy(values, count) / float(how.width) + how.epsilon) : 1;
    apply_gains(values, count, how.gains, factor);
    return values;
}

void prepare(const Preparation& how, const float* row, const Activations& into, int index, uint8_t* scratch) {
    float* const values = scaled_row(how, row, scratch);
    const Quantized result = write_units(how.arithmetic, values, padded(how.width),
                                         into.lines + size_t(index) * kLine, into.stride);
    into.scales[index] = result.scale;
    into.sums[index] = result.sum;
}

void normalize(const Preparation& how, const float* row, float* output, uint8_t* scratch) {
    std::memcpy(output, scaled_row(how, row, scratch), size_t(how.width) * 4);
}

}  // namespace
}  // namespace tokenloom
