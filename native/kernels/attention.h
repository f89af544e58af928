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
    const int dim = shape.padded_dim;
    const bool is_int8 = shape.format == KvFormat::int8;
    float *const head = reinterpret_cast<float*>(scratch), *const spare = head + dim;
    uint8_t* const rest = scratch + dim * 8;
    const auto take = [&](const Preparation* norm, const float* raw, int rotated_pairs, float scale) {
        rotate_head(shape, rotated_pairs, norm ? normalized_head(*norm, raw, rest) : raw, token.rotation,
                    scale, head);
        for (int i = shape.dim; i < dim; ++i) head[i] = 0;
    };

    const int group = shape.heads / shape.kv_heads;
    for (int query = token.kv_head * group; query < (token.kv_head + 1) * group; ++query) {
        take(how.query_norm, token.raw_queries + query * shape.dim, how.rotated_pairs, how.query_scale);
        uint8_t* const units = token.queries + query * query_bytes(shape.format, dim);
        if (is_int8) store_int16_query(head, spare, dim, units);
        else write_bf16(head, dim, units);
    }

    if (!token.key) return;
    take(how.key_norm, token.key, how.rotated_pairs, 1);
    if (is_int8) store_int8_key(head, spare, dim, token.page, token.slot, rest);
    else store_bf16_key(head, dim, token.page, token.slot, rest);

    take(nullptr, token.value, 0, 1);
    uint8_t* const values = token.page + key_bytes(shape.format, dim);
    if (is_int8) store_int8_value(head, spare, dim, values, token.slot);
    else store_bf16_value(head, dim, values, token.slot);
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

INLINE void scale_scores(const PagesRead& read, float query_step, float* scores) {
    for (int page = 0; page < read.count; ++page, scores += kPanel) {
        UNROLL for (int i = 0; i < kChunkUnits; i += kLanes) {
            const Pair steps = load_steps(read.pages[page], i);
            float *const low = scores + i, *const high = low + kChunkUnits;
            store(low, to_floats(load<Ints>(low)) * query_step * steps.first);
            store(high, to_floats(load<Ints>(high)) * query_step * steps.second);
        }
    }
}

// Turns a row of scores into weights, one line a page, and notes their maximum and mass. With a finite
// `least_peak`, a row that sees no key gets a state that adds exactly nothing to another. In int8 the weights
// take in their values' steps, and their own step is returned.
template <KvFormat F>
NOINLINE float soften(float* scores, int hidden, int visible, const PagesRead& read, float least_peak,
                      uint8_t* lines, size_t line_stride, float* summary, PageFetcher& shared) {
    const int pages = read.count;
    for (int i = 0; i < hidden; i += kLanes)
        store(scores + i, lane_numbers() + i < hidden ? splat(-kInfinity) : load(scores + i));
    for (int i = visible / kLanes * kLanes; i < pages * kPanel; i += kLanes) {
        store(scores + i, lane_numbers() + i < visible ? load(scores + i) : splat(-kInfinity));
    }
    // Memory would idle meanwhile.
    constexpr int kIdleLines = F == KvFormat::int8 ? 2 : 4;
    PageFetcher fetcher = shared;
    fetcher.fetch(3 * kIdleLines);
    Floats peaks = splat(least_peak);
    for (int i = 0; i < pages * kPanel; i += 2 * kLanes)
        peaks = maximum(maximum(load(scores + i), load(scores + i + kLanes)), peaks);
    fetcher.fetch(3 * kIdleLines);
    const float peak = largest_lane(peaks);
    OrderedSum mass;
    Floats heaviest{};
    for (int page = 0; page < pages; ++page) {
        fetcher.fetch(kIdleLines);
        UNROLL for (int i = 0; i < kChunkUnits; i += kLanes) {
            float* const pair = scores + page * kPanel + i;
            Floats low = power_of_two<4>(load(pair) - peak),
                   high = power_of_two<4>(load(pair + kChunkUnits) - peak);
            mass.add(i, low + high);
            if constexpr (F == KvFormat::bf16) {
                store_input<Bf16Dot>(lines + page * line_stride + i * 4, bf16_pair(low, high));
            } else {
                // A masked slot's step may be anything. Zero times that is zero or NaN, which loses here.
                const Pair steps = load_steps(read.pages[page] + read.values, i);
                store(pair, low = maximum(low * steps.first, Floats{}));
                store(pair + kChunkUnits, high = maximum(high * steps.second, Floats{}));
                heaviest = maximum(maximum(low, high), heaviest);
            }
        }
    }
    shared = fetcher;
    summary[0] = peak;
    summary[1] = mass.total();
    if constexpr (F == KvFormat::bf16) return 1;

    const float step = largest_lane(heaviest) / 32767, factor = reciprocal_of(step);
    for (int page = 0; page < pages; ++page, scores += kPanel, lines += line_stride) {
        UNROLL for (int i = 0; i < kChunkUnits; i += kLanes) store_input<Int16Dot>(
            lines + i * 4, level_pair(load(scores + i), load(scores + kChunkUnits + i), factor));
    }
    return step;
}

