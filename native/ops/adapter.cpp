#include "ops/adapter.h"

#include <numeric>

namespace tokenloom {
namespace {

constexpr int kHalfPanel = kPanel / 2, kLineValues = kLine / 2;

int padded_rank(const LowRank& part) { return int(round_up(part.rank, kRankBlock)); }

void check(const LowRank& part, const Matrix& base) {
    if (part.rank < 1 || part.outputs < 1 || part.first_output < 0 ||
        part.first_output > base.outputs() - part.outputs ||
        part.down.size() != size_t(part.rank) * base.width() ||
        part.up.size() != size_t(part.outputs) * part.rank) {
        throw std::invalid_argument("an adapter's matrices do not fit their projection");
    }
}

}  // namespace

Adapter::Adapter(const std::vector<const Linear*>& linears, const std::vector<LowRank>& parts)
    : layers_(linears.size()) {
    std::vector<std::vector<LowRank>> by_layer(linears.size());
    size_t most_values = 0;
    for (const LowRank& part : parts) {
        const Matrix& base = linears.at(part.layer)->matrix();
        check(part, base);
        by_layer[part.layer].push_back(part);
        most_values +=
            padded_rank(part) * (round_up(base.width(), kInputMultiple) + size_t(base.panels()) * kPanel);
    }
    memory_ = Buffer(most_values * 2);
    for (size_t index = 0; index < linears.size(); ++index) {
        if (by_layer[index].empty()) continue;
        const Matrix& base = linears[index]->matrix();
        Layer& layer = layers_[index];
        pack_down(layer, base, by_layer[index]);
        for (int half = 0; half < 2 * base.panels(); ++half)
            layer.up.push_back(pack_up(base, by_layer[index], half / 2, half % 2 * kHalfPanel));
        most_ranks_ = std::max(most_ranks_, layer.ranks);
    }
}

void Adapter::pack_down(Layer& layer, const Matrix& base, const std::vector<LowRank>& parts) {
    const size_t width = base.width(), padded = round_up(width, kInputMultiple);
    layer.down = reinterpret_cast<uint8_t*>(allocate(0));
    for (const LowRank& part : parts) {
        uint16_t* const blocks = allocate(padded_rank(part) * padded);
        for (int rank = 0; rank < part.rank; ++rank) {
            uint16_t* const lines =
                blocks + rank / kRankBlock * kRankBlock * padded + rank % kRankBlock * kLineValues;
            for (size_t i = 0; i < width; ++i) {
                lines[i / kLineValues * kRankBlock * kLineValues + i % kChunkUnits * 2 +
                      i / kChunkUnits % 2] = to_bf16(part.down[rank * width + i]);
            }
        }
        layer.ranks += padded_rank(part);
    }
}

// Lanes that belong to different parts cover the ranks of all of them, with zeros for the others'.
Expansion Adapter::pack_up(const Matrix& base, const std::vector<LowRank>& parts, int panel, int first_lane) {
    uint16_t* const lines = allocate(0);
    Expansion up{reinterpret_cast<uint8_t*>(lines), 0, 0};
    int first_rank = 0;
    for (const LowRank& part : parts) {
        for (int lane = 0; lane < kHalfPanel; ++lane) {
            const int output = base.output_at(panel, first_lane + lane) - part.first_output;
            if (output < 0 || output >= part.outputs) continue;
            if (!up.ranks) up.first_rank = first_rank;
            const int skipped = first_rank - up.first_rank;
            up.ranks = skipped + padded_rank(part);
            for (int rank = 0; rank < part.rank; ++rank) {
                lines[(skipped + rank) / 2 * kLineValues + lane * 2 + rank % 2] =
                    to_bf16(part.up[size_t(output) * part.rank + rank]);
            }
        }
        first_rank += padded_rank(part);
    }
    allocate(size_t(up.ranks) * kHalfPanel);
    return up;
}

void Adapters::add(int64_t number, Adapter adapter) {
    if (number == 0 || !loaded_.emplace(number, std::move(adapter)).second)
        throw std::invalid_argument("an adapter needs a number of its own, other than 0");
}

void Adapters::remove(int64_t number) {
    if (!loaded_.erase(number)) throw std::invalid_argument("there is no such adapter");
}

void Adapters::plan(const Batch& batch) {
    by_row_.clear();
    shrunk_stride_ = 0;
    for (const Span& span : batch.spans) {
        if (!span.adapter) continue;
        const auto found = loaded_.find(span.adapter);
        if (found == loaded_.end()) throw std::invalid_argument("there is no such adapter");
        by_row_.resize(batch.tokens.size());
        std::fill_n(by_row_.begin() + span.first_row, span.rows, &found->second);
        shrunk_stride_ = std::max(shrunk_stride_, round_up(found->second.most_ranks(), kLineValues));
    }
    shrunk_.reserve(by_row_.size() * shrunk_stride_ * 2);
    sort_rows();
}

void Adapters::keep_only(const std::vector<int>& rows) {
    if (by_row_.empty()) return;
    for (size_t index = 0; index < rows.size(); ++index) by_row_[index] = by_row_[rows[index]];
    by_row_.resize(rows.size());
    sort_rows();
}

// Threads take runs of this order, so an adapter's weights are mostly read by one core only.
void Adapters::sort_rows() {
    order_.resize(by_row_.size());
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::stable_sort(order_, {}, [&](int row) { return by_row_[row]; });
}

Deltas Adapters::deltas(int layer) {
    deltas_.assign(by_row_.size(), {});
    ups_.clear();
    for (const int row : order_) {
        if (!by_row_[row]) continue;
        const auto& [ranks, down, up] = by_row_[row]->layer(layer);
        if (!ranks) continue;
        deltas_[row] = {ranks, down, up.data(), shrunk_.data<uint16_t>() + row * shrunk_stride_};
        if (ups_.empty() || ups_.back() != up.data()) ups_.push_back(up.data());
    }
    return ups_.empty() ? Deltas{} : Deltas{deltas_.data(), order_.data(), ups_};
}

}  // namespace tokenloom
