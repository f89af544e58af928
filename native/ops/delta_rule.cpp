#include "ops/delta_rule.h"

#include <cmath>

namespace tokenloom {
namespace {

// Scales a head to `length`. The epsilon is 1e-6 of the sum of squares, rather than of their mean.
RowNorm to_length(int dim, double length) {
    return RowNorm(std::vector<float>(dim, float(length / std::sqrt(double(dim)))), float(1e-6 / dim));
}

bool is_size(int64_t heads, int dim) { return heads >= 1 && dim >= 1 && dim <= 4096 && heads <= 4096; }

}  // namespace

std::vector<size_t> DeltaRule::pieces(int heads, int key_dim, int value_dim) {
    if (!is_size(heads, key_dim) || !is_size(heads, value_dim))
        throw std::invalid_argument("a delta rule has an impossible shape");
    return std::vector<size_t>(heads * ceil_div(value_dim, kStateColumns),
                               size_t(key_dim) * kStateColumns * 4);
}

DeltaRule::Shape DeltaRule::checked(Shape shape) {
    const auto is_head = [&](int head) { return head >= 0 && head < shape.key_heads; };
    if (!is_size(shape.key_heads, shape.key_dim) ||
        !is_size(std::ssize(shape.key_head_of), shape.value_dim) ||
        !std::ranges::all_of(shape.key_head_of, is_head))
        throw std::invalid_argument("a delta rule has an impossible shape");
    return shape;
}

DeltaRule::DeltaRule(Shape shape, std::span<const float> rates, std::span<const float> biases)
    : shape_(checked(std::move(shape))),
      rates_(rates.begin(), rates.end()),
      biases_(biases.begin(), biases.end()),
      key_norm_(to_length(shape_.key_dim, 1)),
      query_norm_(to_length(shape_.key_dim, 1 / std::sqrt(double(shape_.key_dim)))) {
    if (std::ssize(rates) != heads() || std::ssize(biases) != heads())
        throw std::invalid_argument("the rates or their biases do not fit their heads");
    if (!std::ranges::all_of(rates, [](float rate) { return rate <= 0; }))
        throw std::invalid_argument("a delta rule's rates must be negative");
}

void DeltaRule::join(Device& device, PagePool& pages) {
    int count = 0;
    for (const size_t bytes : pieces(heads(), shape_.key_dim, shape_.value_dim))
        first_piece_ = pages.add_piece(CacheGroup::state, bytes) - count++;
    device.reserve_scratch(std::max(tile_floats() * 4, row_scratch_bytes(shape_.key_dim)));
}

void DeltaRule::prepare_row(Device& device, const Inputs& inputs, int row, float* prepared,
                            uint8_t* scratch) const {
    const int key_dim = shape_.key_dim, value_dim = shape_.value_dim, padded = head_tiles() * kStateColumns;
    const Preparation key_norm = key_norm_.preparation(), query_norm = query_norm_.preparation();
    for (int first = 0; first < key_width(); first += key_dim) {
        float* const key = prepared + 2 * first;
        device.kernels.normalize(key_norm, inputs.keys.row(row) + first, key, false, scratch);
        device.kernels.normalize(query_norm, inputs.queries.row(row) + first, key + key_dim, false, scratch);
    }
    for (int head = 0; head < heads(); ++head) {
        float* const values = prepared + first_value() + head * padded;
        std::fill(std::copy_n(inputs.values.row(row) + head * value_dim, value_dim, values), values + padded,
                  0.0f);
    }
    device.kernels.delta_gates(inputs.decays.row(row), inputs.writes.row(row), rates_.data(), biases_.data(),
                               heads(), prepared + first_gate());
}

void DeltaRule::advance(Device& device, const PagePool& pages, const std::vector<Pass>& passes,
                        Upcoming upcoming) const {
    const int tasks = int(passes.size()) * tiles();
    const auto stored = [&](int task) {
        return pages.state(passes[task / tiles()].span->state, first_piece_ + task % tiles());
    };
    const auto work = [&](int task, int thread) {
        const Pass& pass = passes[task / tiles()];
        const Span& span = *pass.span;
        const int tile = task % tiles(), head = tile / head_tiles(),
                  column = tile % head_tiles() * kStateColumns;
        float* const state = span.is_draft ? reinterpret_cast<float*>(device.scratch(thread)) : stored(task);
        if (!span.start) std::fill_n(state, tile_floats(), 0.0f);
        const float* source = span.start ? stored(task) : state;
        int done = 0;
        const auto advance_to = [&](int end) {
            if (end == done) return;
            const float* const row = pass.prepared.row(done);
            float* const output =
                pass.output.data ? pass.output.row(done) + head * shape_.value_dim + column : nullptr;
            device.kernels.advance_delta(
                {shape_.key_dim, end - done, row + 2 * shape_.key_dim * shape_.key_head_of[head],
                 row + first_value() + tile * kStateColumns, row + first_gate() + 2 * head,
                 pass.prepared.stride, source, state, output, pass.output.stride,
                 std::min(kStateColumns, shape_.value_dim - column),
                 reinterpret_cast<uint8_t*>(stored(std::min(task + 1, tasks - 1)))});
            source = state;
            done = end;
        };
        for (const Snapshot& snapshot : span.snapshots) {
            advance_to(snapshot.position - span.start);
            std::copy_n(source, tile_floats(), pages.state(snapshot.pages, first_piece_ + tile));
        }
        advance_to(span.rows);
    };
    device.pool.run(tasks, work, upcoming);
}

void DeltaRule::run(Device& device, const PagePool& pages, const Batch& batch, const Drafts& drafts,
                    const Inputs& inputs, FloatRows output, Buffer& prepared, Buffer& kept,
                    Upcoming upcoming) const {
    prepared.reserve(batch.tokens.size() * stride() * 4);
    kept.reserve(drafts.rows() * stride() * 4);
    std::vector<Pass> passes;
    std::vector<float*> rows;
    for (const Span& span : batch.spans) {
        const FloatRows all{(span.is_draft ? kept : prepared).data<float>(), stride()};
        const FloatRows own =
            all.from(span.is_draft ? drafts.first_kept(int(passes.size())) : span.first_row);
        passes.push_back({&span, own, output.from(span.first_row)});
        for (int row = 0; row < span.rows; ++row) rows.push_back(own.row(row));
    }
    device.pool.run(int(rows.size()), [&](int row, int thread) {
        prepare_row(device, inputs, row, rows[row], device.scratch(thread));
    });
    advance(device, pages, passes, upcoming);
}

void DeltaRule::accept(Device& device, const PagePool& pages, std::span<const Draft> drafts,
                       const Buffer& kept) const {
    std::vector<Pass> passes;
    for (const Draft& draft : drafts)
        passes.push_back({&draft.span, FloatRows{kept.data<float>(), stride()}.from(draft.first_kept), {}});
    advance(device, pages, passes, {});
}

}  // namespace tokenloom
