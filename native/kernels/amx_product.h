// Integer products of many rows with AMX. The sums are exact, so they equal those of the vector kernels.
// The including file has defined the instructions, so that a test can put a model in their place, and
// `kVectorKernels`, which take everything else.
//
// While tiles are in use, vectors have one multiplier instead of two, and turning sums into floats takes
// longer than making them. So there are as few sums as a format allows, and the two kinds of work alternate.
#pragma once

#include "matrix_tiles.h"

namespace tokenloom {
namespace {

constexpr int kTileRows = 16, kTileOutputs = 16;
using RowTile = RowTileOf<kTileRows>;
// With fewer, the vector kernels were faster on Sapphire Rapids.
constexpr int kLeastRows = 12, kLeastSpanRows = 32;

// Tiles 0 to 3 hold sums, the next `input_tiles` inputs, and the rest weights. A row of weights is one unit
// of 16 outputs, which is how a panel already lies.
struct ConfiguredTiles {
    ConfiguredTiles(int rows, int input_tiles, int input_bytes) {
        struct alignas(kLine) {
            uint8_t palette = 1, start_row = 0, reserved[14] = {};
            uint16_t row_bytes[16] = {};
            uint8_t rows[16] = {};
        } config;
        for (int tile = 0; tile < 8; ++tile) {
            const bool has_weights = tile >= 4 + input_tiles;
            config.row_bytes[tile] = uint16_t(tile < 4 || has_weights ? kLine : input_bytes);
            config.rows[tile] = uint8_t(has_weights ? input_bytes / 4 : smaller(rows, kTileRows));
        }
        configure_tiles(&config);
    }
    ~ConfiguredTiles() { release_tiles(); }  // or every context switch would save them
};

INLINE void zero_sums() {
    zero_tile<0>();
    zero_tile<1>();
    zero_tile<2>();
    zero_tile<3>();
}

using PanelSums = uint8_t[kTileRows * kPanelRow];

template <int First>
INLINE void store_sums(PanelSums& sums) {
    store_tile<First>(sums, kPanelRow);
    store_tile<First + 1>(sums + kLine, kPanelRow);
}

template <Format F>
INLINE void expand_chunk(Reader<F>& reader, int chunk, uint8_t* __restrict units) {
    UNROLL for (int run = 0; run < kChunkRuns; ++run, units += kRunBytes) {
        reader.seek(chunk * kChunkRuns + run);
        UNROLL for (int unit = 0; unit < kRunUnits; ++unit) {
            for (int at = 0; at < kPanelRow; at += kVectorBytes)
                store(units + unit * kPanelRow + at, reader.unit(unit, at));
        }
    }
}

// int8 and int4 have one sum for each output. Two tiles of rows share each load of weights, and the first two
// expand the panel a chunk ahead of themselves.
template <Format F>
void multiply_panel_in_tiles(const Product& product, uint8_t* scratch) {
    static_assert(kChunk == kLine * kPanel, "a chunk fills a pair of weight tiles");
    const int tiles = int(ceil_div(product.rows, kTileRows));
    Prefetcher prefetch(product.ahead, product.chunks * ceil_div(tiles, 2));
    Reader<F> reader(product.panel);
    const ConfiguredTiles configured(product.rows, 2, kLine);
    alignas(kLine) PanelSums sums[2];
    const auto finish_sums = [&](RowTile tile, PanelSums& from) {
        finish_tile<Arithmetic::int8, true>(product, tile.first + tile.done, tile.end - tile.done,
                                            from + tile.done * kPanelRow);
    };
    if constexpr (needs_expanding(F)) expand_chunk(reader, 0, scratch);
    for (int index = 0; index < tiles; index += 2) {
        const bool is_pair = index + 1 < tiles;
        const RowTile upper(index, product.rows), lower(index + is_pair, product.rows);
        const uint8_t *inputs = product.input.lines,
                      *weights = needs_expanding(F) ? scratch : product.panel.chunks;
        zero_sums();
        for (int next = 1; next <= product.chunks;
             ++next, inputs += product.input.stride, weights += kChunk) {
            prefetch();
            load_tile<4>(inputs + upper.first * kLine, kLine);
            load_tile<6>(weights, kPanelRow);
            multiply_tiles<0, 4, 6, uint8_t>();
            load_tile<7>(weights + kLine, kPanelRow);
            multiply_tiles<1, 4, 7, uint8_t>();
            if (is_pair) {
                load_tile<5>(inputs + lower.first * kLine, kLine);
                multiply_tiles<2, 5, 6, uint8_t>();
                multiply_tiles<3, 5, 7, uint8_t>();
            }
            if constexpr (needs_expanding(F)) {
                if (index == 0 && next < product.chunks)
                    expand_chunk(reader, next, scratch + size_t(next) * kChunk);
            }
        }
        store_sums<0>(sums[0]);
        if (is_pair) store_sums<2>(sums[1]);
        finish_sums(upper, sums[0]);
        if (is_pair) finish_sums(lower, sums[1]);
    }
}

void multiply_in_tiles(const Product& product, uint8_t* scratch) {
    if (product.rows < kLeastRows || !is_integer(arithmetic_of(product.format)))
        kVectorKernels.multiply(product, scratch);
    else if (product.format == Format::int8) multiply_panel_in_tiles<Format::int8>(product, scratch);
    else multiply_panel_in_tiles<Format::int4>(product, scratch);
}

// In a nested scheme, a code times its span's multiplier has 16 bits. With their low and high bytes as two
// matrices, a whole stretch makes one pair of sums.
struct alignas(kLine) ScaledCodes {
    uint8_t low[kStretch * kPanel], high[kStretch * kPanel];
};

struct SplitProducts {
    Words low, high;
};

// Of each unsigned byte, less `centre`, times its lane's multiplier, which is a signed byte.
INLINE SplitProducts split_products(Words codes, Words multiplier, int centre) {
    const Halves both = Halves((multiplier & 0xffff) | multiplier << 16), excess = both * uint16_t(centre);
#ifdef __AVX512BW__
    // Shifts would share the multiplier's port, and shuffles do not.
    const auto times = [&](Words pairs) {
        return __m512i(Halves(_mm512_maddubs_epi16(__m512i(codes), __m512i(pairs))) - excess);
    };
    const Words for_even = Words(both & 0xff);
    const __m512i even = times(for_even), odd = times(for_even << 8);
    const __m512i swap = _mm512_set4_epi32(0x0e0f0c0d, 0x0a0b0809, 0x06070405, 0x02030001);
    return {Words(_mm512_mask_shuffle_epi8(even, 0xaaaaaaaaaaaaaaaa, odd, swap)),
            Words(_mm512_mask_shuffle_epi8(odd, 0x5555555555555555, even, swap))};
#else
    const Halves even = (Halves(codes) & 0xff) * both - excess, odd = (Halves(codes) >> 8) * both - excess;
    return {Words((even & 0xff) | odd << 8), Words(even >> 8 | (odd & 0xff00))};
#endif
}

template <Format F>
NOINLINE void expand_scaled(const StoredCodes<F> codes, StretchPass& pass, ScaledCodes& __restrict into) {
    constexpr BlockShape kShape = block_shape(F);
    constexpr bool kSigned = arithmetic_of(F) != Arithmetic::small_codes;
    constexpr int kSpanUnits = kShape.scheme.span / 4;
    Fetcher fetch = pass.fetch;
    const Scales& scales = *pass.scales;
    UNROLL for (int block = 0; block < kStretchBlocks; ++block) {
        fetch();
        // AMX stalls after some 300 ns without work. Short spans take that long, so it gets idle work.
        if (kSpanUnits < kBlockUnits && block % 2) multiply_tiles<3, 4, 6>();
        NO_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
            const Decoder<F> decoder{codes.stretch, lane, codes.groups};
            UNROLL for (int first = 0; first < kBlockUnits; first += kSpanUnits) {
                const Words multiplier =
                    load<Words>(scales.spans[(block * kBlockUnits + first) / kSpanUnits] + lane);
                UNROLL for (int unit = first; unit < first + kSpanUnits; ++unit) {
                    const auto [low, high] =
                        split_products(decoder.codes(block, unit) ^ (kSigned ? 0x80808080 : 0), multiplier,
                                       kSigned ? 128 : kShape.centre);
                    const size_t at = (block * kBlockUnits + unit) * kPanelRow + lane * 4;
                    store(into.low + at, low);
                    store(into.high + at, high);
                }
            }
        }
    }
    pass.fetch = fetch;
}

// A stretch's float scales, in registers where they fit.
template <Scheme S, bool HasOffsets>
struct NestedScales {
    static constexpr int kVectors = kPanel / kLanes, kSpans = HasOffsets ? kStretch / S.span : 0;
    Floats whole[kVectors], offsets[kSpans + 1][kVectors];

