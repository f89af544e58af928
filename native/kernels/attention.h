// Paged attention, one segment of keys at a time.
//
// Each segment has its own softmax, and segments are merged in order. Since the cuts sit at fixed
// positions, a query gets the same bits whether one thread walks all its segments or many share them.
#pragma once

namespace tokenloom {
namespace {

INLINE void rotate_head(const HeadShape& shape, int half, const float* __restrict head,
                        const float* __restrict rotation, float scale, float* __restrict rotated) {
    for (int i = 0; i < half; ++i) {
        rotated[i] = (head[i] * rotation[i] - head[half + i] * rotation[half + i]) * scale;
        rotated[half + i] = (head[half + i] * rotation[i] + head[i] * rotation[half + i]) * scale;
    }
    for (int i = 2 * half; i < shape.dim; ++i) rotated[i] = head[i] * scale;
}

NOINLINE const float* normalized_head(const Preparation& norm, const float* head, uint8_t* scratch) {
    return scaled_row(norm, head, scratch);
}

void store_token(const HeadShape& shape, const HeadTransform& how, const TokenStore& token,
                 uint8_t* scratch) {
    float* const head = reinterpret_cast<float*>(scratch);
    uint8_t* const key_units = scratch + shape.padded_dim * 4;
    for (int i = shape.dim; i < shape.padded_dim; ++i) head[i] = 0;
    const auto normalized = [&](const Preparation* norm, const float* raw) {
        return norm ? normalized_head(*norm, raw, scratch + shape.padded_dim * 8) : raw;
    };

    const int group = shape.heads / shape.kv_heads;
    for (int query = token.kv_head * group; query < (token.kv_head + 1) * group; ++query) {
        rotate_head(shape, how.rotated_pairs,
                    normalized(how.query_norm, token.raw_queries + query * shape.dim), token.rotation,
                    how.query_scale, head);
        write_bf16(head, shape.padded_dim, token.queries + query * shape.padded_dim * 2);
    }

    if (!token.key) return;
    rotate_head(shape, how.rotated_pairs, normalized(how.key_norm, token.key), token.rotation, 1, head);
    write_bf16(head, shape.padded_dim, key_units);
    for (int unit = 0; unit < shape.padded_dim / 2; ++unit)
        store(token.page + unit * kPanelRow + token.slot * 4, load<uint32_t>(key_units + unit * 4));

    std::memcpy(head, token.value, size_t(shape.dim) * 4);
    uint8_t* const values = token.page + key_bytes(shape.padded_dim) + token.slot % kChunkUnits * kPanelRow;
    for (int i = 0; i < shape.padded_dim; i += kLanes) {
        // Masked values are multiplied by zero, so whatever a page's last owner left must be finite.
        const Floats value = minimum(maximum(load(head + i), splat(-1e38f)), splat(1e38f));
        uint8_t* const unit = values + i / kPanel * kChunk + i % kPanel * 4;
        const Words old = load<Words>(unit);
        store(unit, token.slot < kChunkUnits ? bf16_pair(value, Floats(old & 0xffff0000))
                                             : bf16_pair(Floats(old << 16), value));
    }
}

INLINE void merge_state(float* state, const float* next, int padded_dim) {
    const float ours = state[padded_dim], theirs = next[padded_dim], peak = ours > theirs ? ours : theirs;
    const Floats keep = power_of_two(splat(ours - peak)), take = power_of_two(splat(theirs - peak));
    for (int i = 0; i < padded_dim; i += kLanes)
        store(state + i, fused(load(state + i), keep, load(next + i) * take));
    state[padded_dim] = peak;
    state[padded_dim + 1] = state[padded_dim + 1] * keep[0] + next[padded_dim + 1] * take[0];
}

NOINLINE void add_bias(const Query& query, int reach, int first_key, int pages, float* scores) {
    const int distance = first_key - query.position, least = -reach - kSegment;
    const float* const bias = query.bias + (distance < least ? least : smaller(distance, reach));
    for (int i = 0; i < pages * kPanel; i += kLanes) store(scores + i, load(scores + i) + load(bias + i));
}

// The pages of a segment in which some query's mask has a key.
struct MaskedPages {
    const uint8_t* pages[kSegmentPages];
    int places[kSegmentPages];  // in the sequence
    int count;

    NOINLINE void find(const Query* queries, int rows, const uint8_t* const* all, int first, int end) {
        count = 0;
        for (int place = first; place < end; ++place) {
            uint32_t seen = 0;
            for (int row = 0; row < rows; ++row) seen |= queries[row].mask[place];
            pages[count] = all[place - first];
            places[count] = place;
            count += seen != 0;
        }
    }

    NOINLINE void hide_keys(const uint32_t* mask, float* scores) const {
        for (int page = 0; page < count; ++page, scores += kPanel) {
            UNROLL for (int i = 0; i < kPanel; i += kLanes) {
                const Words bits = splat_unit(mask + places[page]) >> Words(lane_numbers() + i) & 1;
                store(scores + i, bits != 0 ? load(scores + i) : splat(-kInfinity));
            }
        }
    }
};

// Turns a row of scores into bfloat16 weights, one line a page, and notes their maximum and mass. With a
// finite `least_peak`, a row that sees no key gets a state that adds exactly nothing to another.
INLINE void soften(float* scores, int hidden, int visible, int pages, float least_peak, uint8_t* lines,
                   size_t line_stride, float* summary) {
    for (int i = 0; i < hidden; i += kLanes)
        store(scores + i, lane_numbers() + i < hidden ? splat(-kInfinity) : load(scores + i));
    for (int i = visible / kLanes * kLanes; i < pages * kPanel; i += kLanes) {
        store(scores + i, lane_numbers() + i < visible ? load(scores + i) : splat(-kInfinity));
    }
    Floats peaks = splat(least_peak);
    for (int i = 0; i < pages * kPanel; i += 2 * kLanes)
        peaks = maximum(maximum(load(scores + i), load(scores + i + kLanes)), peaks);
    const float peak = largest_lane(peaks);
    OrderedSum mass;
    for (int page = 0; page < pages; ++page, scores += kPanel, lines += line_stride) {
        UNROLL for (int i = 0; i < kChunkUnits; i += kLanes) {
            const Floats low = power_of_two<4>(load(scores + i) - peak),
                         high = power_of_two<4>(load(scores + kChunkUnits + i) - peak);
            mass.add(i, low + high);
            store_input<Bf16Dot>(lines + i * 4, bf16_pair(low, high));
        }
    }
    summary[0] = peak;
    summary[1] = mass.total();
}

// One panel of values, with a chunk in each page.
struct ValueReader : PlainReader {
    const uint8_t* const* pages;
    size_t offset;

