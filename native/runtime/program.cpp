#include "runtime/program.h"

namespace tokenloom {

void Program::set_groups(GroupSizes sizes, int pages) {
    if (work_.attention || head_) throw std::logic_error("the cache groups come first");
    if (pages < 1) throw std::invalid_argument("the cache groups need a page");
    work_.pages = PagePool(sizes);
    work_.pages.allocate(pages);
}

void Program::bound_logits(float scale, std::optional<float> cap) {
    if (cap && !(*cap > 0)) throw std::invalid_argument("a cap on the logits must be positive");
    logit_scale_ = scale;
    logit_cap_ = cap;
}

void Program::set_attention(bool causal, std::vector<LayerHeads> layers, int pages) {
    if (work_.attention || head_) throw std::logic_error("the attention's layers come once, before the head");
    if (layers.empty() || (causal && pages < 1))
        throw std::invalid_argument("attention needs a layer and a page");
    if (!causal && work_.pages.has_groups())
        throw std::invalid_argument("cache groups need causal attention");
    work_.attention.emplace(device(), work_.pages, causal, std::move(layers));
    if (causal) work_.pages.allocate(pages);
}

Value Program::add_slot(int width) {
    if (width < 1) throw std::invalid_argument("a slot needs a width");
    device().reserve_scratch(row_scratch_bytes(width));
    work_.slots.push_back({width, {}});
    return {int(work_.slots.size()) - 1, 0, width};
}

void Program::add_op(std::unique_ptr<Op> op) {
    if (head_) throw std::logic_error("ops come before the head");
    if (op->needs_all_rows()) last_op_on_all_rows_ = ops_.size();
    ops_.push_back(std::move(op));
}

void Program::set_head(std::optional<Linear> head, Value input, RowNorm norm, std::optional<Split> split) {
    if (head_) throw std::logic_error("a program has one head");
    if (ops_.empty()) throw std::logic_error("a program needs an op");
    work_.check(input, norm.width());
    if (head) work_.check(input, head->input_width());
    if (split && !(head && head->output_width() == split->own()))
        throw std::invalid_argument("a split does not fit its head");
    for (const auto& op : ops_) op->join(work_);
    head_.emplace(Head{std::move(head), input, std::move(norm), std::move(split)});
}

void Program::check_complete() const {
    if (!head_) throw std::logic_error("the program is not complete");
}

int Program::vocab_size() const {
    check_complete();
    if (!head_->linear) throw std::invalid_argument("the model has no output weights, so it gives no logits");
    return head_->split ? head_->split->whole() : head_->linear->output_width();
}

void Program::add_adapter(int64_t number, const std::vector<LowRank>& parts) {
    check_complete();
    work_.adapters.add(number, Adapter(work_.linears, parts));
}

void Program::forward(const Batch& batch) {
    work_.stopwatch.lap("");
    const int rows = int(batch.tokens.size());
    result_count_ = 0;
    work_.drafts.clear();
    for (size_t index = 0; index < batch.outputs.size(); ++index) {
        if (batch.outputs[index] <= (index ? batch.outputs[index - 1] : -1) || batch.outputs[index] >= rows) {
            throw std::out_of_range("output rows must ascend within the step");
        }
    }
    check_complete();
    if (keeps_pages()) {
        work_.pages.plan(batch, device().pool);
        try {
            run_ops(batch);
        } catch (...) {
            work_.drafts.clear();  // the layers have not all kept their rows
            throw;
        }
        results_ = work_[head_->input];
    } else {
        run_in_groups(batch);
    }
    result_count_ = int(batch.outputs.size());
}

void Program::accept(const std::vector<std::pair<int, int>>& counts) {
    if (!group_sizes().state_pages) return;
    work_.stopwatch.lap("");
    const std::vector<Draft> drafts = work_.drafts.accept(counts);
    for (const auto& op : ops_) op->accept(work_, drafts);
}

// An encoder's steps are long and its layers thin, so a whole step's rows would leave the caches between
// ops. A few spans at a time go through all the layers instead.
void Program::run_in_groups(const Batch& batch) {
    const size_t least_rows = 128 * std::max(2, device().pool.threads()), width = hidden_size();
    gathered_.reserve(batch.outputs.size() * width * 4);
    results_ = {gathered_.data<float>(), width};
    size_t span = 0, output = 0;
    while (span < batch.spans.size()) {
        Batch group;
        const int first_row = batch.spans[span].first_row;
        for (; span < batch.spans.size() && group.tokens.size() < least_rows; ++span) {
            Span& added = group.spans.emplace_back(batch.spans[span]);
            const auto tokens =
                batch.tokens.begin() + std::exchange(added.first_row, int(group.tokens.size()));
            group.tokens.insert(group.tokens.end(), tokens, tokens + added.rows);
        }
        const FloatRows results = results_.from(output);
        for (; output < batch.outputs.size() && batch.outputs[output] - first_row < int(group.tokens.size());
             ++output)
            group.outputs.push_back(batch.outputs[output] - first_row);
        const int rows = run_ops(group);
        const FloatRows finished = work_[head_->input];
        device().pool.run(rows,
                          [&](int row, int) { std::copy_n(finished.row(row), width, results.row(row)); });
        work_.stopwatch.lap("copy");
    }
}

// Returns how many rows hold results.
int Program::run_ops(const Batch& batch) {
    int rows = int(batch.tokens.size());
    work_.adapters.plan(batch);
    if (!work_.kept_rows.empty()) work_.drafts.plan(batch);
    if (work_.attention) work_.attention->plan(batch);
    for (Slot& slot : work_.slots) slot.memory.reserve(round_up(rows, 64) * row_stride(slot.width) * 4);
    work_.stopwatch.lap("plan");

    for (size_t index = 0; index < ops_.size() && rows > 0; ++index) {
        ops_[index]->run(work_, {batch, rows, weights_from(index + 1)});
        if (index != last_op_on_all_rows_) continue;
        keep_only(batch.outputs);
        rows = int(batch.outputs.size());
    }
    return rows;
}

// Once the pages hold all that they keep, rows whose results nobody wants have nothing left to give.
void Program::keep_only(const std::vector<int>& rows) {
    for (const Slot& slot : work_.slots) {
        const FloatRows all = slot.rows();
        for (size_t index = 0; index < rows.size(); ++index) {
            if (size_t(rows[index]) != index) std::copy_n(all.row(rows[index]), slot.width, all.row(index));
        }
    }
    work_.adapters.keep_only(rows);
}

Upcoming Program::weights_from(size_t op) const {
    for (; op < ops_.size(); ++op) {
        if (const std::optional<Upcoming> weights = ops_[op]->weights()) return *weights;
    }
    return head_->linear ? head_->linear->weights() : Upcoming{};
}

FloatRows Program::final_rows(int first, int count) {
    check_complete();
    if (first < 0 || count < 1 || count > result_count_ - first)
        throw std::out_of_range("the rows are not among the last step's outputs");
    return results_.from(first);
}

FloatRows Program::logits(int first, int count) {
    work_.stopwatch.lap("");
    const FloatRows input = final_rows(first, count);
    // Reserved at once for the usual most, so that an earlier view is stale at worst, never dangling.
    logits_.reserve(round_up(count, 256) * row_stride(vocab_size()) * 4);
    const FloatRows output{logits_.data<float>(), row_stride(vocab_size())};
    head_->linear->prepare(device(), input, count, work_.prepared);
    work_.stopwatch.lap("prepare");
    const std::optional<Split>& split = head_->split;
    if (split) own_logits_.reserve(round_up(count, 256) * row_stride(split->own()) * 4);
    const FloatRows own = split ? FloatRows{own_logits_.data<float>(), row_stride(split->own())} : output;
    head_->linear->multiply(device(), work_.prepared, own, weights_from(0));
    if (logit_cap_ || logit_scale_ != 1) bound(own, count, head_->linear->output_width());
    work_.stopwatch.lap("head");
    if (split) {
        split->gather(device(), own, count, split->group().shard() ? FloatRows{} : output);
        work_.stopwatch.lap("gather");
    }
    return output;
}

void Program::bound(FloatRows logits, int rows, int width) {
    constexpr int kRun = 8192;
    const int runs = int(ceil_div(width, kRun));
    const float cap = logit_cap_.value_or(1);
    device().pool.run(rows * runs, [&](int task, int) {
        const int first = task % runs * kRun;
        float* const values = logits.row(task / runs) + first;
        device().kernels.activate_run(logit_cap_ ? Activation::tanh : Activation::none, values,
                                      std::min(kRun, width - first), logit_scale_ / cap, cap, values);
    });
}

void Program::hidden_states(int first, int count, float* states) {
    const FloatRows input = final_rows(first, count);
    head_->norm.apply(device(), input, count, {states, size_t(hidden_size())}, false);
}

void Program::raw_states(int first, int count, float* states) {
    const FloatRows input = final_rows(first, count);
    const size_t width = hidden_size();
    for (int row = 0; row < count; ++row) std::copy_n(input.row(row), width, states + row * width);
}

PagePool& Program::checked_pool(std::span<const int> pages) {
    check_complete();
    if (!keeps_pages()) throw std::out_of_range("the model keeps no KV pages");
    for (const int page : pages) work_.pages.check(page);
    return work_.pages;
}

void Program::retained(std::span<const int> pages, int start, int count, float* rows) {
    if (start < 0 || count < 0 || size_t(start) + count > pages.size() * kPanel)
        throw std::out_of_range("the positions outrun their pages");
    for (int row = 0; row < count; ++row) {
        const int position = start + row;
        checked_pool(pages.subspan(position / kPanel, 1));
        work_.retained.value().read(pages[position / kPanel], position,
                                    rows + size_t(row) * retained_width());
    }
}

void Program::copy_page(int source, int target) {
    checked_pool({}).copy(source, target, device().pool);
    if (work_.retained) work_.retained->copy(source, target);
}

size_t Program::row_bytes(CacheGroup group) {
    const bool retains = work_.retained && group == CacheGroup::full;
    return checked_pool({}).row_bytes(group) + (retains ? work_.retained->page_bytes() : 0);
}

size_t Program::row_count(std::span<const int> pages, CacheGroup group) {
    const size_t each = checked_pool(pages).page_count(group);
    if (!each) throw std::invalid_argument("the model has no such cache group");
    if (pages.size() % each) throw std::invalid_argument("the pages are not whole blocks or states");
    return pages.size() / each;
}

void Program::read_pages(std::span<const int> pages, uint8_t* rows, CacheGroup group) {
    const size_t bytes = row_bytes(group), own_bytes = work_.pages.row_bytes(group);
    device().pool.run(int(row_count(pages, group)), [&](size_t index, int) {
        uint8_t* const row = rows + index * bytes;
        work_.pages.read(group, &pages[index * work_.pages.page_count(group)], row);
        if (bytes > own_bytes) std::ranges::copy(work_.retained->bytes(pages[index]), row + own_bytes);
    });
}

void Program::write_pages(std::span<const int> pages, const uint8_t* rows, CacheGroup group) {
    const size_t count = row_count(pages, group), each = work_.pages.page_count(group);
    const size_t bytes = row_bytes(group), own_bytes = work_.pages.row_bytes(group);
    for (size_t index = 0; index < count; ++index)
        work_.pages.claim(group, &pages[index * each], device().pool);
    device().pool.run(int(count), [&](size_t index, int) {
        const uint8_t* const row = rows + index * bytes;
        work_.pages.write(group, &pages[index * each], row);
        if (bytes > own_bytes)
            std::copy(row + own_bytes, row + bytes, work_.retained->bytes(pages[index]).begin());
    });
}

void Program::release() {
    result_count_ = 0;
    for (Slot& slot : work_.slots) slot.memory.release();
    work_.pages.release();
    work_.drafts.clear();
    for (Buffer& rows : work_.kept_rows) rows.release();
    work_.delta_rows.release();
    work_.masks.release();
    if (work_.attention) work_.attention->release();
    if (work_.retained) work_.retained->release();
    work_.adapters.release();
    work_.prepared.release();
    work_.mixture.release();
    gathered_.release();
    logits_.release();
    own_logits_.release();
    device().release_scratch();
}

}  // namespace tokenloom
