// Attention's two products: queries times the keys of some pages, and weights times their values.
//
// A decoding token has only a few rows, too few to hide the multiplier's latency on one panel. So a sweep
// here takes vectors from several panels, which the loop of tile.h cannot.
#pragma once

namespace tokenloom {
namespace {

// The pages of one segment that a tile reads.
struct PagesRead {
    const uint8_t* const* pages;
    int count;
    size_t values;  // where they start in a page
};

// Hands out the next pages a few lines at a time, to be fetched one by one among the multiplies. On Zen 5,
// fetching them into the first-level cache was a tenth faster than into the second, although they outgrow it.
class PageFetcher {
  public:
    PageFetcher(const Ahead& ahead, const uint8_t* cached)
        : pages_(ahead.regions),
          pages_end_(ahead.regions + ahead.count),
          bytes_(ahead.bytes),
          cached_(cached) {}

    INLINE const uint8_t* take(int lines) {
        if (next_ >= end_) {
            if (pages_ == pages_end_) return cached_;
            next_ = *pages_++;
            end_ = next_ + bytes_;
        }
        next_ += lines * kLine;
        return next_ - lines * kLine;
    }
    INLINE void fetch(int lines) {
        const uint8_t* const first = take(lines);
        UNROLL for (int line = 0; line < lines; ++line) __builtin_prefetch(first + line * kLine);
    }

    INLINE void fetch_rest() {
        while (next_ < end_ || pages_ != pages_end_) fetch(2);
    }

  private:
    const uint8_t *next_ = nullptr, *end_ = nullptr;
    const uint8_t *const *pages_, *const *pages_end_;
    size_t bytes_;
    const uint8_t* cached_;
};

template <class Dot, int Rows, int Vectors>
INLINE void add_pass(typename Dot::Sum (&sums)[Rows][Vectors], const auto& weight, const auto& input) {
    // With every register in use, whichever side has fewer values stays in them.
    if constexpr (Vectors <= Rows) {
        decltype(weight(0)) weights[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = weight(v);
        UNROLL for (int row = 0; row < Rows; ++row) {
            const Words own = input(row);
            UNROLL for (int v = 0; v < Vectors; ++v) add_in_order<Dot>(sums[row][v], weights[v], own);
        }
    } else {
        Words inputs[Rows];
        UNROLL for (int row = 0; row < Rows; ++row) inputs[row] = input(row);
        UNROLL for (int v = 0; v < Vectors; ++v) {
            const auto own = weight(v);
            UNROLL for (int row = 0; row < Rows; ++row) add_in_order<Dot>(sums[row][v], own, inputs[row]);
        }
    }
}

// Writes the sums of `Vectors` vectors of outputs, from vector `first` on.
template <KvFormat F, bool Values, int Rows, int Vectors>
INLINE void sweep_pages(const Tile& tile, const PagesRead& read, int first, PageFetcher& fetcher) {
    using Dot = KvDot<F>;
    constexpr int kPanelVectors = kPanel / kLanes, kStoredRun = value_panel_bytes(F) / kChunkRuns;
    // Nearly as many as it reads. The rest are fetched during the softmax.
    constexpr int kLines = int(ceil_div(Vectors * kStoredRun / kPanelVectors * 7 / 8, kLine));
    uintptr_t columns[Vectors];
    typename Dot::Sum sums[Rows][Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) {
        const unsigned panel = unsigned(first + v) / kPanelVectors;
        columns[v] = (Values ? read.values + panel * value_panel_bytes(F) : uintptr_t(read.pages[panel])) +
                     step_bytes(F) + unsigned(first + v) % kPanelVectors * kVectorBytes;
        UNROLL for (int row = 0; row < Rows; ++row) sums[row][v] = typename Dot::Sum{};
    }
    const unsigned runs = tile.chunks * kChunkRuns;
    NO_UNROLL for (unsigned run = 0; run < runs; ++run) {
        const uint8_t* const inputs =
            tile.lines + run / kChunkRuns * tile.line_stride + run % kChunkRuns * kRunUnits * 4;
        const uintptr_t start = Values
                                    ? uintptr_t(read.pages[run / kChunkRuns]) + run % kChunkRuns * kStoredRun
                                    : run * kStoredRun;
        const uint8_t* stored[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) stored[v] =
            reinterpret_cast<const uint8_t*>(start + columns[v]);
        const uint8_t* const ahead = fetcher.take(kLines);
        UNROLL for (int unit = 0; unit < kRunUnits; ++unit) {
            UNROLL for (int line = unit * kLines / kRunUnits; line < (unit + 1) * kLines / kRunUnits; ++line)
                __builtin_prefetch(ahead + line * kLine);
            UNROLL for (int pass = 0; pass < Dot::kPasses; ++pass) {
                const auto weight = [&](int v) ALWAYS_INLINE {
                    if constexpr (kLanes == 8)
                        asm volatile("" : "+r"(stored[v]));  // no register is left to keep it
                    return Dot::weight(load_unit<F>(stored[v], unit), pass);
                };
                const auto input = [&](int row) ALWAYS_INLINE {
                    return splat_unit(inputs + unit * 4 + row * kInputChunk<Dot> + pass * kLine);
                };
                add_pass<Dot>(sums, weight, input);
            }
        }
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
        uint8_t* const output = static_cast<uint8_t*>(tile.sums) + row * tile.sums_stride;
        UNROLL for (int v = 0; v < Vectors; ++v) store(output + (first + v) * kVectorBytes, sums[row][v]);
    }
}

// The outputs are `panels` panels: one for each page of keys, or for each kPanel dimensions of the values.
template <KvFormat F, bool Values, int Rows>
NOINLINE void multiply_pages(const Tile tile, const PagesRead read, int panels, PageFetcher& shared) {
    constexpr int kNarrow = tile_vectors(Rows), kFitting = smaller(4, KvDot<F>::kMostSums / Rows);
    constexpr int kWide = kFitting > kNarrow ? kFitting : kNarrow;
    PageFetcher fetcher = shared;  // a local copy stays in registers
    const int vectors = panels * (kPanel / kLanes);
    int wide = vectors / kWide * kWide, first = 0;
    while ((vectors - wide) % kNarrow) wide -= kWide;
    for (; first < wide; first += kWide) sweep_pages<F, Values, Rows, kWide>(tile, read, first, fetcher);
    if constexpr (kWide > kNarrow) {
        for (; first < vectors; first += kNarrow)
            sweep_pages<F, Values, Rows, kNarrow>(tile, read, first, fetcher);
    }
    shared = fetcher;
}

}  // namespace
}  // namespace tokenloom
