#include "ops/attention.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace tokenloom {
namespace {

HeadShape checked_shape(int heads, int kv_heads, int dim, KvFormat format) {
    if (heads < 1 || kv_heads < 1 || heads % kv_heads || dim < 1 || int64_t{heads} * dim > 1 << 24)
        throw std::invalid_argument("attention has an impossible shape");
    return {heads, kv_heads, dim, int(round_up(dim, kPanel)), format};
}

// The empty statement keeps GCC from dropping a function that does nothing but prefetch.
void fetch(const void* address) {
    __builtin_prefetch(address);
    asm volatile("");
}

void fetch_floats(const float* values, int count) {
    for (int i = 0; i < count; i += 16) fetch(values + i);
}

// A segment's length of each outermost entry is added at both ends, so that kernels read one run.
std::vector<float> widened_bias(const std::vector<float>& bias, int heads, int reach) {
    std::vector<float> widened;
    for (int head = 0; head < heads && !bias.empty(); ++head) {
        const float* const middle = &bias[size_t(head) * (2 * reach + 1) + reach];
        for (int distance = -reach - kSegment; distance <= reach + kSegment; ++distance)
            widened.push_back(float(middle[std::clamp(distance, -reach, reach)] * std::numbers::log2e));
    }
    return widened;
}

}  // namespace

Attention::Attention(Device& device, PagePool& pages, bool causal, std::vector<LayerHeads> layers)
    : device_(device), pages_(pages), causal_(causal) {
    for (LayerHeads& layer : layers) add_layer(std::move(layer));
}

void Attention::add_layer(LayerHeads heads) {
    const HeadShape shape = checked_shape(heads.queries, heads.keys, heads.dim, heads.kv_format);
    const auto fits = [&](const std::optional<RowNorm>& norm) { return !norm || norm->width() == shape.dim; };
    if (!heads.rotary.fits(shape.dim) || !fits(heads.query_norm) || !fits(heads.key_norm))
        throw std::invalid_argument("a rope or a norm does not fit its heads");
    const int window = heads.window.value_or(INT_MAX);
    if (window < 1) throw std::invalid_argument("a window needs at least one key");
    const CacheGroup group = heads.stored_in;
    if (group != CacheGroup::full && (group != CacheGroup::window || window > pages_.sizes().window))
        throw std::invalid_argument("a window does not fit its cache group");
    if (!heads.sinks.empty() && heads.sinks.size() != size_t(shape.heads))
        throw std::invalid_argument("the sinks do not fit their heads");
    for (float& sink : heads.sinks) sink = float(sink * std::numbers::log2e);
    const int reach = int(heads.distance_bias.size() / shape.heads / 2);
    if (!heads.distance_bias.empty() && heads.distance_bias.size() != size_t(shape.heads) * (2 * reach + 1))
        throw std::invalid_argument("a bias does not fit its heads");

    const int item_rows = std::max(1, kAttentionRows / (shape.heads / shape.kv_heads));
    const auto suits = [&](const AttentionPlan& plan) {
        return plan.suits(heads.mutual, window, item_rows, group);
    };
    const size_t plan = std::ranges::find_if(plans_, suits) - plans_.begin();
    if (plan == plans_.size())
        plans_.emplace_back(causal_, heads.mutual, window, item_rows, group, pages_.page_count(group));
    const size_t rotations =
        std::ranges::find(rotations_, heads.rotary, &Rotations::rotary) - rotations_.begin();
    if (rotations == rotations_.size()) rotations_.push_back({heads.rotary, {}});
    const int first_piece = place_in_cache(heads, shape);
    std::vector<float> bias = widened_bias(heads.distance_bias, shape.heads, reach);
    layers_.push_back({std::move(heads), shape, first_piece, rotations, plan, reach, std::move(bias)});
    device_.reserve_scratch(attention_scratch_bytes(shape.padded_dim) +
                            kAttentionRows * state_floats(shape.padded_dim) * 4);
}

