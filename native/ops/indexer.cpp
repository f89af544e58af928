#include "ops/indexer.h"

#include <cstring>
#include <functional>

namespace tokenloom {
namespace {

constexpr int kMostHeads = 1024, kMostDim = 4096;

int units_of(int dim) { return int(round_up(dim, kInputMultiple)) / 2; }

int checked_dim(int dim, int block) {
    if (dim < 1 || dim > kMostDim || block < 1 || kPanel % block)
        throw std::invalid_argument("an indexer has an impossible shape");
    return dim;
}

// Sets the bits of some positions that lie in one page.
void show(uint32_t* mask, int first, int count) {
    if (count) mask[first / kPanel] |= ~uint32_t{0} >> (kPanel - count) << first % kPanel;
}

}  // namespace

// One thread's memory for an item. With a null `memory` it only counts the bytes.
struct Indexer::Scratch {
    Scratch(uint8_t* memory, int dim, int queries, size_t ranked) {
        const auto take = [&](size_t size) {
            const size_t offset = std::exchange(bytes, bytes + round_up(size, kLine));
            return memory ? memory + offset : nullptr;
        };
        const auto floats = [&](size_t count) { return reinterpret_cast<float*>(take(count * 4)); };
        kernel = take(row_scratch_bytes(dim));
        head = floats(2 * dim);
        panel = take(size_t(units_of(dim)) * kPanelRow);
        const size_t stride = size_t(queries) * kMostInputLines * kLine;
        inputs = {take(stride * units_of(dim) / kChunkUnits), stride, floats(queries),
                  reinterpret_cast<int32_t*>(floats(queries))};
        products = floats(size_t(queries) * kPanel);
        ranks = reinterpret_cast<uint64_t*>(take(ranked * 8));
    }

