// A weight matrix, packed into panels.
#pragma once

#include <bit>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "runtime/batch.h"
#include "runtime/device.h"

namespace tokenloom {

// Rounds to nearest, with ties to even.
inline uint16_t to_bf16(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    return uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// A matrix as a checkpoint holds it: one row for each output.
struct Rows {
    const uint8_t* data;
    Dtype dtype;
    int count, width;

    const uint8_t* row(int index) const {
        return data + size_t(index) * width * (dtype == Dtype::f32 ? 4 : 2);
    }
};

// The same, of a matrix that comes quantized.
struct CodedRows {
    const uint8_t* data;
    int count;
    size_t row_bytes;
};

// Told now and then how many of a large tensor's rows are no longer needed, so that it can free them.
using OnRows = std::function<void(int)>;
constexpr size_t kStripBytes = 8 << 20;  // between two calls

// What fp8 and the grouped formats need besides their name.
struct Grouping {
    int inputs = 0;  // that share a scale: a multiple of 16, or the whole row
    Dtype scale = Dtype::f32;
    std::vector<int32_t> order =
        {};  // grouped: the input that each code multiplies; empty if they are in order
};

class Matrix {
  public:
    // All zero bytes, to be packed or filled from a copy of `bytes()`. A gated matrix is gates and as many
    // values.
    Matrix(std::shared_ptr<Device> device, Format format, int outputs, int width, bool gated,
           Grouping grouping = {});
    // Plain matrices of unlike formats or orders, one below the other. It has no bytes or panels of its own,
    // but its outputs are dealt to panels as any matrix's are. Its format is its first section's.
    Matrix(std::vector<std::shared_ptr<Matrix>> sections, bool gated);

    // Packs `parts`, one below the other. A quantized format multiplies each column by its gain first.
    // bf16 and bf12 round wider values.
    // bf12 gives way to bf16 where it would save nothing, as in a pruned matrix.
    void pack(const std::vector<Rows>& parts, std::span<const float> gains);
    // For a format that comes quantized. Returns whether every weight is finite. Only a matrix that is not
    // gated calls `on_rows`.
    bool pack(const std::vector<CodedRows>& parts, const OnRows& on_rows = {});

    bool joined() const { return !sections_.empty(); }
    int sections() const { return joined() ? int(sections_.size()) : 1; }
    const Matrix& section(int index) const { return joined() ? *sections_[index] : *this; }

    Format format() const { return format_; }
    int outputs() const { return outputs_; }
    int width() const { return width_; }
    bool gated() const { return gated_; }
    int panels() const {
        return int(gated_ ? ceil_div(outputs_ / 2, kPanel / 2) : ceil_div(outputs_, kPanel));
    }
    int chunks() const {
        if (is_block_scaled(format_)) return int(ceil_div(width_, kStretch));
        return int(round_up(width_, kInputMultiple) * value_bytes(arithmetic_of(format_)) / kLine);
    }
    // Of one row of the Activations that it multiplies.
    int input_chunk_bytes() const { return input_chunk_bytes_; }
    const int32_t* order() const { return grouping_.order.empty() ? nullptr : grouping_.order.data(); }
    size_t panel_bytes() const { return panel_bytes_; }
    size_t stored_bytes() const;
    // The whole of a quantized matrix.
    std::span<uint8_t> bytes() const { return {data_, panels() * panel_bytes()}; }
    Panel panel(int index) const;

    // Which output sits in a lane of a panel; -1 for padding.
    int output_at(int panel, int lane) const;

  private:
    size_t scale_bytes() const {
        if (format_ == Format::fp8) return size_t(fp8_scale_count(groups_, width_)) * kPanelRow;
        return is_integer(arithmetic_of(format_)) ? kPanelRow : 0;
    }
    void settle_groups();
    size_t coded_row_bytes() const;
    size_t pack_panels(const std::vector<Rows>& parts, const float* gains);

    struct Exceptions {
        int top_exponent = 7;
        std::vector<Patch> patches{kNoPatch};
    };

    std::shared_ptr<Device> device_;
    Format format_;
    int outputs_, width_;
    bool gated_;
    Grouping grouping_;
    Groups groups_;
    int input_chunk_bytes_ = 0;
    size_t panel_bytes_ = 0;
    uint8_t* data_ = nullptr;
    std::vector<std::shared_ptr<Matrix>> sections_;
    std::vector<Exceptions> exceptions_;  // bf12: for each panel
};

// What quantizing needs to know of a matrix, summed in a fixed order.
struct Energies {
    std::vector<float> rows;     // each row's sum of squares, with its columns multiplied by their gains
    std::vector<float> columns;  // each column's share of a row's plain energy, summed over the rows
};
Energies measure(Device& device, const Rows& rows, std::span<const float> gains);

// A copy of `values` with zeros up to a multiple of kInputMultiple. Throws unless there are `width` of them.
std::vector<float> padded_vector(std::span<const float> values, int width);

}  // namespace tokenloom