int Attention::place_in_cache(const LayerHeads& heads, const HeadShape& shape) {
    if (heads.reads_layer) {
        const Layer& owner = layers_.at(*heads.reads_layer);
        if (!causal_ || owner.heads.keys != heads.keys || owner.heads.dim != heads.dim ||
            owner.heads.stored_in != heads.stored_in || owner.shape.format != shape.format)
            throw std::invalid_argument("the KV of another layer does not fit these heads");
        return owner.first_piece;
    }
    for (const Layer& other : layers_) {
        if (!causal_ && other.shape.kv_heads == shape.kv_heads &&
            other.shape.padded_dim == shape.padded_dim && other.shape.format == shape.format)
            return other.first_piece;
    }
    int last = 0;
    for (int head = 0; head < shape.kv_heads; ++head)
        last = pages_.add_piece(heads.stored_in, head_page_bytes(shape.format, shape.padded_dim),
                                shape.format == KvFormat::bf16);
    return last + 1 - shape.kv_heads;
}

uint8_t* Attention::stored_page(const Layer& layer, int row, int kv_head) const {
    const CacheGroup group = layer.heads.stored_in;
    const Token& token = tokens_[row];
    return pages_.at(group, group == CacheGroup::window ? token.window_pages : token.page,
                     layer.first_piece + kv_head);
}

uint8_t* Attention::query(const HeadShape& shape, size_t row, int head) const {
    return queries_.data() + (row * shape.heads + head) * query_bytes(shape.format, shape.padded_dim);
}

const Batch& Attention::with_own_pages(const Batch& batch) {
    own_pages_.spans = batch.spans;
    int pages = 0;
    for (Span& span : own_pages_.spans) {
        if (span.start) throw std::out_of_range("without causal attention a span must start at 0");
        span.first_page = std::exchange(pages, pages + int(ceil_div(span.rows, kPanel)));
    }
    own_pages_.pages.resize(pages);
    std::iota(own_pages_.pages.begin(), own_pages_.pages.end(), 0);
    if (pages > pages_.pages()) pages_.allocate(2 * pages);
    pages_.plan(own_pages_, device_.pool);
    return own_pages_;
}

void Attention::plan(const Batch& given) {
    const Batch& batch = causal_ ? given : with_own_pages(given);
    tokens_.clear();
    page_starts_.clear();
    for (const Span& span : batch.spans) {
        for (int position = span.start; position < span.start + span.rows; ++position) {
            if (position == span.start || position % kPanel == 0) page_starts_.push_back(int(tokens_.size()));
            const size_t block = position / kPanel;
            tokens_.push_back(
                {position, &batch.pages[span.first_page + block],
                 batch.window_pages.data() + span.first_window_page + block * pages_.sizes().window_pages});
        }
    }
    page_starts_.push_back(int(tokens_.size()));

    for (AttentionPlan& plan : plans_) plan.make(batch);
    for (const Layer& layer : layers_) {
        const HeadShape& shape = layer.shape;
        queries_.reserve(tokens_.size() * shape.heads * query_bytes(shape.format, shape.padded_dim));
        states_.reserve(round_up(plans_[layer.plan].state_count, 256) * shape.heads *
                        state_floats(shape.padded_dim) * 4);
    }
    const std::vector<RopePosition> positions = rope_positions(batch.spans);
    for (Rotations& rotations : rotations_) {
        const Rotary& rotary = rotations.rotary;
        rotations.rows.reserve(tokens_.size() * rotary.row_floats() * 4);
        const FloatRows table{rotations.rows.data<float>(), rotary.row_floats()};
        device_.pool.run(int(tokens_.size()),
                         [&](int row, int) { rotary.write(positions[row], table.row(row)); });
    }
}

void Attention::release() {
    queries_.release();
    states_.release();
    for (Rotations& rotations : rotations_) rotations.rows.release();
}

// A key is spread over a line for every two dimensions. Left to the stores, those misses would queue up.
void Attention::prefetch_slot(const Layer& layer, int kv_head, int row) const {
    const HeadShape& shape = layer.shape;
    const uint8_t* const page = stored_page(layer, row, kv_head);
    const int slot = tokens_[row].position % kPanel;
    const size_t keys = key_bytes(shape.format, shape.padded_dim);
    for (size_t at = step_bytes(shape.format); at < keys; at += kPanelRow) fetch(page + at + slot * 4);
    const uint8_t* const values = page + keys + value_row(shape.format, slot);
    for (int dim = 0; dim < shape.padded_dim; dim += 16)
        fetch(values + dim / kPanel * value_panel_bytes(shape.format) + dim % kPanel * 4);
}

