// The weight formats: how the narrow ones are compressed, and how each is read back into registers.
// All of it works within a lane, so the stored bytes do not depend on the vector width.
//
// A reader walks a panel in runs of kRunUnits rows. `seek(run)` moves on to the next, and
// `unit(index, at)` gives the vector that lies `at` bytes into one of its rows.
#pragma once

namespace tokenloom {
namespace {

constexpr int kRunUnits = 8, kRunBytes = kRunUnits * kPanelRow, kChunkRuns = kChunkUnits / kRunUnits;

INLINE Words rotate_left(Words x, int bits) { return x << bits | x >> (32 - bits); }
INLINE Words weave(Words high, Words low) { return (high & 0xff00ff00) | (low & 0x00ff00ff); }

template <Format F>
struct Reader {
    const uint8_t *first, *stored = nullptr;

    explicit Reader(const Panel& panel) : first(panel.chunks) {}
    INLINE void seek(size_t run) { stored = first + run * (stored_chunk_bytes(F) / kChunkRuns); }
    INLINE Words unit(int index, int at) const {
        if constexpr (F == Format::f16) return Words(load_f16(stored + (index * kPanelRow + at) / 2));
        else return load<Words>(stored + index * kPanelRow + at);
    }
};

using PlainReader = Reader<Format::f32>;

// fp8 keeps two units in 16 bits. An E4M3 value's bits, moved into a half's, are that value over kFp8Unit,
// even if it is subnormal.
template <>
struct Reader<Format::fp8> {
    const uint8_t *first, *stored = nullptr;
    const float *first_scales, *scales = nullptr;
    int shift;

    explicit Reader(const Panel& panel)
        : first(panel.chunks), first_scales(panel.scales), shift(panel.groups.shift) {}

    INLINE void seek(size_t run) {
        stored = first + run * kRunUnits * kPanel;
        scales = first_scales + (run * kRunUnits >> shift) * kPanel;
    }

    INLINE Words unit(int index, int at) const {
        typedef uint16_t Narrow __attribute__((vector_size(kLanes * 2)));
        typedef int16_t Signed __attribute__((vector_size(kLanes * 2)));
        const Narrow pairs = load<Narrow>(stored + (index / 2 * kPanelRow + at) / 2);
        const Narrow halves = Narrow(Signed(index % 2 ? pairs : pairs << 8) >> 1) & 0xbf80;
        return Words(load_f16(&halves) * load(scales + at / 4));
    }
};

// bf12 keeps four units in three words: one with two sets of codes, then two of low bytes. A high byte is
// its code (the sign in bit 7, and three bits of exponent) plus a base. The bases come from a small table
// that holds the panel's lowest exponent everywhere but at the run's patches, so patches need no path
// of their own through the multiply loop.
template <>
struct Reader<Format::bf12> {
    static constexpr int kHighBytes = kRunBytes / 2;

    const uint8_t *first, *stored = nullptr;
    const Patch *applied, *next;
    uint8_t lowest;
    alignas(kLine) uint8_t bases[kHighBytes];

    explicit Reader(const Panel& panel)
        : first(panel.chunks),
          applied(panel.patches),
          next(panel.patches),
          lowest(uint8_t(panel.top_exponent - 7)) {
        UNROLL for (int at = 0; at < kHighBytes; at += kVectorBytes)
            store(bases + at, Words{} + lowest * 0x01010101u);
    }

    INLINE void seek(size_t run) {
        stored = first + run * (stored_chunk_bytes(Format::bf12) / kChunkRuns);
        for (; applied < next; ++applied) bases[(*applied >> 8) % kHighBytes] = lowest;
        for (; (*next >> 8) / kHighBytes == run; ++next) bases[(*next >> 8) % kHighBytes] = uint8_t(*next);
    }

