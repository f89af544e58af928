#include "ops/attention.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace tokenloom {
namespace {

HeadShape checked_shape(int heads, int kv_heads, int dim) {
    if (heads < 1 || kv_heads < 1 || heads % kv_heads || dim < 1 || int64_t{heads} * dim > 1 << 24)
        throw std::invalid_argument("attention has an impossible shape");
    return {heads, kv_heads, dim, int(round_up(dim, kPanel))};
}

// The empty statement keeps GCC from dropping a function that does nothing but prefetch.
void fetch(const void* address) {
    __builtin_prefetch(address);
    asm volatile("");
}

}  // namespace

Attention::Attention(Device& device, int heads, int kv_heads, int dim, bool causal,
                     std::vector<LayerHeads> layers, int pages)
    : device_(device),
      shape_(checked_shape(heads, kv_heads, dim)),
      causal_(causal),
      cache_(causal ? int(layers.size()) : 1, kv_heads, shape_.padded_dim, causal ? pages : 0) {
    for (LayerHeads& layer : layers) add_layer(std::move(layer));
    device.reserve_scratch(attention_scratch_bytes(shape_.padded_dim) +
                           kAttentionRows * state_floats(shape_.padded_dim) * 4);
}

void Attention::add_layer(LayerHeads heads) {
    const auto fits = [&](const std::optional<RowNorm>& norm) {
        return !norm || norm->width() == shape_.dim;
    };
    if (heads.rotary.row_floats() > size_t(shape_.dim) || !fits(heads.query_norm) || !fits(heads.key_norm))
        throw std::invalid_argument("a rope or a norm does not fit its heads");
    if (heads.window && (*heads.window < 1 || !causal_))
        throw std::invalid_argument("a window needs causal attention and at least one key");

    const int window = heads.window.value_or(INT_MAX);
    const size_t plan = std::ranges::find(plans_, window, &AttentionPlan::window) - plans_.begin();
    if (plan == plans_.size()) plans_.emplace_back(causal_, window, std::max(1, kAttentionRows / group()));
    const size_t rotations =
        std::ranges::find(rotations_, heads.rotary, &Rotations::rotary) - rotations_.begin();
    if (rotations == rotations_.size()) rotations_.push_back({heads.rotary, {}});
    layers_.push_back({std::move(heads), causal_ ? int(layers_.size()) : 0, rotations, plan});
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
    if (pages > cache_.pages()) cache_ = KvCache(1, shape_.kv_heads, shape_.padded_dim, 2 * pages);
    return own_pages_;
}

void Attention::plan(const Batch& given) {
    const Batch& batch = causal_ ? given : with_own_pages(given);
    for (const int page : batch.pages) {
        cache_.check(page);
        cache_.touch(page, device_.pool);
    }
    tokens_.clear();
    page_starts_.clear();
    for (const Span& span : batch.spans) {
        for (int position = span.start; position < span.start + span.rows; ++position) {
            if (position == span.start || position % kPanel == 0) page_starts_.push_back(int(tokens_.size()));
            tokens_.push_back({position, batch.pages[span.first_page + position / kPanel]});
        }
    }
    page_starts_.push_back(int(tokens_.size()));

    queries_.reserve(tokens_.size() * shape_.heads * shape_.padded_dim * 2);
    for (AttentionPlan& plan : plans_) {
        plan.make(batch);
        states_.reserve(round_up(plan.state_count, 256) * shape_.heads * state_floats(shape_.padded_dim) * 4);
    }
    for (auto& [rotary, rows] : rotations_) {
        rows.reserve(tokens_.size() * rotary.row_floats() * 4);
        for (size_t row = 0; row < tokens_.size(); ++row)
            rotary.write(tokens_[row].position, rows.data<float>() + row * rotary.row_floats());
    }
}

void Attention::release() {
    cache_.release();
    queries_.release();
    states_.release();
    for (Rotations& rotations : rotations_) rotations.rows.release();
}

// A key is spread over a line for every two dimensions. Left to the stores, those misses would queue up.
void Attention::prefetch_slot(int layer, int kv_head, int row) const {
    const uint8_t* const page = cache_.at(tokens_[row].page, layer, kv_head);
    const int slot = tokens_[row].position % kPanel;
    for (int unit = 0; unit < shape_.padded_dim / 2; ++unit) fetch(page + unit * kPanelRow + slot * 4);
    const uint8_t* const values = page + key_bytes(shape_.padded_dim) + slot % kChunkUnits * kPanelRow;
    for (int dim = 0; dim < shape_.padded_dim; dim += 16)
        fetch(values + dim / kPanel * kChunk + dim % kPanel * 4);
}

void Attention::prefetch_heads(const float* qkv, int kv_head) const {
    for (int i = 0; i < group() * shape_.dim; i += 16) fetch(qkv + kv_head * group() * shape_.dim + i);
    for (int i = 0; i < shape_.dim; i += 16) {
        fetch(qkv + (shape_.heads + kv_head) * shape_.dim + i);
        fetch(qkv + (shape_.heads + shape_.kv_heads + kv_head) * shape_.dim + i);
    }
}

