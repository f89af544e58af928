// The one multiply loop: a few rows times a panel, with the sums in registers. Linear layers and both
// halves of attention run through it.
#pragma once

namespace tokenloom {
namespace {

// A Dot says how one unit of each side joins a sum. It takes `kPasses` multiplies, each on `weight` and
// `input` as prepared for that pass, and `kRows` rows is the tallest tile that fits the registers.
struct F32Dot {
    using Sum = Floats;
    static constexpr int kRows = kFloatRows, kPasses = 1;
    static INLINE Words weight(Words unit, int) { return unit; }
    static INLINE Words input(Words unit, int) { return unit; }
    static INLINE Sum add(Sum sum, Words weight, Words input) {
        return fused(Floats(weight), Floats(input), sum);
    }
};

#ifndef TOKENLOOM_NATIVE_BF16
// What vdpbf16ps does: the high halves, then the low ones, each a fused multiply-add.
struct Bf16Dot : F32Dot {
    static constexpr int kPasses = 2;
    static INLINE Words weight(Words unit, int pass) { return pass ? unit << 16 : unit & 0xffff0000; }
    static INLINE Words input(Words unit, int pass) { return weight(unit, pass); }
};
#endif

// Spreads the prefetches of an Ahead evenly over a stretch of computing, so that neither waits for the other.
class Prefetcher {
  public:
    Prefetcher(const Ahead& ahead, size_t calls)
        : regions_(ahead.regions),
          regions_end_(ahead.regions + ahead.count),
          bytes_(ahead.bytes),
          lines_(int(ceil_div(ahead.count * ahead.bytes / kLine, calls))) {}

    INLINE void operator()() {
        if (next_ >= end_) {
            if (regions_ == regions_end_) return;
            next_ = *regions_++;
            end_ = next_ + bytes_;
        }
        for (int line = 0; line < lines_; ++line, next_ += kLine) __builtin_prefetch(next_, 0, 2);
    }

  private:
    const uint8_t *next_ = nullptr, *end_ = nullptr;
    const uint8_t *const *regions_, *const *regions_end_;
    size_t bytes_;
    int lines_;
};

constexpr int kUnitsPerPrefetch = 4;

// Short tiles go wide, to have enough independent sums and to read each panel once.
constexpr int tile_vectors(int rows) {
    return smaller(kPanel / kLanes, rows <= 2 ? 2 * kTileVectors : kTileVectors);
}
constexpr int tile_sweeps(int rows) { return kPanel / kLanes / tile_vectors(rows); }

// Rows cut into tiles of nearly equal height, since a short last tile would run far below the peak.
template <class Dot>
struct Tiling {
    int rows, tiles;

    explicit Tiling(int rows) : rows(rows), tiles(int(ceil_div(rows, Dot::kRows))) {}

    size_t prefetch_calls(int chunks) const {
        return size_t(tiles) * tile_sweeps(rows / tiles) * chunks * (kChunkUnits / kUnitsPerPrefetch);
    }

    // Calls work.template operator()<height>(first_row) for each tile.
    template <class Work>
    INLINE void for_each(const Work& work) const {
        const int height = rows / tiles, taller = rows % tiles;
        for (int tile = 0, first = 0; tile < tiles; first += height + (tile++ < taller))
            call<Dot::kRows>(height + (tile < taller), first, work);
    }

  private:
    template <int Height, class Work>
    static INLINE void call(int height, int first, const Work& work) {
        if (height == Height) work.template operator()<Height>(first);
        else if constexpr (Height > 1) call<Height - 1>(height, first, work);
    }
};

// One sweep of a tile: `tile_vectors(Rows)` vectors of outputs, starting `offset` bytes into each panel row.
template <class Dot, int Rows, class Chunks>
__attribute__((noinline)) void sweep(const uint8_t* lines, size_t line_stride, Chunks chunk_at, int chunks,
                                     int offset, Prefetcher& shared_prefetcher, uint8_t* output,
                                     size_t output_stride) {
    constexpr int kVectors = tile_vectors(Rows);
    Prefetcher prefetch = shared_prefetcher;  // a local copy stays in registers
    typename Dot::Sum sums[Rows][kVectors];
    UNROLL for (int row = 0; row < Rows; ++row) {
        UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = typename Dot::Sum{};
    }
    for (int index = 0; index < chunks; ++index, lines += line_stride) {
        const uint8_t* units = chunk_at(index) + offset;
        if constexpr (Rows > 3) {
            UNROLL for (int row = 0; row < Rows; ++row) __builtin_prefetch(lines + line_stride + row * kLine);
        }
        _Pragma("GCC unroll 1") for (const uint8_t* inputs = lines; inputs < lines + kLine;) {
            prefetch();
            UNROLL for (int unit = 0; unit < kUnitsPerPrefetch; ++unit, inputs += 4, units += kPanelRow) {
                UNROLL for (int pass = 0; pass < Dot::kPasses; ++pass) {
                    // Without this the compiler keeps both passes' operands alive and spills the sums.
                    if constexpr (Dot::kPasses > 1) asm("" : "+r"(inputs), "+r"(units));
                    decltype(Dot::weight(Words{}, 0)) weights[kVectors];
                    UNROLL for (int v = 0; v < kVectors; ++v) weights[v] =
                        Dot::weight(load<Words>(units + v * kVectorBytes), pass);
                    UNROLL for (int row = 0; row < Rows; ++row) {
                        const Words input = Dot::input(splat_unit(inputs + row * kLine), pass);
                        UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] =
                            Dot::add(sums[row][v], weights[v], input);
                    }
                }
            }
        }
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
        UNROLL for (int v = 0; v < kVectors; ++v)
            store(output + row * output_stride + offset + v * kVectorBytes, sums[row][v]);
    }
    shared_prefetcher = prefetch;
}

// Chunks that lie one after another, ready to multiply.
struct PlainChunks {
    const uint8_t* first;
    INLINE const uint8_t* operator()(int index) const { return first + size_t(index) * kChunk; }
};

// Writes Rows rows of kPanel sums. The first sweep reads `first_read`, and any others `again`.
template <class Dot, int Rows, class First, class Again>
INLINE void multiply_tile(const uint8_t* lines, size_t line_stride, First first_read, Again again, int chunks,
                          Prefetcher& prefetcher, void* output, size_t output_stride) {
    auto* const sums = static_cast<uint8_t*>(output);
    sweep<Dot, Rows>(lines, line_stride, first_read, chunks, 0, prefetcher, sums, output_stride);
    for (int next = 1; next < tile_sweeps(Rows); ++next) {
        sweep<Dot, Rows>(lines, line_stride, again, chunks, next * tile_vectors(Rows) * kVectorBytes,
                         prefetcher, sums, output_stride);
    }
}

}  // namespace
}  // namespace tokenloom
