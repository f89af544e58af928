// Seeded inputs, and a digest of what comes of them.
#pragma once

#include <bit>
#include <cstring>

#include "runtime/ops.h"
#include "runtime/program.h"

namespace tokenloom {

class Random {
  public:
    uint32_t bits() { return uint32_t((state_ = state_ * 6364136223846793005 + 1442695040888963407) >> 32); }
    float uniform() { return float(int32_t(bits())) * 0x1p-31f; }
    std::vector<float> around(float centre, int count) {
        std::vector<float> values(count);
        for (float& value : values) value = centre + uniform() / 4;
        return values;
    }

  private:
    uint64_t state_ = 1;
};

struct Digest {
    uint64_t value = 0;
    void add(uint32_t bits) { value = (value ^ bits) * 0x100000001b3 + (value >> 40); }
    void add(const float* values, int count) {
        for (int i = 0; i < count; ++i) {
            if (!(values[i] - values[i] == 0)) throw std::runtime_error("a result is not finite");
            add(std::bit_cast<uint32_t>(values[i]));
        }
    }
};

// One weight in 200 is tiny, which makes bf12 patches and f16 denormals.
inline std::shared_ptr<Matrix> random_matrix(const std::shared_ptr<Device>& device, Format format,
                                             int outputs, int width, bool gated, Random& random,
                                             Digest& digest) {
    const Dtype dtype = format == Format::f32 ? Dtype::f32 : format == Format::f16 ? Dtype::f16 : Dtype::bf16;
    const size_t size = dtype == Dtype::f32 ? 4 : 2;
    std::vector<uint8_t> raw(size_t(outputs) * width * size);
    for (size_t at = 0; at < raw.size(); at += size) {
        const bool tiny = random.bits() % 200 == 0;
        uint32_t bits = std::bit_cast<uint32_t>(random.uniform() * (tiny ? 1e-7f : 0.2f));
        if (dtype == Dtype::bf16) bits >>= 16;
        if (dtype == Dtype::f16) bits = (random.bits() & 0x8fff) >> (tiny ? 8 : 0) | (tiny ? 0 : 0x2000);
        std::memcpy(&raw[at], &bits, size);
    }
    const Rows rows{raw.data(), dtype, outputs, width};
    const std::vector<float> gains = random.around(1, width);
    const Energies energies = measure(*device, rows, gains);
    digest.add(energies.rows.data(), outputs);
    digest.add(energies.columns.data(), width);
    auto matrix = std::make_shared<Matrix>(device, format, outputs, width, gated);
    matrix->pack({rows}, gains);
    for (const uint8_t byte : matrix->bytes()) digest.add(byte);
    return matrix;
}

// Of queries, keys and values that lie side by side.
inline AttentionOp attention_op(int layer, Value qkv, Value output) {
    const int queries = output.width, keys = (qkv.width - queries) / 2;
    return {layer, qkv.columns(0, queries), qkv.columns(queries, keys), qkv.columns(queries + keys, keys),
            output};
}

}  // namespace tokenloom