// A task is one KV head of one page: tokens of a page share units, so only one thread may write it.
void Attention::store(int index, FloatRows qkv) {
    constexpr int kAhead = 3;
    const LayerHeads& heads = layers_[index].heads;
    const int layer = layers_[index].stored_as;
    const FloatRows rotations{rotations_[layers_[index].rotations].rows.data<float>(),
                              heads.rotary.row_floats()};
    const Preparation query_norm = heads.query_norm ? heads.query_norm->preparation() : Preparation{},
                      key_norm = heads.key_norm ? heads.key_norm->preparation() : Preparation{};
    const HeadTransform transform{float(heads.scale ? std::numbers::log2e * *heads.scale
                                                    : std::numbers::log2e / std::sqrt(double(shape_.dim))),
                                  int(heads.rotary.frequencies.size()),
                                  heads.query_norm ? &query_norm : nullptr,
                                  heads.key_norm ? &key_norm : nullptr};

    const int blocks = int(page_starts_.size()) - 1, tasks = shape_.kv_heads * blocks;
    device_.pool.run(tasks, [&](int task, int thread) {
        const int kv_head = task / blocks, block = task % blocks;
        if (task + kAhead < tasks)
            prefetch_slot(layer, (task + kAhead) / blocks, page_starts_[(task + kAhead) % blocks]);
        for (int row = page_starts_[block]; row < page_starts_[block + 1]; ++row) {
            if (row + kAhead < page_starts_.back()) prefetch_heads(qkv.row(row + kAhead), kv_head);
            const TokenStore token{qkv.row(row),
                                   rotations.row(row),
                                   kv_head,
                                   queries_.data() + size_t(row) * shape_.heads * shape_.padded_dim * 2,
                                   cache_.at(tokens_[row].page, layer, kv_head),
                                   tokens_[row].position % kPanel};
            device_.kernels.store_token(shape_, transform, token, device_.scratch(thread));
        }
    });
}

float* Attention::split_state(const AttentionPlan::Sight& sight, int segment, int head) const {
    const size_t state = sight.first_state + segment - sight.first_segment();
    return states_.data<float>() + (state * shape_.heads + head) * state_floats(shape_.padded_dim);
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
    for (int page = 0; page < seen.count; ++page)
        seen.pages[page] = cache_.at(item.pages[first + page], layer.stored_as, task / item_count);
    return seen;
}

void Attention::run_item(const Layer& layer, int task, FloatRows output, uint8_t* scratch) const {
    const AttentionPlan& plan = plans_[layer.plan];
    const int item_count = int(plan.items.size()), kv_head = task / item_count, dim = shape_.padded_dim;
    const AttentionPlan::Item& item = plan.items[task % item_count];
    const int* const rows = &plan.readers[item.first_reader];
    const bool split = plan.sights[rows[0]].first_state >= 0;
    float* const own_states = reinterpret_cast<float*>(scratch + attention_scratch_bytes(dim));

    // More than one round only when a single token's query heads outnumber a pass's rows.
    for (int first = 0; first < item.readers * group(); first += kAttentionRows) {
        const int count = std::min(kAttentionRows, item.readers * group() - first);
        Query queries[kAttentionRows];
        float* outputs[kAttentionRows];
        for (int index = 0; index < count; ++index) {
            const int row = rows[(first + index) / group()],
                      head = kv_head * group() + (first + index) % group();
            const AttentionPlan::Sight& sight = plan.sights[row];
            queries[index] = {queries_.data() + (size_t(row) * shape_.heads + head) * dim * 2, sight.hidden,
                              sight.visible,
                              split ? split_state(sight, item.first_segment, head)
                                    : own_states + index * state_floats(dim)};
            outputs[index] = output.row(row) + head * shape_.dim;
        }
        int begin = 0, end = 0;  // the queries that see some of the segment
        for (int segment = item.first_segment; segment < item.end_segment; ++segment) {
            while (queries[begin].visible <= segment * kSegment) ++begin;
            while (end < count && queries[end].hidden / kSegment <= segment) ++end;
            const SeenPages seen = find_pages(layer, task, segment);
            SeenPages next;
            if (segment + 1 < item.end_segment) next = find_pages(layer, task, segment + 1);
            else if (task + 1 < item_count * shape_.kv_heads)
                next = find_pages(layer, task + 1, plan.items[(task + 1) % item_count].first_segment);
            const SegmentPass pass{dim,
                                   queries + begin,
                                   end - begin,
                                   seen.pages,
                                   seen.count,
                                   seen.first_key,
                                   segment > item.first_segment,
                                   {next.pages, next.count, head_page_bytes(dim)}};
            device_.kernels.attend(pass, scratch);
        }
        for (int index = 0; !split && index < count; ++index)
            device_.kernels.finish_head(shape_, queries[index].state, 1, 0, outputs[index]);
    }
}

void Attention::attend(int index, FloatRows output, Upcoming upcoming) {
    const Layer& layer = layers_[index];
    const AttentionPlan& plan = plans_[layer.plan];
    const auto run = [&](int task, int thread) { run_item(layer, task, output, device_.scratch(thread)); };
    device_.pool.run(int(plan.items.size()) * shape_.kv_heads, run, upcoming);

    const int rows = int(plan.split_rows.size());
    const auto merge = [&](int task, int) {
        const int row = plan.split_rows[task % rows], kv_head = task / rows;
        const AttentionPlan::Sight& sight = plan.sights[row];
        for (int head = kv_head * group(); head < (kv_head + 1) * group(); ++head) {
            device_.kernels.finish_head(shape_, split_state(sight, sight.first_segment(), head),
                                        sight.end_segment() - sight.first_segment(),
                                        shape_.heads * state_floats(shape_.padded_dim),
                                        output.row(row) + head * shape_.dim);
        }
    };
    device_.pool.run(rows * shape_.kv_heads, merge, upcoming);
}

}  // namespace tokenloom
