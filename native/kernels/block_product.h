// Rows times one panel of block-scaled weights, a stretch at a time.
//
// Each output is one float sum. In the order of the reduction it takes, by a fused multiply-add each, a
// stretch's exact integer products times their two scales, and then each span's offset times the sum of its
// inputs. Decoding is exact, so it is all one whether a stretch is decoded for one row or for many.
#pragma once

namespace tokenloom {
namespace {

constexpr int kMostSpans = kStretch / 16;

// A stretch's scales, decoded.
struct alignas(kLine) Scales {
    uint32_t spans[kMostSpans][kPanel];  // floats, or a nested scheme's multipliers as its Dot takes them
    float offsets[kMostSpans]
                 [kPanel];  // what a code at the centre means; for shifted inputs, the weights' sum
    float whole[kPanel];    // nested
};

template <Format F>
constexpr bool kHasOffsets = kHasZero<F> || kHasMinimum<F>;

template <Format F>
NOINLINE void decode_scales(const uint8_t* __restrict stretch, Groups groups, int blocks,
                            Scales* __restrict scales) {
    constexpr BlockShape kShape = block_shape(F);
    constexpr int kSpans = kBlock / kShape.scheme.span;
    NO_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
        const Decoder<F> decoder{stretch, lane, groups};
        if constexpr (kShape.scheme.nested) {
            store(scales->whole + lane, decoder.scale());
            UNROLL for (int span = 0; span < kStretchBlocks * kSpans; ++span) {
                store(scales->spans[span] + lane,
                      BlockDotFor<arithmetic_of(F)>::multiplier(decoder.multiplier(span)));
                if constexpr (kHasMinimum<F>) store(scales->offsets[span] + lane, decoder.minimum(span));
            }
        } else {
            NO_UNROLL for (int span = 0; span < blocks * kSpans; ++span) {
                const Floats scale = decoder.scale(span);
                store(scales->spans[span] + lane, scale);
                if constexpr (kHasZero<F>) {
                    Floats offset = scale * (float(kShape.centre) - decoder.zero(span));
                    if constexpr (kHasMinimum<F>) offset += decoder.minimum(span);
                    store(scales->offsets[span] + lane, offset);
                }
            }
        }
    }
}

// The two sources of a stretch's codes: the panel itself, and a copy with a byte for each code.
template <Format F>
struct StoredCodes {
    const uint8_t* stretch;
    Groups groups;

    INLINE Words operator()(int block, int unit, int lane) const {
        return BlockDotFor<arithmetic_of(F)>::ready(Decoder<F>{stretch, lane, groups}.codes(block, unit));
    }
};

struct ExpandedCodes {
    const uint8_t* units;

