// How a token's key and value get into a page, and how the multiply loop reads them back.
//
// In int8, each key and each value has one scale. A Hadamard transform first spreads its outliers; the
// queries get the same, and the outputs get it again, which undoes it. Queries and softmax weights are
// 16-bit integers, so only the KV itself is coarse.
#pragma once

namespace tokenloom {
namespace {

template <KvFormat F>
using KvDot = std::conditional_t<F == KvFormat::bf16, Bf16Dot, Int16Dot>;

// One vector of a run's units.
template <KvFormat F>
INLINE Words load_unit(const uint8_t* run, int index) {
    if constexpr (F == KvFormat::bf16) return load<Words>(run + index * kPanelRow);
    const Halves both = load<Halves>(run + index / 2 * kPanelRow);
    return Words(SignedHalves(index % 2 ? both : both << 8) >> 8);
}

inline void store_bf16_key(const float* key, int dim, uint8_t* page, int slot, uint8_t* units) {
    write_bf16(key, dim, units);
    for (int unit = 0; unit < dim / 2; ++unit)
        store(page + unit * kPanelRow + slot * 4, load<uint32_t>(units + unit * 4));
}

inline void store_bf16_value(const float* value, int dim, uint8_t* half_page, int slot) {
    uint8_t* const values = half_page + slot % kChunkUnits * kPanelRow;
    for (int i = 0; i < dim; i += kLanes) {
        // Masked values are multiplied by zero, so whatever a page's last owner left must be finite.
        const Floats finite = minimum(maximum(load(value + i), splat(-1e38f)), splat(1e38f));
        uint8_t* const unit = values + i / kPanel * kChunk + i % kPanel * 4;
        const Words old = load<Words>(unit);
        store(unit, slot < kChunkUnits ? bf16_pair(finite, Floats(old & 0xffff0000))
                                       : bf16_pair(Floats(old << 16), finite));
    }
}

// The longest power of two that divides a padded head. Transforming twice multiplies by it.
constexpr int spread_length(int dim) { return dim & -dim; }

// Returns whichever of the two buffers holds the result.
inline float* spread(float* values, float* spare, int dim) {
    const int length = spread_length(dim), half = length / 2;
    for (int stage = rotation_stages(length); stage > 0; --stage) {
        for (int first = 0; first < dim; first += length) {
            for (int i = 0; i < half; i += kLanes)
                store_pair(spare + first + 2 * i,
                           butterfly(load(values + first + i), load(values + first + half + i)));
        }
        float* const result = spare;
        spare = values;
        values = result;
    }
    return values;
}

INLINE Words level_pair(Floats low, Floats high, float factor) {
    return (levels_of(low, factor) & 0xffff) | levels_of(high, factor) << 16;
}
INLINE float reciprocal_of(float step) { return step > 1e-36f ? 1 / step : 0; }

inline void write_level_pairs(const float* values, int dim, float step, uint8_t* units) {
    const float factor = reciprocal_of(step);
    for (int first = 0; first < dim; first += 32, units += kLine) {
        for (int i = 0; i < 16; i += kLanes)
            store(units + i * 4, level_pair(load(values + first + i), load(values + first + 16 + i), factor));
    }
}

// A query's units are followed by its step.
inline void store_int16_query(float* query, float* spare, int dim, uint8_t* units) {
    const float* const values = spread(query, spare, dim);
    const float step = peak_of(values, dim) / float(smaller(32767, (1 << 24) / dim - 1));  // no sum overflows
    write_level_pairs(values, dim, step, units);
    store(units + dim * 2, step / float(spread_length(dim)));
}

// Returns the step, which is rounded up to a bfloat16 so that no level passes 127.
inline float store_step(const float* values, int dim, uint8_t* line, int slot) {
    const float exact = peak_of(values, dim) / 127;
    const uint32_t bits = smaller<uint32_t>(load<uint32_t>(&exact) + 0xffff, 0x7f800000) & 0xffff0000;
    store(line + slot % kChunkUnits * 4 + slot / kChunkUnits * 2, uint16_t(bits >> 16));
    return load<float>(&bits);
}

// The steps of the tokens from `first` on, and of those 16 later.
INLINE Pair load_steps(const uint8_t* line, int first) {
    const Words both = load<Words>(line + first * 4);
    return {Floats(both << 16), Floats(both & 0xffff0000)};
}

inline void store_int8_key(float* key, float* spare, int dim, uint8_t* page, int slot, uint8_t* units) {
    const float* const values = spread(key, spare, dim);
    write_level_pairs(values, dim, store_step(values, dim, page, slot), units);
    for (int row = 0; row < dim / 4; ++row) {
        const uint32_t even = load<uint32_t>(units + row * 8), odd = load<uint32_t>(units + row * 8 + 4);
        store(page + kLine + row * kPanelRow + slot * 4, (even & 0x00ff00ff) | (odd & 0x00ff00ff) << 8);
    }
}

inline void store_int8_value(float* value, float* spare, int dim, uint8_t* half_page, int slot) {
    const float* const values = spread(value, spare, dim);
    const float factor = reciprocal_of(store_step(values, dim, half_page, slot));
    const int shift = slot / kChunkUnits * 16 + slot % 2 * 8;
    uint8_t* const row = half_page + value_row(KvFormat::int8, slot);
    for (int i = 0; i < dim; i += kLanes) {
        uint8_t* const word = row + i / kPanel * value_panel_bytes(KvFormat::int8) + i % kPanel * 4;
        const Words level = levels_of(load(values + i), factor) & 0xff;
        store(word, (load<Words>(word) & ~(0xffu << shift)) | level << shift);
    }
}

}  // namespace
}  // namespace tokenloom
