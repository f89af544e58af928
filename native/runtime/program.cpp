// Running a program, and what it keeps between steps.
#include "runtime/program.h"

namespace tokenloom {

void Program::forward(const Batch& batch) {
    stopwatch.lap("");
    const int rows = int(batch.tokens.size());
    result_count_ = 0;
    for (size_t index = 0; index < batch.outputs.size(); ++index) {
        if (batch.outputs[index] <= (index ? batch.outputs[index - 1] : -1) || batch.outputs[index] >= rows) {
            throw std::out_of_range("output rows must ascend within the step");
        }
    }
    check_complete();
    if (keeps_pages()) {
        run_ops(batch);
        results_ = slots_[head_->input].rows();
    } else {
        run_in_groups(batch);
    }
    result_count_ = int(batch.outputs.size());
}

// An encoder's steps are long and its layers thin, so a whole step's rows would leave the caches between
// ops. A few spans at a time go through all the layers instead.
void Program::run_in_groups(const Batch& batch) {
    const size_t least_rows = 128 * std::max(2, device_->pool.threads()), width = hidden_size();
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
        run_ops(group);
        const FloatRows finished = slots_[head_->input].rows();
        device_->pool.run(rows_,
                          [&](int row, int) { std::copy_n(finished.row(row), width, results.row(row)); });
        stopwatch.lap("copy");
    }
}

void Program::run_ops(const Batch& batch) {
    const int rows = int(batch.tokens.size());
    adapters_.plan(batch);
    if (attention_) attention_->plan(batch);
    for (Slot& slot : slots_) slot.memory.reserve(round_up(rows, 64) * row_stride(slot.width) * 4);
    rows_ = rows;
    stopwatch.lap("plan");

    for (size_t index = 0; index < ops_.size() && rows_ > 0; ++index) {
        std::visit([&](const auto& op) { run(op, {batch, weights_from(index + 1)}); }, ops_[index]);
        if (index == last_op_on_all_rows_) keep_only(batch.outputs);
    }
}

void Program::run(const LookupOp& op, const Turn& turn) {
    op.lookup.run(*device_, turn.batch, slots_[op.output].rows());
    stopwatch.lap("embed");
}

void Program::run(const LinearOp& op, const Turn& turn) {
    const Deltas deltas = adapters_.deltas(op.number);
    op.linear.prepare(*device_, slots_[op.input].rows(), rows_, prepared_, deltas);
    stopwatch.lap("prepare");
    op.linear.multiply(*device_, prepared_, slots_[op.output].rows(), turn.upcoming, deltas);
    stopwatch.lap(op.name);
}

void Program::run(const MixtureOp& op, const Turn& turn) {
    op.mixture.run(*device_, slots_[op.total].rows(), rows_, prepared_, mixture_workspace_, turn.upcoming);
    stopwatch.lap(op.name);
}

void Program::run(const AttentionOp& op, const Turn& turn) {
    attention_->store(op.layer, slots_[op.input].rows());
    stopwatch.lap("store kv");
    attention_->attend(op.layer, slots_[op.output].rows(), turn.upcoming);
    stopwatch.lap("attention");
}

void Program::run(const SuppliedOp& op, const Turn& turn) {
    const FloatRows output = slots_[op.output].rows();
    const size_t width = slots_[op.output].width;
    for (const Span& span : turn.batch.spans) {
        if (span.supplied.size() != span.rows * width)
            throw std::invalid_argument("supplied rows do not fit their span");
        for (int row = 0; row < span.rows; ++row)
            std::copy_n(&span.supplied[row * width], width, output.row(span.first_row + row));
    }
    stopwatch.lap("copy");
}

void Program::run(const CopyOp& op, const Turn&) {
    const auto [data, stride] = slots_[op.output].rows();
    op.norm.apply(*device_, slots_[op.input].rows(), rows_, {data + op.column, stride}, op.adds);
    stopwatch.lap("copy");
}

void Program::run(const RetainOp& op, const Turn& turn) {
    const FloatRows input = slots_[op.input].rows();
    for (const Span& span : turn.batch.spans) {
        for (int row = 0; row < span.rows; ++row) {
            const int position = span.start + row;
            retained_->write(turn.batch.pages[span.first_page + position / kPanel], position,
                             input.row(span.first_row + row));
        }
    }
    stopwatch.lap("copy");
}

void Program::run(const GatherOp& op, const Turn&) {
    op.split.gather(*device_, slots_[op.input].rows(), rows_, slots_[op.output].rows(), op.adds);
    stopwatch.lap("gather");
}

