// The narrow weight formats: how a chunk of each is compressed, and expanded again.
// All of it works within a lane, so the stored bytes do not depend on the vector width.
#pragma once

namespace tokenloom {
namespace {

INLINE Words rotate_left(Words x, int bits) { return x << bits | x >> (32 - bits); }
INLINE Words weave(Words high, Words low) { return (high & 0xff00ff00) | (low & 0x00ff00ff); }

// bf12 keeps four units in three words: two of low bytes, and one with two sets of codes. A code is the
// sign, in bit 7, and three bits that count up from the panel's lowest upper exponent.
constexpr uint32_t kCodeBits = 0x87878787;

INLINE void expand_bf12(const uint8_t* stored, int top_exponent, uint8_t* chunk) {
    const uint32_t lowest = uint32_t(top_exponent - 7) * 0x01010101;
    for (int group = 0; group < kChunkUnits / 4; ++group, stored += 3 * kPanelRow, chunk += 4 * kPanelRow) {
        UNROLL for (int at = 0; at < kPanelRow; at += kVectorBytes) {
            const Words codes = load<Words>(stored + at);
            UNROLL for (int pair = 0; pair < 2; ++pair) {
                const Words high = ((pair ? rotate_left(codes, 4) : codes) & kCodeBits) + lowest;
                const Words low = load<Words>(stored + (1 + pair) * kPanelRow + at);
                store(chunk + 2 * pair * kPanelRow + at, weave(high, low));
                store(chunk + (2 * pair + 1) * kPanelRow + at, Halves(high) << 8 | Halves(low) >> 8);
            }
        }
    }
}

INLINE const Patch* apply_patches(const Patch* patch, int chunk_index, uint8_t* chunk) {
    for (; (*patch >> 8) / (kChunk / 2) == uint32_t(chunk_index); ++patch)
        chunk[(*patch >> 8) % (kChunk / 2) * 2 + 1] = uint8_t(*patch);
    return patch;
}

inline void compress_bf12(uint8_t* panel, int chunks, PackedPanel& packed) {
    const size_t bytes = size_t(chunks) * kChunk;
    Halves tops = Halves{} + 7;
    for (size_t at = 0; at < bytes; at += kVectorBytes) {
        const Halves exponents = load<Halves>(panel + at) >> 8 & 0x7f;
        tops = exponents > tops ? exponents : tops;
    }
    int top = 0;
    for (int lane = 0; lane < 2 * kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
    const uint16_t lowest = uint16_t(top - 7);
    packed.top_exponent = top;

    for (size_t at = 0; at < bytes; at += kVectorBytes) {
        if (!any(Ints((load<Halves>(panel + at) >> 8 & 0x7f) < lowest))) continue;
        for (size_t high = at + 1; high < at + kVectorBytes; high += 2) {
            if ((panel[high] & 0x7f) >= lowest) continue;
            packed.patches[packed.patch_count++] = make_patch(uint32_t(high / 2), panel[high]);
            panel[high] = uint8_t(lowest);
        }
    }

    uint8_t* stored = packed.chunks;
    for (const uint8_t* units = panel; units < panel + bytes;
         units += 4 * kPanelRow, stored += 3 * kPanelRow) {
        for (int at = 0; at < kPanelRow; at += kVectorBytes) {
            Words codes[2];
            for (int pair = 0; pair < 2; ++pair) {
                const Words even = load<Words>(units + 2 * pair * kPanelRow + at);
                const Words odd = load<Words>(units + (2 * pair + 1) * kPanelRow + at);
                codes[pair] = weave(even, odd >> 8) - lowest * 0x01010101u;
                store(stored + (1 + pair) * kPanelRow + at, weave(odd << 8, even));
            }
            store(stored + at, codes[0] | rotate_left(codes[1], 28));
        }
    }
}

// int4 keeps two units in a word, as low and high nibbles. Four units are a block with one step from 1
// to 16, and level n means n * step - floor(7.5 * step). That is a whole int8, so the product needs no
// float work inside its loop. A line of steps leads the chunk: word i serves outputs i and i + 16.
constexpr int step_shift(int byte_in_row, int block) { return byte_in_row / kLine * 16 + block * 4; }

INLINE void expand_int4(const uint8_t* stored, uint8_t* chunk) {
    UNROLL for (int block = 0; block < 4; ++block) {
        UNROLL for (int at = 0; at < kPanelRow; at += kVectorBytes) {
            const Words code = load<Words>(stored + at % kLine) >> step_shift(at, block) & 15;
            const Halves step = Halves(code | code << 16) + 1;
            const Halves offset = (128 - (step * 15 >> 1)) * 0x101;
            UNROLL for (int pair = 2 * block; pair < 2 * block + 2; ++pair) {
                const Halves levels = load<Halves>(stored + kLine + pair * kPanelRow + at);
                store(chunk + 2 * pair * kPanelRow + at, (levels & 0x0f0f) * step + offset);
                store(chunk + (2 * pair + 1) * kPanelRow + at, (levels >> 4 & 0x0f0f) * step + offset);
            }
        }
    }
}

INLINE Floats level_of(Floats byte, Floats offset, Floats reciprocal) {
    return minimum(maximum((byte - offset) * reciprocal, Floats{}), splat(15)) + kRounder - kRounder;
}

// Tries every step on each block of an int8 chunk and keeps the one with the least squared error.
inline void compress_int4(const uint8_t* chunk, uint8_t* stored) {
    std::memset(stored, 0, kLine);
    for (int block = 0; block < 4; ++block) {
        for (int at = 0; at < kPanelRow; at += kVectorBytes) {
            Floats bytes[16];
            UNROLL for (int i = 0; i < 16; ++i) {
                bytes[i] = to_floats(
                    Ints(load<Words>(chunk + (4 * block + i / 4) * kPanelRow + at) >> (i % 4 * 8) & 0xff));
            }
            Floats least = splat(kInfinity);
            Ints best{};
            for (int step = 1; step <= 16; ++step) {
                const Floats offset = splat(float(128 - step * 15 / 2));
                Floats error{};
                UNROLL for (const Floats byte : bytes) {
                    const Floats miss =
                        level_of(byte, offset, splat(1.0f / float(step))) * float(step) + (offset - byte);
                    error += miss * miss;
                }
                best = error < least ? Ints{} + step : best;
                least = minimum(error, least);
            }
            const Floats offset = to_floats(128 - (best * 15 >> 1)), reciprocal = 1.0f / to_floats(best);
            Words pairs[2] = {};
            UNROLL for (int i = 0; i < 16; ++i) {
                pairs[i / 8] |= Words(__builtin_convertvector(level_of(bytes[i], offset, reciprocal), Ints))
                                << (i % 4 * 8 + i / 4 % 2 * 4);
            }
            for (int pair = 0; pair < 2; ++pair)
                store(stored + kLine + (2 * block + pair) * kPanelRow + at, pairs[pair]);
            store(stored + at % kLine, load<Words>(stored + at % kLine) | Words(best - 1)
                                                                              << step_shift(at, block));
        }
    }
}

constexpr bool needs_expanding(Format format) { return stored_chunk_bytes(format) != kChunk; }

// Hands out a panel's chunks, in order, in the form that the multiplier takes.
template <Format F>
struct ChunkReader {
    const uint8_t* stored;
    const Patch* patch;
    int top_exponent;
    uint8_t* buffer;
    size_t buffer_stride;  // kChunk to keep the expanded panel, 0 to reuse one chunk's room

    ChunkReader(const Panel& panel, uint8_t* buffer, size_t buffer_stride)
        : stored(panel.chunks),
          patch(panel.patches),
          top_exponent(panel.top_exponent),
          buffer(buffer),
          buffer_stride(buffer_stride) {}

    INLINE const uint8_t* operator()(int index) {
        const uint8_t* const from = stored + size_t(index) * stored_chunk_bytes(F);
        if constexpr (!needs_expanding(F)) return from;
        uint8_t* const chunk = buffer + index * buffer_stride;
        if constexpr (F == Format::int4) expand_int4(from, chunk);
        if constexpr (F == Format::f16) {
            for (int at = 0; at < kChunk; at += kVectorBytes) store(chunk + at, load_f16(from + at / 2));
        }
        if constexpr (F == Format::bf12) {
            expand_bf12(from, top_exponent, chunk);
            patch = apply_patches(patch, index, chunk);
        }
        return chunk;
    }
};

// Calls work.template operator()<format>().
template <class Work>
INLINE void with_format(Format format, const Work& work) {
    switch (format) {
        case Format::f32: return work.template operator()<Format::f32>();
        case Format::f16: return work.template operator()<Format::f16>();
        case Format::bf16: return work.template operator()<Format::bf16>();
        case Format::bf12: return work.template operator()<Format::bf12>();
        case Format::int8: return work.template operator()<Format::int8>();
        case Format::int4: return work.template operator()<Format::int4>();
    }
}

}  // namespace
}  // namespace tokenloom