    ValueReader(const uint8_t* const* pages, size_t offset)
        : PlainReader(Panel{}), pages(pages), offset(offset) {}
    INLINE void seek(size_t run) { stored = pages[run / kChunkRuns] + offset + run % kChunkRuns * kRunBytes; }
};

// One tile goes through scores, softmax and values before the next starts, so its scores stay in the
// first-level cache.
template <int Rows>
NOINLINE void attend_tile(const SegmentPass& pass, const Query* queries, Prefetcher& prefetcher,
                          uint8_t* scratch) {
    const int dim = pass.padded_dim, dim_chunks = dim / kPanel;
    constexpr size_t kLineStride = Rows * kInputChunk<Bf16Dot>;
    const size_t state_stride = state_floats(dim);
    uint8_t* const query_lines = scratch;
    uint8_t* const weight_lines = query_lines + dim_chunks * kLineStride;
    float* const scores = reinterpret_cast<float*>(weight_lines + kSegmentPages * kLineStride);
    float* const states = scores + Rows * kSegment;

    int from = queries[0].hidden, to = 0;
    for (int row = 0; row < Rows; ++row) {
        store_inputs<Bf16Dot>(queries[row].units, dim_chunks, query_lines + row * kInputChunk<Bf16Dot>,
                              kLineStride);
        from = smaller(from, queries[row].hidden);
        to = queries[row].visible > to ? queries[row].visible : to;
    }
    // A masked key adds exactly zero, so leaving out the pages that no row sees changes no bit.
    const int skipped = from > pass.first_key ? (from - pass.first_key) / kPanel : 0;
    const int first_key = pass.first_key + skipped * kPanel;
    const int in_sight = smaller(pass.page_count - skipped, int(ceil_div(to - first_key, kPanel)));
    const bool has_masks = queries[0].mask;
    MaskedPages masked;
    if (has_masks)
        masked.find(queries, Rows, pass.pages + skipped, first_key / kPanel, first_key / kPanel + in_sight);
    const int pages = has_masks ? masked.count : in_sight;
    const uint8_t* const* const seen = has_masks ? masked.pages : pass.pages + skipped;

    for (int page = 0; page < pages; ++page) {
        const Tile tile{query_lines, kLineStride, dim_chunks, scores + page * kPanel, kSegment * 4};
        multiply_tile<Bf16Dot, Rows, PlainReader>(tile, Panel{seen[page], nullptr, nullptr, 0}, prefetcher);
    }
    for (int row = 0; row < Rows; ++row) {
        if (queries[row].bias)
            add_bias(queries[row], pass.bias_reach, first_key, pages, scores + row * kSegment);
        if (has_masks) masked.hide_keys(queries[row].mask, scores + row * kSegment);
        const int visible = has_masks ? pages * kPanel : queries[row].visible - first_key;
        soften(scores + row * kSegment, queries[row].hidden - first_key, visible, pages,
               has_masks ? -1e38f : -kInfinity, weight_lines + row * kInputChunk<Bf16Dot>, kLineStride,
               states + row * state_stride + dim);
    }
    for (int c = 0; c < dim_chunks; ++c) {
        const Tile tile{weight_lines, kLineStride, pages, states + c * kPanel, state_stride * 4};
        multiply_tile<Bf16Dot, Rows, ValueReader>(
            tile, ValueReader(seen, key_bytes(dim) + size_t(c) * kChunk), prefetcher);
    }
    for (int row = 0; row < Rows; ++row) {
        const float* const state = states + row * state_stride;
        if (pass.fold && queries[row].hidden < pass.first_key) merge_state(queries[row].state, state, dim);
        else
            for (size_t i = 0; i < state_stride; i += kLanes) store(queries[row].state + i, load(state + i));
    }
}

// Every query has at least one key of the segment in sight.
void attend(const SegmentPass& pass, uint8_t* scratch) {
    const Tiling<Bf16Dot> tiling(pass.rows);
    Prefetcher prefetcher(pass.ahead, tiling.prefetch_calls(2 * pass.page_count * pass.padded_dim / kPanel));
    tiling.for_each([&]<int Rows>(int first_row) {
        attend_tile<Rows>(pass, pass.queries + first_row, prefetcher, scratch);
    });
}

void finish_head(const HeadShape& shape, float* states, int count, size_t stride, const float* sink,
                 float* output) {
    for (int segment = 1; segment < count; ++segment)
        merge_state(states, states + segment * stride, shape.padded_dim);
    float mass = states[shape.padded_dim + 1];
    if (sink) mass += power_of_two(minimum(splat(126.0f), splat(*sink - states[shape.padded_dim])))[0];
    const float reciprocal = 1 / mass;
    for (int i = 0; i < shape.dim; ++i) output[i] = states[i] * reciprocal;
}

}  // namespace
}  // namespace tokenloom
