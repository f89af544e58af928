// The multiply loop of linear layers: a few rows times a panel, with the sums in registers.
#pragma once

namespace tokenloom {
namespace {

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

    size_t sweeps() const { return size_t(tiles) * tile_sweeps(rows / tiles); }
    size_t prefetch_calls(int chunks) const { return sweeps() * chunks * kChunkRuns; }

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

// Rows of Activations, and where their sums go.
struct Tile {
    const uint8_t* lines;
    size_t line_stride;
    int chunks;
    void* sums;
    size_t sums_stride;
};

template <class Dot>
INLINE void add_in_order(typename Dot::Sum& sum, const auto& weight, Words input) {
    sum = Dot::add(sum, weight, input);
    // Holds the written order; left alone, GCC regroups the work and runs out of registers.
    if constexpr (kLanes > 1 && (kLanes < 16 || Dot::kPasses > 1)) hide(sum);
}

// Adds one unit of every row onto the sums.
template <class Dot, int Rows, int Vectors>
INLINE void accumulate(typename Dot::Sum (&sums)[Rows][Vectors], const Words (&units)[Vectors],
                       const uint8_t* inputs) {
    UNROLL for (int pass = 0; pass < Dot::kPasses; ++pass) {
        decltype(Dot::weight(Words{}, 0)) weights[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = Dot::weight(units[v], pass);
        UNROLL for (int row = 0; row < Rows; ++row) {
            const Words input = splat_unit(inputs + row * kInputChunk<Dot> + pass * kLine);
            UNROLL for (int v = 0; v < Vectors; ++v) add_in_order<Dot>(sums[row][v], weights[v], input);
        }
    }
}

// One sweep of a tile: `tile_vectors(Rows)` vectors of outputs, starting `offset` bytes into each panel row.
// Narrow formats are expanded in registers, on the ports that multiplying leaves idle. With `Keeps`, the
// expanded panel is left in `kept` for other tiles.
template <class Dot, int Rows, bool Keeps, class Source>
INLINE void sweep(const Tile& tile, Source& reader, int offset, Prefetcher& prefetch, uint8_t* kept) {
    constexpr int kVectors = tile_vectors(Rows);
    // Lines of the next chunk to fetch in each run. Short tiles find their inputs in the first-level cache.
    constexpr int kLinesFetched = Rows > 3 ? int(ceil_div(Rows * Dot::kPasses, kChunkRuns)) : 0;
    typename Dot::Sum sums[Rows][kVectors];
    UNROLL for (int row = 0; row < Rows; ++row) {
        UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = typename Dot::Sum{};
    }
    // One flat loop: around a nested one, GCC copies and spills the sums.
    const unsigned runs = tile.chunks * kChunkRuns;
    NO_UNROLL for (unsigned run = 0; run < runs; ++run) {
        const uint8_t* const inputs =
            tile.lines + run / kChunkRuns * tile.line_stride + run % kChunkRuns * kRunUnits * 4;
        reader.seek(run);
        prefetch();
        const uint8_t* const next_inputs =
            inputs + tile.line_stride + run % kChunkRuns * kLinesFetched * kLine;
        UNROLL for (int line = 0; line < kLinesFetched; ++line)
            __builtin_prefetch(next_inputs + line * kLine);
        UNROLL for (int unit = 0; unit < kRunUnits; ++unit) {
            Words units[kVectors];
            UNROLL for (int v = 0; v < kVectors; ++v) {
                units[v] = reader.unit(unit, offset + v * kVectorBytes);
                if constexpr (Keeps)
                    store(kept + size_t(run) * kRunBytes + unit * kPanelRow + offset + v * kVectorBytes,
                          units[v]);
            }
            accumulate<Dot>(sums, units, inputs + unit * 4);
        }
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
        uint8_t* const output = static_cast<uint8_t*>(tile.sums) + row * tile.sums_stride + offset;
        UNROLL for (int v = 0; v < kVectors; ++v) store(output + v * kVectorBytes, sums[row][v]);
    }
}

// Writes Rows rows of kPanel sums.
template <class Dot, int Rows, class Source, bool Keeps = false>
INLINE void multiply_tile(const Tile tile, const auto& panel, Prefetcher& shared_prefetcher,
                          uint8_t* kept = nullptr) {
    Prefetcher prefetcher = shared_prefetcher;  // a local copy stays in registers
    constexpr int kSweeps = tile_sweeps(Rows);
    NO_UNROLL for (int index = 0; index < kSweeps; ++index) {
        Source reader(panel);
        sweep<Dot, Rows, Keeps>(tile, reader, index * tile_vectors(Rows) * kVectorBytes, prefetcher, kept);
    }
    shared_prefetcher = prefetcher;
}

}  // namespace
}  // namespace tokenloom
