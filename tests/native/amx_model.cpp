// The AMX kernels on a software model of their instructions, after Intel's instruction set reference. Where
// the hardware would fault, the model ends the program.
#include <cstdio>
#include <cstdlib>

// Where the machine that builds this has AVX-512, the model runs beside the same vectors as AMX does.
#ifdef __AVX512VNNI__
#include "isa/avx512.h"
#define VECTOR_KERNELS kAvx512VnniKernels
#else
#include "isa/scalar.h"
#define VECTOR_KERNELS kScalarKernels
#endif

namespace tokenloom {
extern const Kernels VECTOR_KERNELS;

namespace {

constexpr const Kernels& kVectorKernels = VECTOR_KERNELS;

struct TileRegister {
    int rows, row_bytes;
    int8_t data[16][64];
};
thread_local TileRegister tiles[8];

void fault_unless(bool holds, const char* what) {
    if (holds) return;
    std::fprintf(stderr, "AMX would fault: %s\n", what);
    std::abort();
}

TileRegister& configured(int number) {
    fault_unless(number < 8 && tiles[number].rows, "a tile is not configured");
    fault_unless(tiles[number].row_bytes % 4 == 0, "a row is not whole words");
    return tiles[number];
}

void configure_tiles(const void* config) {
    const uint8_t* const bytes = static_cast<const uint8_t*>(config);
    fault_unless(bytes[0] == 1, "the palette is not 1");
    for (int at = 1; at < 16; ++at) fault_unless(!bytes[at], "the start row or a reserved byte is set");
    for (int number = 0; number < 16; ++number) {
        const int row_bytes = load<uint16_t>(bytes + 16 + 2 * number), rows = bytes[48 + number];
        fault_unless(rows <= (number < 8 ? 16 : 0) && row_bytes <= 64 && !rows == !row_bytes,
                     "a tile has an impossible shape");
        if (number < 8) tiles[number] = {rows, row_bytes, {}};
    }
}

void release_tiles() {
    for (TileRegister& tile : tiles) tile = {};
}

template <int Tile>
void zero_tile() {
    std::memset(configured(Tile).data, 0, sizeof tiles[0].data);
}

template <int Tile>
void load_tile(const uint8_t* rows, size_t stride) {
    TileRegister& tile = configured(Tile);
    for (int row = 0; row < tile.rows; ++row)
        std::memcpy(tile.data[row], rows + row * stride, tile.row_bytes);
}

template <int Tile>
void store_tile(uint8_t* rows, size_t stride) {
    const TileRegister& tile = configured(Tile);
    for (int row = 0; row < tile.rows; ++row)
        std::memcpy(rows + row * stride, tile.data[row], tile.row_bytes);
}

// TDPBSSD, or TDPBSUD
template <int Destination, int First, int Second, class Weight = int8_t>
__attribute__((no_sanitize("address", "undefined"))) void multiply_tiles() {
    TileRegister &c = configured(Destination), &a = configured(First), &b = configured(Second);
    fault_unless(Destination != First && Destination != Second && First != Second, "a tile is used twice");
    fault_unless(c.rows == a.rows && a.row_bytes / 4 == b.rows && c.row_bytes == b.row_bytes,
                 "the tiles' shapes do not match");
    for (int m = 0; m < c.rows; ++m) {
        for (int n = 0; n < c.row_bytes; n += 4) {
            int32_t sum;
            __builtin_memcpy(&sum, &c.data[m][n], 4);
            for (int k = 0; k < a.row_bytes; ++k) sum += a.data[m][k] * Weight(b.data[k / 4][n + k % 4]);
            __builtin_memcpy(&c.data[m][n], &sum, 4);
        }
    }
}

}  // namespace
}  // namespace tokenloom

#include "kernels/amx_product.h"

namespace tokenloom {
Kernels amx_model_kernels() { return with_tiles("amx-model"); }
}  // namespace tokenloom