    INLINE explicit NestedScales(const Scales& scales) {
        for (int v = 0; v < kVectors; ++v) {
            whole[v] = load(scales.whole + v * kLanes);
            UNROLL for (int span = 0; span < kSpans; ++span) offsets[span][v] =
                load(scales.offsets[span] + v * kLanes);
        }
    }

    // Takes the float steps of `multiply_stretch` for one row, in their order.
    INLINE void add(const uint8_t* low, const uint8_t* high, const InputStretch<S>& input,
                    float* results) const {
        for (int v = 0; v < kVectors; ++v) {
            const Words total =
                load<Words>(low + v * kVectorBytes) + (load<Words>(high + v * kVectorBytes) << 8);
            Floats result =
                fused(to_floats(Ints(total)), whole[v] * input.scales[0], load(results + v * kLanes));
            UNROLL for (int span = 0; span < kSpans; ++span) result =
                fused(offsets[span][v], splat(input.sums[span]), result);
            store(results + v * kLanes, result);
        }
    }
};

// A row of one tile is added beside each of the next tile's 16 multiplications.
template <Scheme S, bool HasOffsets>
NOINLINE void multiply_nested(const ScaledCodes& weights, const InputStretch<S>* inputs, int rows,
                              StretchPass& pass, float* results) {
    const NestedScales<S, HasOffsets> scales(*pass.scales);
    Fetcher fetch = pass.fetch;
    alignas(kLine) PanelSums sums[2];
    RowTile stored(0, 0);
    int row = 0;  // of that tile
    const auto add_row = [&]() ALWAYS_INLINE {
        if (row >= stored.end) return;
        const int at = row * kPanelRow, index = stored.first + row++;
        scales.add(sums[0] + at, sums[1] + at, inputs[index], results + index * kPanel);
    };
    for (int index = 0; index * kTileRows < rows; ++index) {
        const RowTile tile(index, rows);
        const auto* codes = reinterpret_cast<const uint8_t*>(inputs + tile.first);
        zero_sums();
        NO_UNROLL for (int at = 0; at < kStretch * kPanel; at += kLine * kPanel, codes += kLine) {
            load_tile<4>(codes, sizeof *inputs);
            load_tile<6>(weights.low + at, kPanelRow);
            multiply_tiles<0, 4, 6, uint8_t>();
            add_row();
            load_tile<7>(weights.low + at + kLine, kPanelRow);
            multiply_tiles<1, 4, 7, uint8_t>();
            add_row();
            load_tile<5>(weights.high + at, kPanelRow);
            multiply_tiles<2, 4, 5>();
            add_row();
            load_tile<6>(weights.high + at + kLine, kPanelRow);
            multiply_tiles<3, 4, 6>();
            add_row();
            fetch();
            fetch();
        }
        store_sums<0>(sums[0]);
        store_sums<2>(sums[1]);
        stored = tile;
        row = tile.done;
    }
    while (row < stored.end) add_row();
    pass.fetch = fetch;
}

INLINE void store_in_order(Words even, Words odd, uint8_t* rows, int at) {
    store(rows + at, even);
    store(rows + kPanelRow + at, odd);
}

// Other schemes need each span's sums. A piece is a tile of rows by half of the panel, so that its results
// fit the registers. Each span's sums make way for the next piece's as soon as they are read.
template <Scheme S>
NOINLINE void multiply_spans(const uint8_t* units, const InputStretch<S>* inputs, int rows, StretchPass& pass,
                             float* results) {
    constexpr int kVectors = kTileOutputs / kLanes;
    const int pieces = 2 * int(ceil_div(rows, kTileRows)), spans = pass.blocks * kBlock / S.span;
    const Scales& scales = *pass.scales;
    alignas(kLine) uint8_t sums[kStretch / S.span][kTileRows * kLine];
    const auto multiply = [&]<int Turn>(int piece, int span) ALWAYS_INLINE {
        const auto* const codes = reinterpret_cast<const uint8_t*>(inputs + RowTile(piece / 2, rows).first);
        zero_tile<Turn>();
        load_tile<4 + Turn>(codes + span * S.span, sizeof *inputs);
        load_tile<6 + Turn>(units + span * S.span * kPanel + piece % 2 * kLine, kPanelRow);
        multiply_tiles<Turn, 4 + Turn, 6 + Turn>();
    };
    for (int span = 0; span < spans; ++span) {
        multiply.template operator()<0>(0, span);
        store_tile<0>(sums[span], kLine);
    }
    for (int piece = 0; piece < pieces; ++piece) {
        const RowTile tile(piece / 2, rows);
        const InputStretch<S>* const own = inputs + tile.first;
        const int lane = piece % 2 * kTileOutputs;
        float* const into = results + tile.first * kPanel + lane;
        const bool has_next = piece + 1 < pieces;
        Floats values[kTileRows][kVectors];
        const auto each = [&](const auto& work) ALWAYS_INLINE {
            UNROLL for (int row = 0; row < kTileRows; ++row) {
                for (int v = 0; v < kVectors; ++v) work(values[row][v], row, v * kLanes);
            }
        };
        each([&](Floats& value, int row, int column)
                 ALWAYS_INLINE { value = load(into + row * kPanel + column); });
        const auto add_span = [&]<int Turn>(int span) ALWAYS_INLINE {
            if (has_next) multiply.template operator()<Turn>(piece + 1, span);
            each([&](Floats& value, int row, int column) ALWAYS_INLINE {
                value = fused(to_floats(load<Ints>(sums[span] + row * kLine + column * 4)),
                              load(scales.spans[span] + lane + column) * own[row].scales[span], value);
            });
            if (has_next) store_tile<Turn>(sums[span], kLine);
        };
        NO_UNROLL for (int span = 0; span < spans; span += 2) {
            if (span % (2 * kBlock / S.span) == 0) pass.fetch();
            add_span.template operator()<0>(span);
            if (span + 1 < spans) add_span.template operator()<1>(span + 1);
        }
        const int offset_spans = pass.has_offsets ? spans : 0;
        NO_UNROLL for (int span = 0; span < offset_spans; ++span) {
            each([&](Floats& value, int row, int column) ALWAYS_INLINE {
                value = fused(load(scales.offsets[span] + lane + column), splat(own[row].sums[span]), value);
            });
        }
        each([&](Floats& value, int row, int column) ALWAYS_INLINE {
            if (row >= tile.done) store(into + row * kPanel + column, value);
        });
    }
}

void multiply_blocks_in_tiles(const Product& product) {
    if (product.rows < (block_shape(product.format).scheme.nested ? kLeastRows : kLeastSpanRows))
        return kVectorKernels.multiply_blocks(product);
    for_each_pass(product, [&]<Format F>(int first_row, int rows) {
        constexpr Scheme S = block_shape(F).scheme;
        const ConfiguredTiles configured(rows, S.nested ? 1 : 2, S.nested ? kLine : S.span);
        const auto multiply = [&](auto codes, auto inputs, StretchPass& pass, uint8_t* units,
                                  float* results) {
            if constexpr (S.nested) {
                ScaledCodes scaled;
                expand_scaled(codes, pass, scaled);
                multiply_nested<S, kHasOffsets<F>>(scaled, inputs, rows, pass, results);
            } else {
                expand_centred<store_in_order>(codes, pass, units);
                multiply_spans<S>(units, inputs, rows, pass, results);
            }
        };
        for_each_stretch<F>(product, first_row, rows, 1 + ceil_div(rows, kTileRows), multiply);
    });
}

constexpr auto with_tiles = with_products<multiply_in_tiles, multiply_blocks_in_tiles>;

}  // namespace
}  // namespace tokenloom