// A task is one KV head of one page: tokens of a page share units, so only one thread may write it.
void Attention::store(int index, FloatRows queries, FloatRows keys, FloatRows values) {
    constexpr int kAhead = 3;
    const Layer& layer = layers_[index];
    const LayerHeads& heads = layer.heads;
    const HeadShape& shape = layer.shape;
    const FloatRows rotations{rotations_[layer.rotations].rows.data<float>(), heads.rotary.row_floats()};
    const Preparation query_norm = heads.query_norm ? heads.query_norm->preparation() : Preparation{},
                      key_norm = heads.key_norm ? heads.key_norm->preparation() : Preparation{};
    const HeadTransform transform{float(heads.scale ? std::numbers::log2e * *heads.scale
                                                    : std::numbers::log2e / std::sqrt(double(shape.dim))),
                                  int(heads.rotary.frequencies.size()),
                                  heads.query_norm ? &query_norm : nullptr,
                                  heads.key_norm ? &key_norm : nullptr};

    const int blocks = int(page_starts_.size()) - 1, tasks = shape.kv_heads * blocks;
    device_.pool.run(tasks, [&](int task, int thread) {
        const int kv_head = task / blocks, block = task % blocks;
        const int first_key = kv_head * shape.dim, first_query = first_key * layer.group();
        if (task + kAhead < tasks && keys.data)
            prefetch_slot(layer, (task + kAhead) / blocks, page_starts_[(task + kAhead) % blocks]);
        for (int row = page_starts_[block]; row < page_starts_[block + 1]; ++row) {
            if (row + kAhead < page_starts_.back()) {
                fetch_floats(queries.row(row + kAhead) + first_query, layer.group() * shape.dim);
                for (const FloatRows& rows : {keys, values})
                    if (rows.data) fetch_floats(rows.row(row + kAhead) + first_key, shape.dim);
            }
            const TokenStore token{queries.row(row),
                                   keys.data ? keys.row(row) + first_key : nullptr,
                                   keys.data ? values.row(row) + first_key : nullptr,
                                   rotations.row(row),
                                   kv_head,
                                   query(shape, row, 0),
                                   stored_page(layer, row, kv_head),
                                   tokens_[row].position % kPanel};
            device_.kernels.store_token(shape, transform, token, device_.scratch(thread));
        }
    });
}

float* Attention::split_state(const HeadShape& shape, const AttentionPlan::Sight& sight, int segment,
                              int head) const {
    const size_t state = sight.first_state + segment - sight.first_segment();
    return states_.data<float>() + (state * shape.heads + head) * state_floats(shape.padded_dim);
}

// The pages of a segment that any of a task's readers sees.
Attention::SeenPages Attention::find_pages(const Layer& layer, int task, int segment) const {
    const AttentionPlan& plan = plans_[layer.plan];
    const int item_count = int(plan.items.size());
    const AttentionPlan::Item& item = plan.items[task % item_count];
    int hidden = INT_MAX, visible = 0;
    for (int reader = 0; reader < item.readers; ++reader) {
        const AttentionPlan::Sight& sight = plan.sights[plan.readers[item.first_reader + reader]];
        hidden = std::min(hidden, sight.hidden);
        visible = std::max(visible, sight.visible);
    }
    const int first = std::max(segment * kSegmentPages, hidden / kPanel);
    SeenPages seen;
    seen.count = std::min((segment + 1) * kSegmentPages, int(ceil_div(visible, kPanel))) - first;
    seen.first_key = first * kPanel;
    const CacheGroup group = layer.heads.stored_in;
    const size_t block_pages = pages_.page_count(group);
    for (int page = 0; page < seen.count; ++page)
        seen.pages[page] = pages_.at(group, item.pages + (first + page) * block_pages,
                                     layer.first_piece + task / item_count);
    return seen;
}

