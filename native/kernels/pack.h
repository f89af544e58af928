// From a checkpoint's rows to panels, and from a panel back to one row.
#pragma once

namespace tokenloom {
namespace {

// Reads a checkpoint's row, which may be unaligned, as padded floats.
inline void widen(Dtype dtype, const void* row, int width, float* values) {
    const int count = padded(width);
    uint8_t* const raw = reinterpret_cast<uint8_t*>(dtype == Dtype::f32 ? values : values + count);
    const size_t size = dtype == Dtype::f32 ? 4 : 2;
    std::memcpy(raw, row, width * size);
    std::memset(raw + width * size, 0, (count - width) * size);
    if (dtype == Dtype::f16) {
        for (int i = 0; i < count; i += kLanes) store(values + i, load_f16(raw + 2 * i));
    } else if (dtype == Dtype::bf16) {
        typedef uint16_t Narrow __attribute__((vector_size(kLanes * 2)));
        for (int i = 0; i < count; i += kLanes)
            store(values + i, __builtin_convertvector(load<Narrow>(raw + 2 * i), Words) << 16);
    }
}

void widen_row(Dtype dtype, const void* row, int width, float* output, uint8_t* scratch) {
    widen(dtype, row, width, reinterpret_cast<float*>(scratch));
    std::memcpy(output, scratch, size_t(width) * 4);
}

// Ties go to even: an eighth of all f16 weights are ties, and away from zero they would all grow.
inline void round_to_bf16(float* values, int count) {
    for (int i = 0; i < count; i += kLanes) {
        const Words bits = load<Words>(values + i);
        store(values + i, (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
    }
}

inline void pack_f16(const PanelSource& source, uint8_t* stored) {
    for (int lane = 0; lane < kPanel; ++lane) {
        const auto* const row = static_cast<const uint8_t*>(source.rows[lane]);
        for (int i = 0; row && i < source.width; ++i)
            store(stored + (size_t(i) * kPanel + lane) * 2, load<uint16_t>(row + 2 * i));
    }
}

// `packed.chunks` starts out zeroed.
void pack(Format format, const PanelSource& source, PackedPanel& packed, uint8_t* scratch) {
    if (format == Format::f16) return pack_f16(source, packed.chunks);
    const Arithmetic arithmetic = arithmetic_of(format);
    const int count = padded(source.width), units = count * value_bytes(arithmetic) / 4,
              chunks = units / kChunkUnits;
    float* const values = reinterpret_cast<float*>(scratch);
    uint8_t* const row_units = scratch + size_t(count) * 8;
    uint8_t* const panel =
        needs_expanding(format) ? scratch + row_scratch_bytes(source.width) : packed.chunks;
    const bool quantize = is_integer(arithmetic);

    for (int lane = 0; lane < kPanel; ++lane) {
        if (source.rows[lane]) widen(source.dtype, source.rows[lane], source.width, values);
        else std::memset(values, 0, size_t(count) * 4);
        if (quantize) apply_gains(values, count, source.gains);
        if (arithmetic == Arithmetic::bf16 && source.dtype != Dtype::bf16) round_to_bf16(values, count);
        const float scale =
            write_units(quantize ? Arithmetic::int8 : arithmetic, values, count, row_units, values).scale;
        // Rotating both sides multiplies their product by 2 for each stage.
        if (quantize) packed.scales[lane] = scale / float(1 << rotation_stages(count));
        const uint32_t offset = quantize ? 0x80808080 : 0;
        UNROLL for (int unit = 0; unit < units; ++unit)
            store(panel + size_t(unit) * kPanelRow + lane * 4, load<uint32_t>(row_units + unit * 4) ^ offset);
    }

    if (format == Format::bf12) compress_bf12(panel, chunks, packed);
    for (int chunk = 0; format == Format::int4 && chunk < chunks; ++chunk) {
        compress_int4(panel + size_t(chunk) * kChunk,
                      packed.chunks + size_t(chunk) * stored_chunk_bytes(format));
    }
}

// A quantized row comes back with the gains that it was packed under.
void unpack_row(Format format, const Panel& panel, int lane, int width, float* output, uint8_t* scratch) {
    const int count = padded(width);
    float* const values = reinterpret_cast<float*>(scratch);
    with_format(format, [&]<Format F>() {
        constexpr int per_unit = 4 / value_bytes(arithmetic_of(F));
        Reader<F> reader(panel);
        for (int run = 0; run < count / per_unit / kRunUnits; ++run) {
            reader.seek(run);
            UNROLL for (int unit = 0; unit < kRunUnits; ++unit) {
                const uint32_t bits = reader.unit(unit, lane / kLanes * kVectorBytes)[lane % kLanes];
                for (int part = 0; part < per_unit; ++part) {
                    float* const value = values + (run / kChunkRuns * per_unit + part) * kChunkUnits +
                                         run % kChunkRuns * kRunUnits + unit;
                    if constexpr (per_unit == 4)
                        *value = float(int(bits >> 8 * part & 0xff) - 128) * panel.scales[lane];
                    else store(value, per_unit == 1 ? bits : bits >> 16 * part << 16);
                }
            }
        }
    });
    if (is_integer(arithmetic_of(format))) unrotate(values, values + count, count);
    std::memcpy(output, values, size_t(width) * 4);
}

float measure_row(Dtype dtype, const void* row, int width, const float* gains, float* shares,
                  uint8_t* scratch) {
    const int count = padded(width);
    float* const values = reinterpret_cast<float*>(scratch);
    widen(dtype, row, width, values);
    const float total = energy(values, count), reciprocal = total > 1e-30f ? 1 / total : 0;
    for (int i = 0; i < count; i += kLanes)
        store(shares + i, load(shares + i) + load(values + i) * load(values + i) * reciprocal);
    apply_gains(values, count, gains);
    return energy(values, count);
}

}  // namespace
}  // namespace tokenloom