// Once the pages hold all that they keep, rows whose results nobody wants have nothing left to give.
void Program::keep_only(const std::vector<int>& rows) {
    for (const Slot& slot : slots_) {
        const FloatRows all = slot.rows();
        for (size_t index = 0; index < rows.size(); ++index) {
            if (size_t(rows[index]) != index) std::copy_n(all.row(rows[index]), slot.width, all.row(index));
        }
    }
    adapters_.keep_only(rows);
    rows_ = int(rows.size());
}

Upcoming Program::weights_from(size_t op) const {
    for (; op < ops_.size(); ++op) {
        if (const auto* next = std::get_if<LinearOp>(&ops_[op])) return next->linear.weights();
        if (const auto* next = std::get_if<MixtureOp>(&ops_[op])) return next->mixture.weights();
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
    stopwatch.lap("");
    const FloatRows input = final_rows(first, count);
    // Reserved at once for the usual most, so that an earlier view is stale at worst, never dangling.
    logits_.reserve(round_up(count, 256) * row_stride(vocab_size()) * 4);
    const FloatRows output{logits_.data<float>(), row_stride(vocab_size())};
    head_->linear->prepare(*device_, input, count, prepared_);
    stopwatch.lap("prepare");
    const std::optional<Split>& split = head_->split;
    if (split) own_logits_.reserve(round_up(count, 256) * row_stride(split->own()) * 4);
    const FloatRows own = split ? FloatRows{own_logits_.data<float>(), row_stride(split->own())} : output;
    head_->linear->multiply(*device_, prepared_, own, weights_from(0));
    stopwatch.lap("head");
    if (split) {
        split->gather(*device_, own, count, split->group().rank() ? FloatRows{} : output);
        stopwatch.lap("gather");
    }
    return output;
}

void Program::hidden_states(int first, int count, float* states) {
    const FloatRows input = final_rows(first, count);
    head_->norm.apply(*device_, input, count, {states, size_t(hidden_size())}, false);
}

void Program::raw_states(int first, int count, float* states) {
    const FloatRows input = final_rows(first, count);
    const size_t width = hidden_size();
    for (int row = 0; row < count; ++row) std::copy_n(input.row(row), width, states + row * width);
}

KvCache& Program::checked_cache(std::span<const int> pages) {
    check_complete();
    if (!keeps_pages()) throw std::out_of_range("the model keeps no KV pages");
    for (const int page : pages) attention_->cache().check(page);
    return attention_->cache();
}

void Program::retained(std::span<const int> pages, int start, int count, float* rows) {
    if (start < 0 || count < 0 || size_t(start) + count > pages.size() * kPanel)
        throw std::out_of_range("the positions outrun their pages");
    for (int row = 0; row < count; ++row) {
        const int position = start + row;
        checked_cache(pages.subspan(position / kPanel, 1));
        retained_.value().read(pages[position / kPanel], position, rows + size_t(row) * retained_width());
    }
}

void Program::copy_page(int source, int target) {
    checked_cache({}).copy(source, target, device_->pool);
    if (retained_) retained_->copy(source, target);
}

size_t Program::page_bytes() {
    return checked_cache({}).page_bytes() + (retained_ ? retained_->page_bytes() : 0);
}

void Program::read_pages(std::span<const int> pages, uint8_t* rows) {
    const KvCache& cache = checked_cache(pages);
    const size_t bytes = page_bytes();
    device_->pool.run(int(pages.size()), [&](int index, int) {
        uint8_t* const row = rows + index * bytes;
        cache.read(pages[index], row);
        if (retained_) std::ranges::copy(retained_->bytes(pages[index]), row + cache.page_bytes());
    });
}

void Program::write_pages(std::span<const int> pages, const uint8_t* rows) {
    KvCache& cache = checked_cache(pages);
    const size_t bytes = page_bytes();
    for (const int page : pages) cache.touch(page, device_->pool);
    device_->pool.run(int(pages.size()), [&](int index, int) {
        const uint8_t* const row = rows + index * bytes;
        cache.write(pages[index], row);
        if (retained_)
            std::copy(row + cache.page_bytes(), row + bytes, retained_->bytes(pages[index]).begin());
    });
}

void Program::release() {
    result_count_ = 0;
    for (Slot& slot : slots_) slot.memory.release();
    if (attention_) attention_->release();
    if (retained_) retained_->release();
    adapters_.release();
    prepared_.release();
    mixture_workspace_.release();
    gathered_.release();
    logits_.release();
    own_logits_.release();
    device_->release_scratch();
}

}  // namespace tokenloom