    size_t bytes = 0;
    uint8_t *kernel, *panel;
    float *head, *products;  // a turned head is followed by its rotation
    Activations inputs;
    uint64_t* ranks;  // for each row and block: the score's bits, above those that make a tie go to the first
};

Indexer::Indexer(int heads, int dim, int block, int chosen, Rotary rotary)
    : heads_(heads),
      dim_(checked_dim(dim, block)),
      block_(block),
      chosen_(chosen),
      rotary_(std::move(rotary)),
      plain_(std::vector<float>(dim_, 1)) {
    if (heads < 1 || heads > kMostHeads || chosen < 1 || !rotary_.fits(dim) || !rotary_.axes.empty())
        throw std::invalid_argument("an indexer has an impossible shape");
}

// As in a panel, a row for each unit with a lane for each key, but only as many lanes as a page has blocks.
size_t Indexer::page_bytes(int dim, int block) {
    const size_t units = units_of(checked_dim(dim, block));
    return units * (kPanel / block) * 4;
}

void Indexer::join(PagePool& pages) {
    piece_ = pages.add_piece(CacheGroup::full, page_bytes(dim_, block_), true);
    pages.allocate(pages.pages());  // they may have grown
}

void Indexer::store_key(const float* key, int block, uint8_t* page, float* scratch) const {
    const int lanes = kPanel / block_;
    rotary_.write({block * block_, {}}, scratch + dim_);
    rotary_.turn(key, dim_, scratch + dim_, scratch);
    const auto half = [&](int index) { return index < dim_ ? uint32_t{to_bf16(scratch[index])} : 0; };
    for (int unit = 0; unit < units_of(dim_); ++unit) {
        const int low = unit / kChunkUnits * 2 * kChunkUnits + unit % kChunkUnits;
        const uint32_t pair = half(low) | half(low + kChunkUnits) << 16;
        std::memcpy(page + (unit * lanes + block % lanes) * 4, &pair, 4);
    }
}

// The keys of several pages are brought together as one panel, which all the item's heads then multiply.
void Indexer::score(Device& device, const PagePool& pages, const int* table, const Item& item,
                    FloatRows queries, const Scratch& scratch) const {
    const int start = item.span->start + item.first, blocks = blocks_before(start + item.count - 1);
    for (int row = 0; row < item.count; ++row) {
        rotary_.write({start + row, {}}, scratch.head + dim_);
        for (int head = 0; head < heads_; ++head) {
            rotary_.turn(queries.row(row) + head * dim_, dim_, scratch.head + dim_, scratch.head);
            device.kernels.prepare(plain_.preparation(Arithmetic::bf16), scratch.head, scratch.inputs,
                                   row * heads_ + head, nullptr, scratch.kernel);
        }
    }
    Product product{};
    product.format = Format::bf16;
    product.panel.chunks = scratch.panel;
    product.chunks = units_of(dim_) / kChunkUnits;
    product.input = scratch.inputs;
    product.rows = item.count * heads_;
    product.activation = Activation::relu;
    product.output = scratch.products;
    product.output_stride = kPanel;

    const int lanes = kPanel / block_;
    for (int first = 0; first < blocks; first += kPanel) {
        const int count = std::min(kPanel, blocks - first);
        for (int lane = 0; lane < count; lane += lanes) {
            const uint8_t* const page = pages.at(CacheGroup::full, table + (first + lane) / lanes, piece_);
            for (int unit = 0; unit < units_of(dim_); ++unit)
                std::memcpy(scratch.panel + unit * kPanelRow + lane * 4, page + unit * lanes * 4, lanes * 4);
        }
        device.kernels.multiply(product, scratch.kernel);
        for (int row = 0; row < item.count; ++row) {
            float totals[kPanel] = {};
            for (int head = row * heads_; head < (row + 1) * heads_; ++head)
                for (int lane = 0; lane < kPanel; ++lane)
                    totals[lane] += scratch.products[head * kPanel + lane];
            uint64_t* const ranks = scratch.ranks + size_t(row) * blocks + first;
            for (int lane = 0; lane < count; ++lane)  // no score is negative, so their bits keep their order
                ranks[lane] = uint64_t{std::bit_cast<uint32_t>(totals[lane])} << 32 | ~uint32_t(first + lane);
        }
    }
}

void Indexer::choose(uint64_t* ranks, int position, uint32_t* mask) const {
    const int blocks = blocks_before(position);
    if (blocks > chosen_) std::nth_element(ranks, ranks + chosen_, ranks + blocks, std::greater());
    for (int index = 0; index < std::min(blocks, chosen_); ++index)
        show(mask, (blocks > chosen_ ? int(~uint32_t(ranks[index])) : index) * block_, block_);
    show(mask, blocks * block_, (position + 1) % block_);
}

void Indexer::run(Device& device, const PagePool& pages, const Batch& batch, FloatRows queries,
                  FloatRows keys, KeyMasks& masks) const {
    const int item_rows = std::max(1, kAttentionRows / heads_);
    std::vector<Item> items;
    size_t ranked = 0;
    for (const Span& span : batch.spans) {
        for (int first = 0; first < span.rows; first += item_rows)
            items.push_back({&span, first, std::min(item_rows, span.rows - first)});
        const size_t blocks = blocks_before(span.start + span.rows - 1);
        ranked = std::max(ranked, blocks * std::min(item_rows, span.rows));
    }
    const auto scratch_in = [&](uint8_t* memory) {
        return Scratch(memory, dim_, item_rows * heads_, ranked);
    };
    device.reserve_scratch(scratch_in(nullptr).bytes);
    masks.clear(batch);

    device.pool.run(int(items.size()), [&](int task, int thread) {
        const auto& [span, first, count] = items[task];
        for (int row = first; row < first + count; ++row) {
            const int position = span->start + row;
            if ((position + 1) % block_) continue;
            const int* const page = &batch.pages[span->first_page + position / kPanel];
            store_key(keys.row(span->first_row + row), position / block_,
                      pages.at(CacheGroup::full, page, piece_), scratch_in(device.scratch(thread)).head);
        }
    });
    device.pool.run(int(items.size()), [&](int task, int thread) {
        const Item& item = items[task];
        const int first_row = item.span->first_row + item.first, start = item.span->start + item.first;
        const int blocks = blocks_before(start + item.count - 1);
        const Scratch scratch = scratch_in(device.scratch(thread));
        if (blocks > chosen_)
            score(device, pages, &batch.pages[item.span->first_page], item, queries.from(first_row), scratch);
        for (int row = 0; row < item.count; ++row)
            choose(scratch.ranks + size_t(row) * blocks, start + row, masks.row(first_row + row));
    });
}

}  // namespace tokenloom
