#include "ops/matrix.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace tokenloom {

// A patch names its place in a panel with 24 bits.
constexpr int kMostWidth = (1 << 24) / kPanel - kInputMultiple;

static bool is_permutation(std::vector<int32_t> order, int count) {
    std::ranges::sort(order);
    return order.size() == size_t(count) && order.front() == 0 && order.back() == count - 1 &&
           std::ranges::adjacent_find(order) == order.end();
}

std::vector<float> padded_vector(std::span<const float> values, int width) {
    if (values.size() != size_t(width))
        throw std::invalid_argument("a vector does not have its matrix's length");
    std::vector<float> padded(round_up(width, kInputMultiple));
    std::ranges::copy(values, padded.begin());
    return padded;
}

Matrix::Matrix(std::shared_ptr<Device> device, Format format, int outputs, int width, bool gated,
               Grouping grouping)
    : device_(std::move(device)),
      format_(format),
      outputs_(outputs),
      width_(width),
      gated_(gated),
      grouping_(std::move(grouping)) {
    if (outputs < 1 || width < 1 || width > kMostWidth || (gated && outputs % 2))
        throw std::invalid_argument("a matrix has an impossible shape");
    if (order() && !(is_grouped(format) && is_permutation(grouping_.order, width)))
        throw std::invalid_argument("a matrix has an impossible order of inputs");
    if (is_grouped(format) || format == Format::fp8) settle_groups();
    else if (is_block_scaled(format) && width % block_shape(format).weights)
        throw std::invalid_argument("a matrix's rows are not whole blocks");

    if (is_block_scaled(format_)) {
        input_chunk_bytes_ = input_stretch_bytes(block_shape(format_).scheme);
        panel_bytes_ = block_panel_bytes(format_, groups_, width);
    } else {
        input_chunk_bytes_ = device_->kernels.input_chunk_bytes(arithmetic_of(format));
        panel_bytes_ = scale_bytes() + size_t(chunks()) * stored_chunk_bytes(format);
    }
    data_ = device_->allocate_weights(panels() * panel_bytes());
    if (format == Format::bf12) exceptions_.resize(panels());
    device_->reserve_scratch(panel_scratch_bytes(width));
}

Matrix::Matrix(std::vector<std::shared_ptr<Matrix>> sections, bool gated)
    : device_(sections.at(0)->device_),
      format_(sections[0]->format_),
      outputs_(0),
      width_(sections[0]->width_),
      gated_(gated),
      sections_(std::move(sections)) {
    for (const auto& section : sections_) {
        // The sections share one row of scales and sums, which only int8 and int4 would use.
        if (section->width_ != width_ || section->gated_ || section->joined() ||
            is_integer(arithmetic_of(section->format_)))
            throw std::invalid_argument("a section does not fit its matrix");
        outputs_ += section->outputs_;
    }
    if (gated && outputs_ % 2) throw std::invalid_argument("a matrix has an impossible shape");
}

// Stored groups must tile a stretch, so any other is cut into ones that do.
void Matrix::settle_groups() {
    const int inputs = grouping_.inputs, stored = inputs >= width_ ? kStretch : std::gcd(inputs, kStretch);
    if (inputs < 1 || stored < 16) throw std::invalid_argument("a matrix has impossible groups");
    groups_ = {std::countr_zero(unsigned(stored)), grouping_.scale};
    if (stored == 16 && format_ == Format::grouped4) format_ = Format::grouped4_fine;
    if (stored == 16 && format_ == Format::grouped8) format_ = Format::grouped8_fine;
}

size_t Matrix::stored_bytes() const {
    size_t total = 0;
    for (int index = 0; index < sections(); ++index) total += section(index).bytes().size();
    return total;
}

Panel Matrix::panel(int index) const {
    const uint8_t* const start = data_ + index * panel_bytes();
    if (format_ == Format::bf12)
        return {start, nullptr, exceptions_[index].patches.data(), exceptions_[index].top_exponent};
    return {start + scale_bytes(), reinterpret_cast<const float*>(start), nullptr, 0, groups_, width_};
}

int Matrix::output_at(int panel, int lane) const {
    if (!gated_) return panel * kPanel + lane < outputs_ ? panel * kPanel + lane : -1;
    const int half = outputs_ / 2, index = panel * (kPanel / 2) + lane % (kPanel / 2);
    return index < half ? index + lane / (kPanel / 2) * half : -1;
}

void Matrix::pack(const std::vector<Rows>& parts, std::span<const float> gains) {
    if (is_coded(format_) || joined()) throw std::invalid_argument("a matrix of this format takes no floats");
    int64_t rows = 0;
    for (const Rows& part : parts) {
        if (part.width != width_ || part.dtype != parts[0].dtype ||
            (format_ == Format::f16 && part.dtype != Dtype::f16))
            throw std::invalid_argument("a part does not fit its matrix");
        rows += part.count;
    }
    if (rows != outputs_) throw std::invalid_argument("the parts do not fill their matrix");

    const std::vector<float> padded_gains = padded_vector(gains, width_);
    if (pack_panels(parts, padded_gains.data()) * 64 <= size_t(outputs_) * width_) return;
    device_->undo_last_allocation(data_);
    *this = Matrix(device_, Format::bf16, outputs_, width_, gated_);
    pack_panels(parts, padded_gains.data());
}