void Attention::run_item(const Layer& layer, int task, const KeyMasks* masks, FloatRows output,
                         int thread) const {
    const HeadShape& shape = layer.shape;
    const int group = layer.group(), bias_span = layer.bias_reach + kSegment;
    const AttentionPlan& plan = plans_[layer.plan];
    const int item_count = int(plan.items.size()), kv_head = task / item_count, dim = shape.padded_dim;
    const AttentionPlan::Item& item = plan.items[task % item_count];
    const int* const rows = &plan.readers[item.first_reader];
    const bool split = plan.sights[rows[0]].first_state >= 0;
    const int tasks = item_count * shape.kv_heads, run_start = device_.pool.first_task(thread, tasks),
              run_end = device_.pool.first_task(thread + 1, tasks);
    const bool is_own = task >= run_start && task < run_end;
    uint8_t* const scratch = device_.scratch(thread);
    float* const own_states = reinterpret_cast<float*>(scratch + attention_scratch_bytes(dim));

    // More than one round only when a single token's query heads outnumber a pass's rows.
    for (int first = 0; first < item.readers * group; first += kAttentionRows) {
        const int count = std::min(kAttentionRows, item.readers * group - first);
        Query queries[kAttentionRows];
        float* outputs[kAttentionRows];
        for (int index = 0; index < count; ++index) {
            const int row = rows[(first + index) / group], head = kv_head * group + (first + index) % group;
            const AttentionPlan::Sight& sight = plan.sights[row];
            queries[index] = {
                query(shape, row, head),
                sight.hidden,
                sight.visible,
                split ? split_state(shape, sight, item.first_segment, head)
                      : own_states + index * state_floats(dim),
                layer.bias.empty() ? nullptr : &layer.bias[head * (2 * bias_span + 1) + bias_span],
                tokens_[row].position,
                masks ? masks->row(row) : nullptr};
            outputs[index] = output.row(row) + head * shape.dim;
        }
        int begin = 0, end = 0;  // the queries that see some of the segment
        for (int segment = item.first_segment; segment < item.end_segment; ++segment) {
            while (queries[begin].visible <= segment * kSegment) ++begin;
            while (end < count && queries[end].hidden / kSegment <= segment) ++end;
            const SeenPages seen = find_pages(layer, task, segment);
            SeenPages next;
            if (segment + 1 < item.end_segment) next = find_pages(layer, task, segment + 1);
            else if (is_own && task + 1 < run_end)
                next = find_pages(layer, task + 1, plan.items[(task + 1) % item_count].first_segment);
            if (masks) next.count = 0;  // most of those pages may never be read
            const SegmentPass pass{shape.format,
                                   dim,
                                   queries + begin,
                                   end - begin,
                                   seen.pages,
                                   seen.count,
                                   seen.first_key,
                                   segment > item.first_segment,
                                   layer.bias_reach,
                                   !masks && segment == item.first_segment && (!is_own || task == run_start),
                                   {next.pages, next.count, head_page_bytes(shape.format, dim)}};
            device_.kernels.attend(pass, scratch);
        }
        for (int index = 0; !split && index < count; ++index)
            device_.kernels.finish_head(shape, queries[index].state, 1, 0,
                                        layer.sink(kv_head * group + (first + index) % group), outputs[index],
                                        scratch);
    }
}

void Attention::attend(int index, const KeyMasks* masks, FloatRows output, Upcoming upcoming) {
    const Layer& layer = layers_[index];
    const HeadShape& shape = layer.shape;
    const AttentionPlan& plan = plans_[layer.plan];
    const auto run = [&](int task, int thread) { run_item(layer, task, masks, output, thread); };
    device_.pool.run(int(plan.items.size()) * shape.kv_heads, run, upcoming);

    const int rows = int(plan.split_rows.size());
    const auto merge = [&](int task, int thread) {
        const int row = plan.split_rows[task % rows], head = task / rows;
        const AttentionPlan::Sight& sight = plan.sights[row];
        device_.kernels.finish_head(shape, split_state(shape, sight, sight.first_segment(), head),
                                    sight.end_segment() - sight.first_segment(),
                                    shape.heads * state_floats(shape.padded_dim), layer.sink(head),
                                    output.row(row) + head * shape.dim, device_.scratch(thread));
    };
    device_.pool.run(rows * shape.heads, merge, upcoming);
}

}  // namespace tokenloom
