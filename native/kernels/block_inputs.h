// From float rows to the 8-bit inputs of block-scaled weights. Nothing is rotated.
#pragma once

namespace tokenloom {
namespace {

// Fills in the levels of a block whose inputs are `step` * (level + shift), and returns the shift. It is a
// whole number, so that zero stays exact. Two steps to spare keep the levels within 127.
INLINE float shifted_levels(const float* values, int32_t* levels, float& step) {
    int32_t most = 0;  // as in `peak_of`
    uint32_t least = 0x80000000;
    for (int i = 0; i < kBlock; ++i) {
        const uint32_t bits = load<uint32_t>(values + i);
        most = int32_t(bits) > most ? int32_t(bits) : most;
        least = bits > least ? bits : least;
    }
    const float high = load<float>(&most), low = load<float>(&least);
    step = high / 253 - low / 253;
    const float factor = step > 1e-32f ? 1 / step : 0;
    const float rounded = (high / 2 + low / 2) * factor + kRounder;
    for (int i = 0; i < kBlock; i += kLanes)
        store(levels + i, Words(load(values + i) * factor + kRounder) - Words(splat(rounded)));
    return rounded - kRounder;
}

template <class Dot, Scheme S, bool Shifted>
NOINLINE void write_stretch(const float* values, int centre, InputStretch<S>& stretch) {
    static_assert(sizeof stretch == input_stretch_bytes(S));
    static_assert(!Shifted || (S.span == kBlock && !S.nested));
    constexpr int kScaled = S.nested ? kStretch : S.span;
    int32_t levels[kStretch];
    for (int first = 0; first < kStretch; first += kScaled) {
        if constexpr (Shifted) {
            float& step = stretch.scales[first / kBlock];
            const float shift = shifted_levels(values + first, levels + first, step);
            stretch.sums[first / kBlock] = shift * step;
            continue;
        }
        const float peak = peak_of(values + first, kScaled), factor = peak > 1e-30f ? 127 / peak : 0;
        stretch.scales[first / kScaled] = peak / 127;
        for (int i = first; i < first + kScaled; i += kLanes)
            store(levels + i, levels_of(load(values + i), factor));
    }
    for (int i = 0; i < kStretch; ++i) stretch.codes[i] = int8_t(levels[i]);
    for (int span = 0; span < kStretch / S.span; ++span) {
        uint32_t both = 0;  // the sums of the units' first two bytes and, 16 bits up, of their last two
        Words lanes{};
        UNROLL for (int i = 0; i < S.span; i += kLanes) lanes += load<Words>(levels + span * S.span + i)
                                                                 << Words((lane_numbers() + i) & 2) * 8;
        for (int lane = 0; lane < kLanes; ++lane) both += lanes[lane];
        const int low = int16_t(both), high = int16_t((both - uint32_t(low)) >> 16);
        stretch.starts[span] = Dot::start(-(centre + Dot::kBias) * low, -(centre + Dot::kBias) * high);
        if (!Shifted) stretch.sums[span] = float(low + high) * stretch.scales[S.nested ? 0 : span];
    }
}

NOINLINE void gather_stretch(const float* values, const int32_t* order, int first, int count,
                             float* stretch) {
    if (!order) std::memcpy(stretch, values + first, size_t(count) * 4);
    for (int i = 0; order && i < count; ++i) stretch[i] = values[order[first + i]];
    std::memset(stretch + count, 0, size_t(kStretch - count) * 4);
}

// `order`, if it is not null, has the input that belongs in each place.
void prepare_blocks(const Preparation& how, Format format, const int32_t* order, const float* row,
                    const Activations& into, int index, uint8_t* bf16_copy, uint8_t* scratch) {
    const float* values = scaled_row(how, row, scratch);
    if (bf16_copy) write_bf16(values, padded(how.width), bf16_copy);
    with_block_format(format, [&]<Format F>() {
        constexpr BlockShape kShape = block_shape(F);
        using Stretch = InputStretch<kShape.scheme>;
        uint8_t* line = into.lines + index * sizeof(Stretch);
        for (int first = 0; first < how.width; first += kStretch, line += into.stride) {
            const int count = smaller(kStretch, how.width - first);
            const bool in_place = !order && count == kStretch;
            float gathered[kStretch];
            if (!in_place) gather_stretch(values, order, first, count, gathered);
            write_stretch<BlockDotFor<arithmetic_of(F)>, kShape.scheme, shifts_inputs(F)>(
                in_place ? values + first : gathered, kShape.centre, *reinterpret_cast<Stretch*>(line));
        }
    });
}

}  // namespace
}  // namespace tokenloom
