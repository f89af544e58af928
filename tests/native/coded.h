// Formats that come quantized: packing, a lookup, and products with tiles of every height.
#pragma once

#include "ops/linear.h"
#include "seeded.h"

namespace tokenloom {

class CodedCheck {
  public:
    CodedCheck(const char* isa, int threads) : device_(std::make_shared<Device>(threads, isa)) {}

    uint64_t run(Format format) {
        const bool whole_stretches = is_block_scaled(format) && block_shape(format).weights == kStretch;
        const auto matrix = random_coded(format, 38, whole_stretches ? 512 : 352);
        std::vector<float> row(matrix->width());
        if (format == Format::fp8)
            device_->kernels.unpack_row(format, matrix->panel(1), 5, matrix->width(), row.data(),
                                        device_->scratch(0));
        else
            device_->kernels.unpack_block_row(format, matrix->panel(1), matrix->order(), 5, row.data(),
                                              device_->scratch(0));
        digest_.add(row.data(), int(row.size()));
        return multiply(matrix, Activation::none);
    }

    // Gates and values whose sections end within a panel.
    uint64_t run_joined() {
        std::vector<std::shared_ptr<Matrix>> sections;
        for (const Format format : {Format::q4_k, Format::grouped4, Format::fp8, Format::q8_0})
            sections.push_back(random_coded(format, 21, 256));
        return multiply(std::make_shared<Matrix>(sections, true), Activation::silu);
    }

  private:
    // The bytes are random, but for what keeps the scales finite and of a usual size.
    std::shared_ptr<Matrix> random_coded(Format format, int outputs, int width) {
        const bool fine = format == Format::grouped4_fine || format == Format::grouped8_fine;
        Grouping grouping{fine ? 16 : 64, fine || format == Format::fp8 ? Dtype::f32 : Dtype::f16};
        if (format == Format::grouped8) grouping.scale = Dtype::bf16;
        if (format == Format::grouped4) {
            grouping.order.resize(width);
            for (int i = 0; i < width; ++i) grouping.order[i] = i * 7 % width;
        }
        auto matrix = std::make_shared<Matrix>(device_, format, outputs, width, false, grouping);
        const size_t row_bytes = bytes_of_row(format, grouping, width);
        std::vector<uint8_t> raw(outputs * row_bytes);
        for (uint8_t& byte : raw) byte = uint8_t(random_.bits());
        for (uint8_t* row = raw.data(); row < raw.data() + raw.size(); row += row_bytes)
            tame(format, grouping, width, row);
        if (!matrix->pack({CodedRows{raw.data(), outputs, row_bytes}}))
            throw std::runtime_error("a scale is not finite");
        for (const uint8_t byte : matrix->bytes()) digest_.add(byte);
        return matrix;
    }

    static size_t bytes_of_row(Format format, const Grouping& grouping, int width) {
        const size_t groups = ceil_div(width, grouping.inputs);
        if (format == Format::fp8) return width + groups * 4;
        const size_t codes = width / block_shape(format).weights * block_shape(format).bytes;
        return codes + (is_grouped(format) ? groups * (dtype_bytes(grouping.scale) + 1) : 0);
    }

    static void tame(Format format, const Grouping& grouping, int width, uint8_t* row) {
        const BlockShape shape = block_shape(format);
        if (format == Format::fp8 || is_grouped(format)) {
            const int codes = format == Format::fp8 ? width : width * shape.bytes / kBlock,
                      size = dtype_bytes(grouping.scale);
            for (int i = 0; format == Format::fp8 && i < width; ++i) row[i] -= (row[i] & 0x7f) == 0x7f;
            for (int group = 1; group <= int(ceil_div(width, grouping.inputs)); ++group)
                row[codes + group * size - 1] = 0x3a;
            return;
        }
        for (uint8_t* block = row; block < row + width / shape.weights * shape.bytes; block += shape.bytes) {
            if (format == Format::mxfp4) block[0] = uint8_t(120 + block[0] % 8);
            for (int high = 1; high < shape.bytes; high += 2) {
                if (high < shape.first_word || high >= shape.words_end)
                    block[high] &= 0x8f;  // some are subnormal
            }
        }
    }

    uint64_t multiply(const std::shared_ptr<Matrix>& matrix, Activation activation) {
        const int width = matrix->width();
        const auto gains = random_.around(1, width), bias = random_.around(0, matrix->outputs());
        const Linear linear(matrix, RowNorm(gains, 1e-5f), bias, false, activation);
        PreparedRows prepared;
        const size_t stride = row_stride(linear.output_width());
        const auto outputs_of = [&](std::vector<float> input) {
            const int rows = int(input.size() / width);
            std::vector<float> output(rows * stride);
            linear.prepare(*device_, {input.data(), size_t(width)}, rows, prepared);
            linear.multiply(*device_, prepared, {output.data(), stride}, {});
            return output;
        };
        std::vector<float> input, output;
        for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 25}) {
            output = outputs_of(input = random_.around(0.1f, rows * width));
            for (int row = 0; row < rows; ++row) digest_.add(&output[row * stride], linear.output_width());
        }
        if (!std::string_view(device_->kernels.isa).starts_with("amx")) return digest_.value;
        // AMX takes other paths below one tile and above two. The last rows, repeated, must keep their bits.
        for (const size_t rows : {13, 37}) {
            const auto repeated = [&](const std::vector<float>& values, size_t row_size) {
                std::vector<float> longer(rows * row_size);
                for (size_t i = 0; i < longer.size(); ++i) longer[i] = values[i % values.size()];
                return longer;
            };
            if (std::memcmp(outputs_of(repeated(input, width)).data(), repeated(output, stride).data(),
                            rows * stride * 4))
                return 0;
        }
        return digest_.value;
    }

    Random random_;
    Digest digest_;
    std::shared_ptr<Device> device_;
};

}  // namespace tokenloom
