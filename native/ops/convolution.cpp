#include "ops/convolution.h"

#include <cstring>

namespace tokenloom {
namespace {

constexpr int kBlockColumns = 512;  // in a task, and in a piece of the state
constexpr int kMostTaps = 64;
constexpr int kTaskRows = kMostTaps;  // so only a span's first task reads its state, and may replace it
constexpr int kRowsAhead = 2;
constexpr float kZeros[kBlockColumns] = {};

int block_columns(int width, int block) { return std::min(kBlockColumns, width - block * kBlockColumns); }

}  // namespace

// One block of a span's inputs, and those that came before it.
class Convolution::History {
  public:
    History(const Convolution& layer, const PagePool& pages, const Span& span, int block, FloatRows input)
        : columns(block_columns(layer.width_, block)),
          pages_(pages),
          input_{input.data + block * kBlockColumns, input.stride},
          piece_(layer.first_piece_ + block),
          depth_(layer.taps_ - 1),
          stride_(int(round_up(columns, 16))),
          state_(span.start && depth_ ? pages.state(span.state, piece_) : nullptr) {}

    // Rows before the span's first are negative.
    const float* row(int index) const {
        return index >= 0 ? input_.row(index) : state_ ? state_ + (depth_ + index) * stride_ : kZeros;
    }

    // Writes the state before a row. Oldest first, so that it may replace the state that it reads.
    void save(int end, const std::vector<int>& pages) const {
        for (int index = 0; index < depth_; ++index) {
            float* const saved = pages_.state(pages, piece_) + index * stride_;
            std::memmove(saved, row(end - depth_ + index), size_t(columns) * 4);
            std::fill(saved + columns, saved + stride_, 0.0f);
        }
    }

    const int columns;

  private:
    const PagePool& pages_;
    FloatRows input_;
    int piece_, depth_, stride_;
    const float* state_;
};

std::vector<size_t> Convolution::pieces(int width, int taps) {
    if (width < 1 || width > 1 << 24 || taps < 1 || taps > kMostTaps)
        throw std::invalid_argument("a convolution has an impossible shape");
    std::vector<size_t> pieces;
    for (int block = 0; taps > 1 && block * kBlockColumns < width; ++block)
        pieces.push_back((taps - 1) * round_up(block_columns(width, block), 16) * 4);
    return pieces;
}

Convolution::Convolution(int width, std::span<const float> weights, std::span<const float> bias,
                         Activation activation)
    : width_(width), taps_(width > 0 ? int(weights.size() / width) : 0), activation_(activation) {
    pieces(width_, taps_);
    if (weights.size() != size_t(width) * taps_ || (!bias.empty() && bias.size() != size_t(width)))
        throw std::invalid_argument("the taps or the bias do not fit their convolution");
    for (int first = 0; first < width; first += kBlockColumns) {
        const size_t columns = block_columns(width, blocks()), stride = round_up(columns, 16);
        std::vector<float>& block = blocks_.emplace_back((taps_ + 1) * stride);
        for (size_t column = 0; column < columns; ++column) {
            for (int tap = 0; tap < taps_; ++tap)
                block[tap * stride + column] = weights[(first + column) * taps_ + tap];
            if (!bias.empty()) block[taps_ * stride + column] = bias[first + column];
        }
    }
}

void Convolution::join(PagePool& pages) {
    int count = 0;
    for (const size_t bytes : pieces(width_, taps_))
        first_piece_ = pages.add_piece(CacheGroup::state, bytes) - count++;
}

void Convolution::run(Device& device, const PagePool& pages, const Batch& batch, const Drafts& drafts,
                      FloatRows input, FloatRows output, Buffer& kept) const {
    kept.reserve(size_t(drafts.rows()) * width_ * 4);
    std::vector<std::pair<int, int>> parts;  // a span, and its first row
    for (int index = 0; index < std::ssize(batch.spans); ++index)
        for (int row = 0; row < batch.spans[index].rows; row += kTaskRows) parts.emplace_back(index, row);
    device.pool.run(int(parts.size()) * blocks(), [&](int task, int) {
        const int block = task % blocks(), first = block * kBlockColumns;
        const auto [index, first_row] = parts[task / blocks()];
        const Span& span = batch.spans[index];
        const History history(*this, pages, span, block, input.from(span.first_row));
        for (int row = first_row; row < std::min(span.rows, first_row + kTaskRows); ++row) {
            float* const result = output.row(span.first_row + row) + first;
            for (int i = 0; row + kRowsAhead < span.rows && i < history.columns; i += 16) {
                __builtin_prefetch(history.row(row + kRowsAhead) + i);
                __builtin_prefetch(result + kRowsAhead * output.stride + i, 1);
            }
            const float* inputs[kMostTaps];
            for (int tap = 0; tap < taps_; ++tap) inputs[tap] = history.row(row + tap + 1 - taps_);
            device.kernels.convolve(
                {taps_, history.columns, inputs, blocks_[block].data(), activation_, result});
            if (!span.is_draft) continue;
            const size_t kept_row = drafts.first_kept(index) + row;
            std::copy_n(history.row(row), history.columns, kept.data<float>() + kept_row * width_ + first);
        }
        if (first_row) return;
        for (const Snapshot& snapshot : span.snapshots)
            history.save(snapshot.position - span.start, snapshot.pages);
        if (!span.is_draft) history.save(span.rows, span.state);
    });
}

void Convolution::accept(Device& device, const PagePool& pages, std::span<const Draft> drafts,
                         const Buffer& kept) const {
    const FloatRows inputs{kept.data<float>(), size_t(width_)};
    device.pool.run(int(drafts.size()) * blocks(), [&](int task, int) {
        const auto& [span, first_kept] = drafts[task / blocks()];
        History(*this, pages, span, task % blocks(), inputs.from(first_kept)).save(span.rows, span.state);
    });
}

}  // namespace tokenloom
