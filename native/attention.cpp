#include "attention.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <tuple>

namespace tokenloom {
namespace {

HeadShape checked_shape(int heads, int kv_heads, int dim, size_t frequencies) {
    if (heads < 1 || kv_heads < 1 || heads % kv_heads || dim < 2 || size_t(dim) != 2 * frequencies) {
        throw std::invalid_argument("attention has an impossible shape");
    }
    return {heads, kv_heads, dim, int(round_up(dim, kPanel)),
            float(std::numbers::log2e / std::sqrt(double(dim)))};
}

// The empty statement keeps GCC from dropping a function that does nothing but prefetch.
void fetch(const void* address) {
    __builtin_prefetch(address);
    asm volatile("");
}

int segments_for(int keys) { return int(ceil_div(keys, kSegment)); }

}  // namespace

Attention::Attention(Device& device, int layers, int heads, int kv_heads, int dim,
                     std::vector<float> frequencies, int pages)
    : device_(device),
      shape_(checked_shape(heads, kv_heads, dim, frequencies.size())),
      frequencies_(std::move(frequencies)),
      cache_(layers, kv_heads, shape_.padded_dim, pages) {
    device.reserve_scratch(attention_scratch_bytes(shape_.padded_dim) +
                           kAttentionRows * state_floats(shape_.padded_dim) * 4);
}

// Taylor series, because the C library's sine differs between machines.
void Attention::write_rotation(int position, float* rotation) const {
    constexpr double kTurn = 2 * std::numbers::pi, kRounder = 0x1.8p52;
    const size_t half = frequencies_.size();
    for (size_t i = 0; i < half; ++i) {
        const double angle = double(position) * frequencies_[i];
        const double x = angle - (angle / kTurn + kRounder - kRounder) * kTurn;
        double cosine = 1, sine = 1;
#pragma GCC unroll 16
        for (int n = 22; n > 0; n -= 2) {
            cosine = 1 - cosine * (x * x * (1.0 / (n * (n - 1))));
            sine = 1 - sine * (x * x * (1.0 / (n * (n + 1))));
        }
        rotation[i] = float(cosine);
        rotation[half + i] = float(sine * x);
    }
}

void Attention::plan(const Batch& batch) {
    tokens_.clear();
    items_.clear();
    readers_.clear();
    split_rows_.clear();
    page_starts_.clear();
    segment_reads_.clear();
    state_count_ = 0;
    for (const int page : batch.pages) {
        cache_.check(page);
        cache_.touch(page, device_.pool);
    }
    for (const Span& span : batch.spans) plan_span(span, &batch.pages[span.first_page]);
    page_starts_.push_back(int(tokens_.size()));
    share_segments();

    rotations_.reserve(tokens_.size() * shape_.dim * 4);
    queries_.reserve(tokens_.size() * shape_.heads * shape_.padded_dim * 2);
    states_.reserve(round_up(state_count_, 256) * shape_.heads * state_floats(shape_.padded_dim) * 4);
    for (size_t row = 0; row < tokens_.size(); ++row)
        write_rotation(tokens_[row].position, rotations_.data<float>() + row * shape_.dim);
}

// A long span makes enough tasks by its tokens. A short one is split by segment, so that every thread
// can stream a part of one long context, and so that sequences with a common prefix can read it together.
void Attention::plan_span(const Span& span, const int* pages) {
    const bool split = span.rows < tokens_per_item() && span.start + span.rows > kSegment;
    for (int index = 0; index < span.rows; ++index) {
        const int row = span.first_row + index, position = span.start + index,
                  segments = segments_for(position + 1);
        if (index == 0 || position % kPanel == 0) page_starts_.push_back(row);
        tokens_.push_back({position, pages[position / kPanel], split ? state_count_ : -1});
        if (split) {
            split_rows_.push_back(row);
            state_count_ += segments;
            for (int segment = 0; segment < segments; ++segment)
                segment_reads_.push_back({pages, segment, row, position + 1 >= (segment + 1) * kSegment});
            continue;
        }
        if (index % tokens_per_item() == 0) items_.push_back({pages, 0, 0, int(readers_.size()), 0});
        readers_.push_back(row);
        items_.back().readers += 1;
        items_.back().end_segment = segments;
    }
}

void Attention::share_segments() {
    const auto first_page = [](const SegmentRead& read) { return read.pages + read.segment * kSegmentPages; };
    std::ranges::sort(segment_reads_, {}, [&](const SegmentRead& read) {
        return std::tuple(*first_page(read), !read.whole, read.row);
    });
    const SegmentRead* leader = nullptr;
    for (const SegmentRead& read : segment_reads_) {
        const bool joins =
            leader && leader->segment == read.segment && items_.back().readers < tokens_per_item() &&
            (leader->pages == read.pages ||
             (leader->whole && read.whole &&
              std::equal(first_page(read), first_page(read) + kSegmentPages, first_page(*leader))));
        if (!joins) {
            leader = &read;
            items_.push_back({read.pages, read.segment, read.segment + 1, int(readers_.size()), 0});
        }
        readers_.push_back(read.row);
        items_.back().readers += 1;
    }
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
void Attention::store(int layer, const float* qkv, size_t stride) {
    constexpr int kAhead = 3;
    const int blocks = int(page_starts_.size()) - 1, tasks = shape_.kv_heads * blocks;
    device_.pool.run(tasks, [&](int task, int thread) {
        const int kv_head = task / blocks, block = task % blocks;
        if (task + kAhead < tasks)
            prefetch_slot(layer, (task + kAhead) / blocks, page_starts_[(task + kAhead) % blocks]);
        for (int row = page_starts_[block]; row < page_starts_[block + 1]; ++row) {
            if (row + kAhead < page_starts_.back()) prefetch_heads(qkv + (row + kAhead) * stride, kv_head);
            const TokenStore token{qkv + row * stride,
                                   rotations_.data<float>() + size_t(row) * shape_.dim,
                                   kv_head,
                                   queries_.data() + size_t(row) * shape_.heads * shape_.padded_dim * 2,
                                   cache_.at(tokens_[row].page, layer, kv_head),
                                   tokens_[row].position % kPanel};
            device_.kernels.store_token(shape_, token, device_.scratch(thread));
        }
    });
}

float* Attention::split_state(int row, int segment, int head) const {
    return states_.data<float>() + (size_t(tokens_[row].first_state + segment) * shape_.heads + head) *
                                       state_floats(shape_.padded_dim);
}

// Lists the pages of a segment that any of the item's readers sees, and returns their number.
int Attention::find_pages(const Item& item, int segment, int layer, int kv_head,
                          const uint8_t** pages) const {
    int last = 0;
    for (int reader = 0; reader < item.readers; ++reader)
        last = std::max(last, tokens_[readers_[item.first_reader + reader]].position);
    const int count = std::min(kSegmentPages, last / kPanel + 1 - segment * kSegmentPages);
    for (int page = 0; page < count; ++page)
        pages[page] = cache_.at(item.pages[segment * kSegmentPages + page], layer, kv_head);
    return count;
}

void Attention::run_item(int task, int layer, float* output, size_t stride, uint8_t* scratch) const {
    const int item_count = int(items_.size()), kv_head = task / item_count, dim = shape_.padded_dim;
    const Item& item = items_[task % item_count];
    const int* const rows = &readers_[item.first_reader];
    const bool split = tokens_[rows[0]].first_state >= 0;
    float* const own_states = reinterpret_cast<float*>(scratch + attention_scratch_bytes(dim));

    // More than one round only when a single token's query heads outnumber a pass's rows.
    for (int first = 0; first < item.readers * group(); first += kAttentionRows) {
        const int count = std::min(kAttentionRows, item.readers * group() - first);
        Query queries[kAttentionRows];
        float* outputs[kAttentionRows];
        for (int index = 0; index < count; ++index) {
            const int row = rows[(first + index) / group()],
                      head = kv_head * group() + (first + index) % group();
            queries[index] = {
                queries_.data() + (size_t(row) * shape_.heads + head) * dim * 2, tokens_[row].position + 1,
                split ? split_state(row, item.first_segment, head) : own_states + index * state_floats(dim)};
            outputs[index] = output + row * stride + head * shape_.dim;
        }
        int blind = 0;  // leading queries that end before the segment starts
        for (int segment = item.first_segment; segment < item.end_segment; ++segment) {
            while (queries[blind].visible <= segment * kSegment) ++blind;
            const uint8_t *pages[kSegmentPages], *next_pages[kSegmentPages];
            int next_count = 0;
            if (segment + 1 < item.end_segment) {
                next_count = find_pages(item, segment + 1, layer, kv_head, next_pages);
            } else if (task + 1 < item_count * shape_.kv_heads) {
                const Item& next = items_[(task + 1) % item_count];
                next_count = find_pages(next, next.first_segment, layer, (task + 1) / item_count, next_pages);
            }
            const SegmentPass pass{dim,
                                   queries + blind,
                                   count - blind,
                                   pages,
                                   find_pages(item, segment, layer, kv_head, pages),
                                   segment * kSegment,
                                   segment > item.first_segment,
                                   {next_pages, next_count, head_page_bytes(dim)}};
            device_.kernels.attend(pass, scratch);
        }
        for (int index = 0; !split && index < count; ++index)
            device_.kernels.finish_head(shape_, queries[index].state, 1, 0, outputs[index]);
    }
}

void Attention::attend(int layer, float* output, size_t stride, Upcoming upcoming) {
    const auto run = [&](int task, int thread) {
        run_item(task, layer, output, stride, device_.scratch(thread));
    };
    device_.pool.run(int(items_.size()) * shape_.kv_heads, run, upcoming);

    const int rows = int(split_rows_.size());
    const auto merge = [&](int task, int) {
        const int row = split_rows_[task % rows], kv_head = task / rows;
        for (int head = kv_head * group(); head < (kv_head + 1) * group(); ++head) {
            device_.kernels.finish_head(
                shape_, split_state(row, 0, head), segments_for(tokens_[row].position + 1),
                shape_.heads * state_floats(shape_.padded_dim), output + row * stride + head * shape_.dim);
        }
    };
    device_.pool.run(rows * shape_.kv_heads, merge, upcoming);
}

}  // namespace tokenloom