    INLINE Words unit(int index, int at) const {
        const uint8_t* const group = stored + index / 4 * 3 * kPanelRow + at;
        const int pair = index / 2 % 2;
        const Words codes = load<Words>(group), low = load<Words>(group + (1 + pair) * kPanelRow);
        const Words high = ((pair ? rotate_left(codes, 4) : codes) & 0x87878787) +
                           load<Words>(bases + index / 2 * kPanelRow + at);
        return index % 2 ? Words(Halves(high) << 8 | Halves(low) >> 8) : weave(high, low);
    }
};

inline int top_exponent(const uint8_t* panel, size_t bytes) {
    Halves tops = Halves{} + 7;
    for (size_t at = 0; at < bytes; at += kVectorBytes) {
        const Halves exponents = load<Halves>(panel + at) >> 8 & 0x7f;
        tops = exponents > tops ? exponents : tops;
    }
    int top = 0;
    for (int lane = 0; lane < 2 * kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
    return top;
}

inline void compress_bf12(const uint8_t* panel, int chunks, PackedPanel& packed) {
    packed.top_exponent = top_exponent(panel, size_t(chunks) * kChunk);
    const uint32_t lowest = uint32_t(packed.top_exponent - 7), bases = lowest * 0x01010101;
    for (int pair = 0; pair < chunks * kChunkUnits / 2; ++pair) {
        uint8_t* const group = packed.chunks + size_t(pair / 2) * 3 * kPanelRow;
        for (int at = 0; at < kPanelRow; at += kVectorBytes) {
            const uint8_t* const units = panel + size_t(pair) * 2 * kPanelRow + at;
            const Words even = load<Words>(units), odd = load<Words>(units + kPanelRow);
            Words high = weave(even, odd >> 8);
            if (any(Ints(~((high | 0x80808080) - bases) & 0x80808080))) {
                uint8_t bytes[kVectorBytes];
                store(bytes, high);
                for (int i = 0; i < kVectorBytes; ++i) {
                    if ((bytes[i] & 0x7fu) >= lowest) continue;
                    packed.patches[packed.patch_count++] =
                        make_patch(uint32_t(pair * kPanelRow + at + i), bytes[i]);
                    bytes[i] = uint8_t(lowest);
                }
                high = load<Words>(bytes);
            }
            store(group + at,
                  pair % 2 ? load<Words>(group + at) | rotate_left(high - bases, 28) : high - bases);
            store(group + (1 + pair % 2) * kPanelRow + at, weave(odd << 8, even));
        }
    }
}

// int4 keeps two units in a word, as low and high nibbles. Each half of a lane, over a run, is a block of
// 16 weights with one step from 1 to 16, and level n means n * step - floor(7.5 * step). That is a whole
// int8, so the product needs no float work inside its loop. A line of steps leads the chunk, four to a half.
constexpr int step_shift(int run, int at) { return at / kLine * 8 + run * 4; }

template <>
struct Reader<Format::int4> {
    const uint8_t *first, *steps = nullptr, *stored = nullptr;
    int run_in_chunk = 0;

    explicit Reader(const Panel& panel) : first(panel.chunks) {}

    INLINE void seek(size_t run) {
        run_in_chunk = run % kChunkRuns;
        steps = first + run / kChunkRuns * stored_chunk_bytes(Format::int4);
        stored = steps + kLine + run_in_chunk * (kRunBytes / 2);
    }

    INLINE Words unit(int index, int at) const {
        const Halves step =
            (Halves(load<Words>(steps + at % kLine) >> step_shift(run_in_chunk, at)) & 15) + 1;
        const Halves offset = (128 - 8 * step + ((step + 1) >> 1)) * 0x101;
        const Halves levels = load<Halves>(stored + index / 2 * kPanelRow + at);
        return Words(((index % 2 ? levels >> 4 : levels) & 0x0f0f) * step + offset);
    }
};

INLINE Floats level_of(Floats byte, Floats offset, Floats reciprocal) {
    return minimum(maximum((byte - offset) * reciprocal, Floats{}), splat(15)) + kRounder - kRounder;
}

// Tries every step on each lane's 16 bytes and returns the one with the least squared error.
INLINE Ints best_step(const Floats (&bytes)[16]) {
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
    return best;
}

inline void compress_int4(const uint8_t* chunk, uint8_t* stored) {
    const auto set_bits = [](uint8_t* address, Words bits) { store(address, load<Words>(address) | bits); };
    std::memset(stored, 0, stored_chunk_bytes(Format::int4));
    for (int block = 0; block < 4; ++block) {
        const int run = block / 2, half_shift = block % 2 * 16;
        for (int at = 0; at < kPanelRow; at += kVectorBytes) {
            Floats bytes[16];
            UNROLL for (int i = 0; i < 16; ++i) {
                bytes[i] = to_floats(Ints(load<Words>(chunk + run * kRunBytes + i / 2 * kPanelRow + at) >>
                                              (half_shift + i % 2 * 8) &
                                          0xff));
            }
            const Ints step = best_step(bytes);
            const Floats offset = to_floats(128 - (step * 15 >> 1)), reciprocal = 1.0f / to_floats(step);
            set_bits(stored + at % kLine, Words(step - 1) << (half_shift + step_shift(run, at)));
            UNROLL for (int i = 0; i < 16; ++i) {
                const Words level =
                    Words(__builtin_convertvector(level_of(bytes[i], offset, reciprocal), Ints));
                set_bits(stored + kLine + run * (kRunBytes / 2) + i / 4 * kPanelRow + at,
                         level << (half_shift + i % 2 * 8 + i / 2 % 2 * 4));
            }
        }
    }
}

constexpr bool needs_expanding(Format format) { return stored_chunk_bytes(format) != kChunk; }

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
        case Format::fp8: return work.template operator()<Format::fp8>();
        default: return;  // see with_block_format
    }
}

}  // namespace
}  // namespace tokenloom
