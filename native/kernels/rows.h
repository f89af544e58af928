// From float rows to units: norm, rotation and rounding. Activations and weights both come this way.
#pragma once

namespace tokenloom {
namespace {

INLINE int padded(int width) { return int(round_up(width, kInputMultiple)); }

// Reads a row that may be cold, as the gains always are.
INLINE void copy_padded(const float* row, int width, const float* gains, float* values) {
    const int whole = width / 16 * 16;
    for (int first = 0; first < whole; first += 16) {
        __builtin_prefetch(gains + first);
        UNROLL for (int i = first; i < first + 16; i += kLanes) store(values + i, load(row + i));
    }
    for (int i = whole; i < padded(width); ++i) values[i] = i < width ? row[i] : 0;
}

inline float energy(const float* values, int count) {
    OrderedSum<kInputMultiple> sum;
    for (int block = 0; block < count; block += kInputMultiple) {
        UNROLL for (int i = 0; i < kInputMultiple; i += kLanes)
            sum.add(i, load(values + block + i) * load(values + block + i));
    }
    return sum.total();
}

// The padding stays zero.
inline void subtract_mean(float* values, int width) {
    OrderedSum<kInputMultiple> sum;
    for (int block = 0; block < padded(width); block += kInputMultiple) {
        UNROLL for (int i = 0; i < kInputMultiple; i += kLanes) sum.add(i, load(values + block + i));
    }
    const float mean = sum.total() / float(width);
    for (int i = 0; i < width; i += kLanes)
        store(values + i, lane_numbers() + i < width ? load(values + i) - mean : Floats{});
}

INLINE void apply_gains(float* values, int count, const float* gains, float factor = 1) {
    for (int i = 0; i < count; i += kLanes) store(values + i, load(values + i) * factor * load(gains + i));
}

INLINE int rotation_stages(int count) { return 31 - __builtin_clz(unsigned(count)); }

// Two vectors' sums and differences, interleaved.
INLINE Pair butterfly(Floats a, Floats b) { return interleave(a + b, a - b); }

// A Hadamard transform that works for any even length: each stage adds and subtracts the two halves and
// interleaves the results. It spreads outliers over the row, so that one scale serves the whole of it.
// Each stage doubles the energy. Returns whichever of the two buffers holds the result.
// `next_row` is fetched meanwhile.
inline float* rotate(float* values, float* spare, int count, const float* next_row) {
    const int quarter = count / 4;
    for (int stages = rotation_stages(count); stages > 0; stages -= 2) {
        for (int i = 0; i < quarter; i += kLanes) {
            __builtin_prefetch(next_row);
            next_row += kLanes;
            const Pair front = butterfly(load(values + i), load(values + 2 * quarter + i));
            const Pair back = butterfly(load(values + quarter + i), load(values + 3 * quarter + i));
            if (stages == 1) {
                store_pair(spare + 2 * i, front);
                store_pair(spare + 2 * (quarter + i), back);
            } else {
                store_pair(spare + 4 * i, butterfly(front.first, back.first));
                store_pair(spare + 4 * i + 2 * kLanes, butterfly(front.second, back.second));
            }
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

INLINE void write_bf16(const float* values, int count, uint8_t* units) {
    for (int first = 0; first < count; first += 32, units += kLine) {
        for (int i = 0; i < 16; i += kLanes)
            store(units + i * 4, bf16_pair(load(values + first + i), load(values + first + 16 + i)));
    }
}

// Compared as integers, so that a NaN wins and reaches the output.
INLINE float peak_of(const float* values, int count) {
    int32_t peak = 0;
    for (int i = 0; i < count; ++i) {
        const int32_t size = load<int32_t>(values + i) & 0x7fffffff;
        peak = size > peak ? size : peak;
    }
    return load<float>(&peak);
}

struct Quantized {
    float scale;
    int32_t sum;
};

inline Quantized write_integers(const float* values, int count, float limit, uint8_t* units) {
    Floats peaks[2] = {};
    for (int i = 0; i < count; i += 2 * kLanes) {
        UNROLL for (int j = 0; j < 2; ++j) peaks[j] =
            maximum(magnitude(load(values + i + j * kLanes)), peaks[j]);
    }
    const float peak = largest_lane(maximum(peaks[0], peaks[1]));
    const float levels = peak > 1e-30f ? limit / peak : 0;
    Words sums{};
    for (int first = 0; first < count; first += 64, units += kLine) {
        for (int i = 0; i < 16; i += kLanes) {
            Words unit{};
            UNROLL for (int byte = 0; byte < 4; ++byte) {
                const Words level = levels_of(load(values + first + byte * 16 + i), levels);
                sums += level;
                unit |= (level & 0xff) << (8 * byte);
            }
            store(units + i * 4, unit);
        }
    }
    return {peak / limit, lane_total(Ints(sums) << 8 >> 8)};
}

// Writes a padded row as units. Uses `values` and as much again after it as scratch.
inline Quantized write_units(Arithmetic arithmetic, float* values, int count, uint8_t* units,
                             const float* next_row) {
    if (is_integer(arithmetic))
        return write_integers(rotate(values, values + count, count, next_row), count,
                              arithmetic == Arithmetic::int8 ? 127 : 63, units);
    if (arithmetic == Arithmetic::bf16) write_bf16(values, count, units);
    else std::memcpy(units, values, size_t(count) * 4);
    return {1, 0};
}

INLINE float* scaled_row(const Preparation& how, const float* row, uint8_t* scratch) {
    float* const values = reinterpret_cast<float*>(scratch);
    const int count = padded(how.width);
    copy_padded(row, how.width, how.gains, values);
    if (how.center) subtract_mean(values, how.width);
    const float factor =
        how.normalize ? 1 / __builtin_sqrtf(energy(values, count) / float(how.width) + how.epsilon) : 1;
    apply_gains(values, count, how.gains, factor);
    for (int i = 0; how.shifts && i < count; i += kLanes)
        store(values + i, load(values + i) + load(how.shifts + i));
    return values;
}

void prepare(const Preparation& how, const float* row, const Activations& into, int index, uint8_t* bf16_copy,
             uint8_t* scratch) {
    const int count = padded(how.width), chunks = count * value_bytes(how.arithmetic) / kLine;
    uint8_t* const lines = into.lines + size_t(index) * input_chunk_bytes(how.arithmetic);
    uint8_t* const units = scratch + size_t(count) * 8;
    for (int chunk = 0; chunk < chunks; ++chunk) __builtin_prefetch(lines + chunk * into.stride, 1);
    float* const values = scaled_row(how, row, scratch);
    if (bf16_copy) write_bf16(values, count, bf16_copy);
    const Quantized result = write_units(how.arithmetic, values, count, units, row + how.width);
    if (how.arithmetic == Arithmetic::bf16) store_inputs<Bf16Dot>(units, chunks, lines, into.stride);
    else store_inputs<F32Dot>(units, chunks, lines, into.stride);  // one pass: the units as they are
    into.scales[index] = result.scale;
    into.sums[index] = result.sum;
}

void normalize(const Preparation& how, const float* row, float* output, bool adds, uint8_t* scratch) {
    const float* const values = scaled_row(how, row, scratch);
    if (adds)
        for (int i = 0; i < how.width; ++i) output[i] += values[i];
    else std::memcpy(output, values, size_t(how.width) * 4);
}

}  // namespace
}  // namespace tokenloom