// One tile goes through scores, softmax and values before the next starts, so its scores stay in the
// first-level cache.
template <KvFormat F, int Rows>
NOINLINE void attend_tile(const SegmentPass& pass, const Query* queries, PageFetcher& fetcher,
                          uint8_t* scratch) {
    using Dot = KvDot<F>;
    const int dim = pass.padded_dim, dim_chunks = dim / kPanel;
    constexpr size_t kLineStride = Rows * kInputChunk<Dot>;
    const size_t state_stride = state_floats(dim);
    uint8_t* const query_lines = scratch;
    uint8_t* const weight_lines = query_lines + dim_chunks * kLineStride;
    float* const scores = reinterpret_cast<float*>(weight_lines + kSegmentPages * kLineStride);
    float* const states = scores + Rows * kSegment;

    int from = queries[0].hidden, to = 0;
    for (int row = 0; row < Rows; ++row) {
        store_inputs<Dot>(queries[row].units, dim_chunks, query_lines + row * kInputChunk<Dot>, kLineStride);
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
    const PagesRead read{has_masks ? masked.pages : pass.pages + skipped, pages, key_bytes(F, dim)};

    multiply_pages<F, false, Rows>({query_lines, kLineStride, dim_chunks, scores, kSegment * 4}, read, pages,
                                   fetcher);
    float weight_steps[Rows];
    for (int row = 0; row < Rows; ++row) {
        float* const own = scores + row * kSegment;
        if constexpr (F == KvFormat::int8) scale_scores(read, load<float>(queries[row].units + dim * 2), own);
        if (queries[row].bias) add_bias(queries[row], pass.bias_reach, first_key, pages, own);
        if (has_masks) masked.hide_keys(queries[row].mask, own);
        const int visible = has_masks ? pages * kPanel : queries[row].visible - first_key;
        weight_steps[row] = soften<F>(own, queries[row].hidden - first_key, visible, read,
                                      has_masks ? -1e38f : -kInfinity, weight_lines + row * kInputChunk<Dot>,
                                      kLineStride, states + row * state_stride + dim, fetcher);
    }
    multiply_pages<F, true, Rows>({weight_lines, kLineStride, pages, states, state_stride * 4}, read,
                                  dim_chunks, fetcher);
    for (int row = 0; row < Rows; ++row) {
        float* const state = states + row * state_stride;
        for (int i = 0; F == KvFormat::int8 && i < dim; i += kLanes)
            store(state + i, to_floats(load<Ints>(state + i)) * weight_steps[row]);
        if (pass.fold && queries[row].hidden < pass.first_key) merge_state(queries[row].state, state, dim);
        else
            for (size_t i = 0; i < state_stride; i += kLanes) store(queries[row].state + i, load(state + i));
    }
}

template <KvFormat F>
INLINE void attend_tiles(const SegmentPass& pass, uint8_t* scratch) {
    const Tiling<KvDot<F>> tiling(pass.rows);
    // In order, the pages arrive much faster than the multiply loop could ask for them.
    if (pass.is_cold)
        PageFetcher({pass.pages, pass.page_count, head_page_bytes(F, pass.padded_dim)}, scratch).fetch_rest();
    PageFetcher fetcher(pass.ahead, scratch);
    tiling.for_each([&]<int Rows>(int first_row) {
        attend_tile<F, Rows>(pass, pass.queries + first_row, fetcher, scratch);
    });
    fetcher.fetch_rest();
}

// Every query has at least one key of the segment in sight.
void attend(const SegmentPass& pass, uint8_t* scratch) {
    if (pass.format == KvFormat::int8) attend_tiles<KvFormat::int8>(pass, scratch);
    else attend_tiles<KvFormat::bf16>(pass, scratch);
}

void finish_head(const HeadShape& shape, float* states, int count, size_t stride, const float* sink,
                 float* output, uint8_t* scratch) {
    for (int segment = 1; segment < count; ++segment) {  // other threads wrote most of them
        for (int i = 0; i <= shape.padded_dim; i += 16) __builtin_prefetch(states + segment * stride + i);
    }
    for (int segment = 1; segment < count; ++segment)
        merge_state(states, states + segment * stride, shape.padded_dim);
    float mass = states[shape.padded_dim + 1];
    if (sink) mass += power_of_two(minimum(splat(126.0f), splat(*sink - states[shape.padded_dim])))[0];
    if (shape.format == KvFormat::int8) {
        mass *= float(spread_length(shape.padded_dim));
        states = spread(states, reinterpret_cast<float*>(scratch), shape.padded_dim);
    }
    const float reciprocal = 1 / mass;
    for (int i = 0; i < shape.dim; ++i) output[i] = states[i] * reciprocal;
}

}  // namespace
}  // namespace tokenloom