    INLINE Words operator()(size_t block, int unit, size_t lane) const {
        return load<Words>(units + (block * kBlockUnits + unit) * kPanelRow + lane * 4);
    }
};

// On Zen 5, fetching into the first-level cache is up to a tenth faster. Other CPUs keep the second, which
// can wait for more lines at once.
INLINE bool fetches_into_first_level() {
#if defined(__x86_64__)
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

// Fetches `step` more bytes of the weights for each block that is expanded or multiplied, so that memory
// never idles.
struct Fetcher {
    const uint8_t* next;
    size_t step;

    INLINE void operator()() {
        if (fetches_into_first_level())
            for (size_t at = 0; at < step; at += kLine) __builtin_prefetch(next + at);
        else
            for (size_t at = 0; at < step; at += kLine) __builtin_prefetch(next + at, 0, 2);
        next += step;
    }
};

template <Format F>
NOINLINE void expand_codes(const StoredCodes<F> codes, int blocks, uint8_t* __restrict units,
                           Fetcher& shared) {
    Fetcher fetch = shared;
    NO_UNROLL for (int block = 0; block < blocks; ++block, units += kBlockUnits * kPanelRow) {
        fetch();
        NO_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
            UNROLL for (int unit = 0; unit < kBlockUnits; ++unit)
                store(units + unit * kPanelRow + lane * 4, codes(block, unit, lane));
        }
    }
    shared = fetch;
}

template <Format F>
NOINLINE void sum_weights(const StoredCodes<F> codes, int blocks, Scales* __restrict scales,
                          Fetcher& shared) {
    static_assert(!kHasOffsets<F>, "the offsets are taken");
    using Dot = BlockDotFor<arithmetic_of(F)>;
    Fetcher fetch = shared;
    NO_UNROLL for (int block = 0; block < blocks; ++block) {
        fetch();
        for (int lane = 0; lane < kPanel; lane += kLanes) {
            typename Dot::Sum sum{};
            UNROLL for (int unit = 0; unit < kBlockUnits; ++unit) sum =
                Dot::add(sum, Dot::weight(codes(block, unit, lane), 0), Words{} + kEachByte);
            store(scales->offsets[block] + lane,
                  to_floats(Dot::total(sum) - Dot::kBias * kBlock) * load(scales->spans[block] + lane));
        }
    }
    shared = fetch;
}

// What the tiles of a stretch share.
struct StretchPass {
    const Scales* scales;
    int blocks;
    bool has_offsets;
    Fetcher fetch;
};

// One span of Rows rows and Vectors vectors of outputs, from `lane` on.
template <class Dot, Scheme S, int Rows, int Vectors>
INLINE void multiply_span(typename Dot::Sum (&sums)[Rows][Vectors], const auto& codes,
                          const InputStretch<S>* inputs, size_t block, int part, int lane) {
    using Sum = typename Dot::Sum;
    constexpr int kUnits = S.span / 4;
    UNROLL for (int unit = part * kUnits; unit < (part + 1) * kUnits; ++unit) {
        decltype(Dot::weight(Words{}, 0)) weights[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) weights[v] =
            Dot::weight(codes(block, unit, lane + v * kLanes), 0);
        UNROLL for (int row = 0; row < Rows; ++row) {
            const Words input = Dot::input(inputs[row].codes + block * kBlock + unit * 4);
            UNROLL for (int v = 0; v < Vectors; ++v) {
                Sum sum{};
                if (unit > part * kUnits) sum = sums[row][v];
                else if (S.centred || Dot::kBias)
                    sum = Sum(Dot::input(inputs[row].starts + block * (kBlock / S.span) + part));
                sums[row][v] = Dot::add(sum, weights[v], input);
                if constexpr (kLanes > 1 && kLanes < 16) hide(sums[row][v]);  // as in `add_in_order`
            }
        }
    }
}

// Adds a stretch onto Rows rows of kPanel floats. The registers hold one span's sums; the rest is in memory.
template <class Dot, Scheme S, int Rows, class Codes>
NOINLINE void multiply_stretch(const Codes codes, const InputStretch<S>* inputs, StretchPass& pass,
                               float* results) {
    constexpr int kVectors = tile_vectors(Rows), kParts = kBlock / S.span;
    const Scales& scales = *pass.scales;
    const size_t blocks = S.nested ? kStretchBlocks : pass.blocks;
    Fetcher fetch = pass.fetch;
    NO_UNROLL for (int lane = 0; lane < kPanel; lane += kVectors * kLanes) {
        const auto result = [&](int row, int v) { return results + lane + (row * kPanel + v * kLanes); };
        Ints total_memory[Rows][kVectors], (*totals)[kVectors] = total_memory;
        if constexpr (S.nested) {
            if constexpr (Rows > 1)
                asm volatile("" : "+r"(totals));  // left alone, GCC spills the sums instead
            UNROLL for (int row = 0; row < Rows; ++row) {
                UNROLL for (int v = 0; v < kVectors; ++v) totals[row][v] = Ints{};
            }
        }
        NO_UNROLL for (size_t block = 0; block < blocks; ++block) {
            fetch();
            UNROLL for (int part = 0; part < kParts; ++part) {
                typename Dot::Sum sums[Rows][kVectors];
                multiply_span<Dot>(sums, codes, inputs, block, part, lane);
                const size_t span = block * kParts + part;
                Words weights[kVectors];
                UNROLL for (int v = 0; v < kVectors; ++v) weights[v] =
                    load<Words>(scales.spans[span] + lane + v * kLanes);
                UNROLL for (int row = 0; row < Rows; ++row) {
                    const Floats input = splat(inputs[row].scales[S.nested ? 0 : span]);
                    UNROLL for (int v = 0; v < kVectors; ++v) {
                        if constexpr (S.nested) totals[row][v] += Dot::total(sums[row][v], weights[v]);
                        else
                            store(result(row, v), fused(to_floats(Dot::total(sums[row][v])),
                                                        Floats(weights[v]) * input, load(result(row, v))));
                    }
                }
            }
        }
        if (!S.nested && !pass.has_offsets) continue;

        Floats sums[Rows][kVectors];
        UNROLL for (int row = 0; row < Rows; ++row) {
            UNROLL for (int v = 0; v < kVectors; ++v) {
                sums[row][v] = load(result(row, v));
                if constexpr (S.nested)
                    sums[row][v] =
                        fused(to_floats(totals[row][v]),
                              load(scales.whole + lane + v * kLanes) * inputs[row].scales[0], sums[row][v]);
            }
        }
        const size_t offset_spans = pass.has_offsets ? blocks * kParts : 0;
        NO_UNROLL for (size_t span = 0; span < offset_spans; ++span) {
            UNROLL for (int row = 0; row < Rows; ++row) {
                UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] =
                    fused(load(scales.offsets[span] + lane + v * kLanes), splat(inputs[row].sums[span]),
                          sums[row][v]);
            }
        }
        UNROLL for (int row = 0; row < Rows; ++row) {
            UNROLL for (int v = 0; v < kVectors; ++v) store(result(row, v), sums[row][v]);
        }
    }
    pass.fetch = fetch;
}