// Returns the number of patches.
size_t Matrix::pack_panels(const std::vector<Rows>& parts, const float* gains) {
    const size_t patch_room =
        format_ == Format::bf12 ? round_up(width_, kInputMultiple) * kPanel * sizeof(Patch) : 0;
    device_->reserve_scratch(panel_scratch_bytes(width_) + patch_room);
    std::atomic<size_t> patches = 0;
    device_->pool.run(panels(), [&](int index, int thread) {
        PanelSource source{parts[0].dtype, {}, width_, gains};
        for (int lane = 0; lane < kPanel; ++lane) {
            int row = output_at(index, lane);
            if (row < 0) continue;
            const Rows* part = parts.data();
            for (; row >= part->count; ++part) row -= part->count;
            source.rows[lane] = part->row(row);
        }
        uint8_t *const start = data_ + index * panel_bytes(), *const scratch = device_->scratch(thread);
        PackedPanel packed{start + scale_bytes(), reinterpret_cast<float*>(start),
                           reinterpret_cast<Patch*>(scratch + panel_scratch_bytes(width_)), 0, 0};
        device_->kernels.pack(format_, source, packed, scratch);
        if (format_ != Format::bf12) return;
        Exceptions& exceptions = exceptions_[index];
        exceptions.top_exponent = packed.top_exponent;
        exceptions.patches.insert(exceptions.patches.begin(), packed.patches,
                                  packed.patches + packed.patch_count);
        patches += packed.patch_count;
    });
    return patches;
}

size_t Matrix::coded_row_bytes() const {
    if (format_ == Format::fp8) return width_ + ceil_div(width_, grouping_.inputs) * 4;
    const BlockShape shape = block_shape(format_);
    const size_t codes = ceil_div(size_t(width_) * shape.bytes, shape.weights);
    if (!is_grouped(format_)) return codes;
    return codes + ceil_div(width_, grouping_.inputs) * (dtype_bytes(grouping_.scale) + 1);
}

bool Matrix::pack(const std::vector<CodedRows>& parts, const OnRows& on_rows) {
    if (!is_coded(format_) || joined()) throw std::invalid_argument("a matrix of this format takes no codes");
    const size_t row_bytes = coded_row_bytes();
    int64_t rows = 0;
    for (const CodedRows& part : parts) {
        if (part.row_bytes != row_bytes) throw std::invalid_argument("a part does not fit its matrix");
        rows += part.count;
    }
    if (rows != outputs_) throw std::invalid_argument("the parts do not fill their matrix");

    const std::vector<uint8_t> padding(row_bytes);
    std::atomic<bool> finite = true;
    const auto pack_panel = [&](int index) {
        CodedSource source{{}, width_, grouping_.inputs, row_bytes * (gated_ ? kPanel / 2 : kPanel)};
        for (int lane = 0; lane < kPanel; ++lane) {
            int row = output_at(index, lane);
            const CodedRows* part = parts.data();
            for (; row >= part->count; ++part) row -= part->count;
            source.rows[lane] = row < 0 ? padding.data() : part->data + row * row_bytes;
        }
        if (!device_->kernels.pack_coded(format_, source, groups_, data_ + index * panel_bytes()))
            finite = false;
    };
    const int strip = on_rows && !gated_ ? int(ceil_div(kStripBytes, panel_bytes())) : panels();
    for (int first = 0; first < panels(); first += strip) {
        if (first) on_rows(first * kPanel);
        device_->pool.run(std::min(strip, panels() - first),
                          [&](int index, int) { pack_panel(first + index); });
    }
    return finite;
}

Energies measure(Device& device, const Rows& rows, std::span<const float> gains) {
    constexpr int kBlockRows = 128;  // fixed, so that the sums do not depend on the thread count
    const std::vector<float> padded_gains = padded_vector(gains, rows.width);
    const int blocks = int(ceil_div(rows.count, kBlockRows));
    std::vector<float> shares(blocks * padded_gains.size());
    Energies energies{std::vector<float>(rows.count), std::vector<float>(rows.width)};
    device.reserve_scratch(row_scratch_bytes(rows.width));
    device.pool.run(blocks, [&](int block, int thread) {
        for (int row = block * kBlockRows; row < std::min(rows.count, (block + 1) * kBlockRows); ++row) {
            energies.rows[row] =
                device.kernels.measure_row(rows.dtype, rows.row(row), rows.width, padded_gains.data(),
                                           &shares[block * padded_gains.size()], device.scratch(thread));
        }
    });
    for (int block = 0; block < blocks; ++block) {
        for (int column = 0; column < rows.width; ++column)
            energies.columns[column] += shares[block * padded_gains.size() + column];
    }
    return energies;
}

}  // namespace tokenloom
