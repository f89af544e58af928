#include "ops/lookup.h"

#include <algorithm>

namespace tokenloom {

Table::Table(std::shared_ptr<Device> device, const Rows& rows, const OnRows& on_rows)
    : device_(std::move(device)), rows_(rows) {
    if (rows.count < 1 || rows.width < 1) throw std::invalid_argument("a table has an impossible shape");
    uint8_t* copy = device_->allocate_weights(size_t(rows.row(rows.count) - rows.data));
    rows_.data = copy;
    const int strip = int(ceil_div(kStripBytes, size_t(rows.row(1) - rows.data)));
    for (int first = 0; first < rows.count; first += strip) {
        if (first && on_rows) on_rows(first);
        copy = std::copy(rows.row(first), rows.row(first + std::min(strip, rows.count - first)), copy);
    }
}

Lookup::Lookup(Source source, std::span<const float> gains, LookupBy by, std::optional<Split> split,
               bool adds)
    : source_(std::move(source)),
      gains_(gains.begin(), gains.end()),
      by_(by),
      split_(std::move(split)),
      adds_(adds && !reads_tokens()) {
    const auto* const matrix = std::get_if<0>(&source_);
    if (matrix && ((*matrix)->gated() || (*matrix)->joined()))
        throw std::invalid_argument("a gated or joined matrix is no table");
    count_ = matrix ? (*matrix)->outputs() : std::get<1>(source_)->rows().count;
    if (width() != (matrix ? (*matrix)->width() : std::get<1>(source_)->rows().width))
        throw std::invalid_argument("the gains do not have their table's width");
    if (split_ && (!reads_tokens() || std::exchange(count_, split_->whole()) != split_->own()))
        throw std::invalid_argument("a split does not fit its embeddings");
}

std::vector<int> Lookup::indices(const Batch& batch) const {
    constexpr const char* kRefusals[] = {"a token is outside the vocabulary",
                                         "a position is beyond its table", "a segment is beyond its table",
                                         "a token is beyond its table"};
    std::vector<int> indices(batch.tokens.size());
    for (const Span& span : batch.spans) {
        for (int row = 0; row < span.rows; ++row) {
            const int position = span.start + row;
            const int index = reads_tokens()              ? batch.tokens[span.first_row + row]
                              : by_ == LookupBy::position ? position
                                                          : position >= span.second_segment;
            if (index < 0 || index >= count_) throw std::out_of_range(kRefusals[int(by_)]);
            indices[span.first_row + row] = index;
        }
    }
    return indices;
}

void Lookup::read(Device& device, int index, float* values, uint8_t* scratch) const {
    if (const auto* const packed = std::get_if<0>(&source_)) {
        const Matrix& matrix = **packed;
        const Panel panel = matrix.panel(index / kPanel);
        if (is_block_scaled(matrix.format()))
            device.kernels.unpack_block_row(matrix.format(), panel, matrix.order(), index % kPanel, values,
                                            scratch);
        else device.kernels.unpack_row(matrix.format(), panel, index % kPanel, width(), values, scratch);
    } else {
        const Rows& rows = std::get<1>(source_)->rows();
        device.kernels.widen_row(rows.dtype, rows.row(index), width(), values, scratch);
    }
}

void Lookup::run(Device& device, const Batch& batch, FloatRows output) const {
    const std::vector<int> picked = indices(batch);
    device.pool.run(int(picked.size()), [&](int row, int thread) {
        if (split_ && !split_->holds(split_->group().shard(), picked[row])) return;
        uint8_t* const scratch = device.scratch(thread);
        float* const values = reinterpret_cast<float*>(scratch + row_scratch_bytes(width()));
        float* const total = output.row(row);
        read(device, picked[row] - (split_ ? split_->first() : 0), values, scratch);
        if (!adds_)
            for (size_t i = 0; i < gains_.size(); ++i) total[i] = values[i] * gains_[i];
        else
            for (size_t i = 0; i < gains_.size(); ++i) total[i] += values[i] * gains_[i];
    });
    if (split_) {
        const auto take = [&](int shard, int row, const float* values) {
            if (split_->holds(shard, picked[row])) std::copy_n(values, width(), output.row(row));
        };
        split_->group().share(device, output, int(picked.size()), width(), width(), take);
    }
    if (embeds())
        for (const Span& span : batch.spans) place_embeds(span, output);
}

void Lookup::place_embeds(const Span& span, FloatRows output) const {
    const size_t width = gains_.size();
    if (span.embeds.size() % width || span.embeds.size() > span.rows * width)
        throw std::invalid_argument("embeddings do not fit their span");
    for (size_t row = 0; row < span.embeds.size() / width; ++row)
        std::ranges::copy(span.embeds.subspan(row * width, width), output.row(span.first_row + row));
}

}  // namespace tokenloom