template <class Dot, Scheme S>
NOINLINE void multiply_expanded(const uint8_t* units, const InputStretch<S>* inputs, int rows,
                                StretchPass& pass, float* results) {
    Tiling<Dot>(rows).for_each([&]<int Rows>(int first) {
        if constexpr (Rows > 1)
            multiply_stretch<Dot, S, Rows>(ExpandedCodes{units}, inputs + first, pass,
                                           results + first * kPanel);
    });
}

constexpr int kMostBlockRows = 192;  // that share one decoding of the panel
// On Zen 3, decoding in registers was a tenth to a third faster than expanding for 2 to 4 rows. Each more
// height costs a loop for every format. On Zen 5, Q4_K gained a fifth up to 8 rows, and Q6_K nothing.
constexpr int most_direct_rows(Format format) {
    return kLanes == 16 && format == Format::q4_k ? 8 : kLanes > 1 ? 4 : 1;
}
// From the end of the stretch in hand, whose scales are read first, wherever they lie.
constexpr size_t kFetchDistance = 4 << 10;

// Decodes each stretch's scales, calls multiply(codes, inputs, pass, room for expanded codes, results), and
// finishes the rows. Each call goes over the blocks `walks` times, fetching as it does.
template <Format F>
INLINE void for_each_stretch(const Product& product, int first_row, int rows, size_t walks,
                             const auto& multiply) {
    constexpr Scheme S = block_shape(F).scheme;
    const Panel& panel = product.panel;
    const size_t stretch_bytes = block_panel_bytes(F, panel.groups, kStretch),
                 panel_bytes = block_panel_bytes(F, panel.groups, panel.width);
    const uint8_t* const following = product.ahead.bytes ? product.ahead.regions[0] : panel.chunks;
    const size_t fetch_step = ceil_div(stretch_bytes, (walks + shifts_inputs(F)) * kStretchBlocks);

    alignas(kLine) float results[kMostBlockRows * kPanel];
    alignas(kLine) uint8_t units[kStretch * kPanel];
    Scales scales;
    std::memset(results, 0, size_t(rows) * kPanelRow);
    for (int index = 0; index < product.chunks; ++index) {
        const StoredCodes<F> codes{panel.chunks + index * stretch_bytes, panel.groups};
        const auto* const inputs =
            reinterpret_cast<const InputStretch<S>*>(product.input.lines + index * product.input.stride) +
            first_row;
        const size_t ahead = (index + 1) * stretch_bytes + kFetchDistance;
        StretchPass pass{
            &scales,
            smaller(kStretchBlocks, int(ceil_div(panel.width, kBlock)) - index * kStretchBlocks),
            kHasOffsets<F> || shifts_inputs(F),
            {ahead < panel_bytes ? panel.chunks + ahead : following + (ahead - panel_bytes), fetch_step}};
        decode_scales<F>(codes.stretch, panel.groups, pass.blocks, &scales);
        if constexpr (shifts_inputs(F)) sum_weights(codes, pass.blocks, &scales, pass.fetch);
        multiply(codes, inputs, pass, units, results);
    }
    finish(product, first_row, rows, results);
}

// Calls work.template operator()<format>(first_row, rows) for up to kMostBlockRows at a time.
INLINE void for_each_pass(const Product& product, const auto& work) {
    const int passes = int(ceil_div(product.rows, kMostBlockRows));
    for (int pass = 0; pass < passes; ++pass) {
        const int first = product.rows * pass / passes, end = product.rows * (pass + 1) / passes;
        with_block_format(product.format,
                          [&]<Format F>() { work.template operator()<F>(first, end - first); });
    }
}

// A few rows decode the codes as they multiply them. More rows expand each stretch first, and share it.
template <Format F>
NOINLINE void multiply_block_rows(const Product& product, int first_row, int rows) {
    using Dot = BlockDotFor<arithmetic_of(F)>;
    constexpr int kMostDirectRows = most_direct_rows(F);
    static_assert(Dot::kRows >= kMostDirectRows && Dot::kRows > 2, "tiles would have other heights");
    const auto multiply = [&](auto codes, auto inputs, StretchPass& pass, uint8_t* units, float* results) {
        if (rows <= kMostDirectRows) {
            Tiling<Dot>(rows).for_each([&]<int Rows>(int) {
                if constexpr (Rows <= kMostDirectRows)
                    multiply_stretch<Dot, block_shape(F).scheme, Rows>(codes, inputs, pass, results);
            });
        } else {
            expand_codes(codes, pass.blocks, units, pass.fetch);
            multiply_expanded<Dot>(units, inputs, rows, pass, results);
        }
    };
    for_each_stretch<F>(product, first_row, rows, Tiling<Dot>(rows).sweeps() + (rows > kMostDirectRows),
                        multiply);
}

}  // namespace
}  // namespace tokenloom
