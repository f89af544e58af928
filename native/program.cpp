#include "program.h"

#include <algorithm>

namespace tokenloom {

int Program::add_slot(int width) {
    if (width < 1) throw std::invalid_argument("a slot needs a width");
    slots_.push_back({width, {}});
    return int(slots_.size()) - 1;
}

void Program::check_slot(int slot, int width) const {
    if (slots_.at(slot).width != width) throw std::invalid_argument("an op does not have its slot's width");
}

void Program::add_embedding(std::shared_ptr<Matrix> table, std::span<const float> gains, int output) {
    check_slot(output, table->width());
    ops_.push_back(EmbeddingOp{table, padded_vector(gains, table->width()), output});
}

void Program::add_linear(std::string name, Linear linear, int input, int output) {
    check_slot(input, linear.input_width());
    check_slot(output, linear.output_width());
    ops_.push_back(LinearOp{std::move(name), std::move(linear), input, output});
}

void Program::add_attention(int input, int output) {
    if (attention_) throw std::logic_error("the KV pool is already sized");
    last_op_on_all_rows_ = ops_.size();
    ops_.push_back(AttentionOp{layers_++, input, output});
}

void Program::add_supplied(int output) {
    if (size_t(output) >= slots_.size()) throw std::out_of_range("there is no such slot");
    last_op_on_all_rows_ = ops_.size();
    ops_.push_back(SuppliedOp{output});
}

void Program::add_copy(int input, int output, int column, std::span<const float> gains,
                       std::optional<float> epsilon) {
    const int width = slots_.at(input).width;
    if (column < 0 || column > slots_.at(output).width - width)
        throw std::invalid_argument("a copy does not fit its slot");
    device_->reserve_scratch(round_up(width, kInputMultiple) * 4);
    ops_.push_back(CopyOp{input, output, column, padded_vector(gains, width), epsilon});
}

void Program::add_retain(int input) {
    if (attention_) throw std::logic_error("the KV pool is already sized");
    last_op_on_all_rows_ = ops_.size();
    ops_.push_back(RetainOp{input});
}

void Program::set_attention(int heads, int kv_heads, int dim, std::vector<float> frequencies, int pages) {
    if (layers_ < 1 || pages < 1)
        throw std::invalid_argument("a program needs an attention layer and a page");
    attention_.emplace(*device_, layers_, heads, kv_heads, dim, std::move(frequencies), pages);
    for (const auto& any_op : ops_) {
        if (const auto* op = std::get_if<AttentionOp>(&any_op)) {
            check_slot(op->input, attention_->input_width());
            check_slot(op->output, attention_->output_width());
        } else if (const auto* op = std::get_if<RetainOp>(&any_op)) {
            if (retained_) throw std::invalid_argument("a program retains one value at most");
            retained_.emplace(slots_.at(op->input).width, pages);
        }
    }
}

void Program::set_head(Linear head, int input, std::span<const float> norm, std::optional<float> epsilon) {
    const int width = head.input_width();
    check_slot(input, width);
    head_.emplace(Head{std::move(head), input, padded_vector(norm, width), epsilon});
}

Attention& Program::ready() {
    if (!attention_ || !head_) throw std::logic_error("the program is not complete");
    return *attention_;
}

void Program::forward(const Batch& batch) {
    lap("");
    const int rows = int(batch.tokens.size());
    rows_ = 0;
    for (size_t index = 0; index < batch.outputs.size(); ++index) {
        if (batch.outputs[index] <= (index ? batch.outputs[index - 1] : -1) || batch.outputs[index] >= rows) {
            throw std::out_of_range("output rows must ascend within the step");
        }
    }
    ready().plan(batch);
    for (Slot& slot : slots_) slot.memory.reserve(round_up(rows, 64) * row_stride(slot.width) * 4);
    rows_ = rows;
    lap("plan");

    for (size_t index = 0; index < ops_.size() && rows_ > 0; ++index) {
        if (const auto* op = std::get_if<LinearOp>(&ops_[index])) {
            op->linear.prepare(*device_, slots_[op->input].rows(), rows_, prepared_);
            lap("prepare");
            op->linear.multiply(*device_, prepared_, slots_[op->output].rows(), weights_after(index));
            lap(op->name);
        } else if (const auto* op = std::get_if<AttentionOp>(&ops_[index])) {
            const FloatRows qkv = slots_[op->input].rows(), output = slots_[op->output].rows();
            attention_->store(op->layer, qkv.data, qkv.stride);
            lap("store kv");
            attention_->attend(op->layer, output.data, output.stride, weights_after(index));
            lap("attention");
        } else if (const auto* op = std::get_if<EmbeddingOp>(&ops_[index])) {
            embed(*op, batch);
            lap("embed");
        } else {
            if (const auto* op = std::get_if<CopyOp>(&ops_[index])) copy(*op);
            else if (const auto* op = std::get_if<RetainOp>(&ops_[index])) retain(*op, batch);
            else supply(std::get<SuppliedOp>(ops_[index]), batch);
            lap("copy");
        }
        if (index == last_op_on_all_rows_) keep_only(batch.outputs);
    }
}

void Program::embed(const EmbeddingOp& op, const Batch& batch) {
    const Matrix& table = *op.table;
    const FloatRows output = slots_[op.output].rows();
    const size_t width = table.width();
    if (std::ranges::any_of(batch.tokens, [&](int token) { return token < 0 || token >= table.outputs(); })) {
        throw std::out_of_range("a token is outside the vocabulary");
    }
    device_->pool.run(rows_, [&](int row, int thread) {
        float* const values = output.data + row * output.stride;
        const int token = batch.tokens[row];
        device_->kernels.unpack_row(table.format(), table.panel(token / kPanel), token % kPanel,
                                    table.width(), values, device_->scratch(thread));
        for (size_t i = 0; i < width; ++i) values[i] *= op.gains[i];
    });
    for (const Span& span : batch.spans) {
        if (span.embeds.size() % width || span.embeds.size() > span.rows * width)
            throw std::invalid_argument("embeddings do not fit their span");
        for (size_t row = 0; row < span.embeds.size() / width; ++row) {
            std::ranges::copy(span.embeds.subspan(row * width, width),
                              output.data + (span.first_row + row) * output.stride);
        }
    }
}

void Program::supply(const SuppliedOp& op, const Batch& batch) {
    const auto [data, stride] = slots_[op.output].rows();
    const size_t width = slots_[op.output].width;
    for (const Span& span : batch.spans) {
        if (span.supplied.size() != span.rows * width)
            throw std::invalid_argument("supplied rows do not fit their span");
        for (int row = 0; row < span.rows; ++row)
            std::copy_n(&span.supplied[row * width], width, data + (span.first_row + row) * stride);
    }
}

void Program::copy(const CopyOp& op) {
    const FloatRows input = slots_[op.input].rows(), output = slots_[op.output].rows();
    const Preparation how{Arithmetic::f32, slots_[op.input].width, op.gains.data(), op.epsilon.has_value(),
                          op.epsilon.value_or(0)};
    device_->pool.run(rows_, [&](int row, int thread) {
        device_->kernels.normalize(how, input.data + row * input.stride,
                                   output.data + row * output.stride + op.column, device_->scratch(thread));
    });
}

void Program::retain(const RetainOp& op, const Batch& batch) {
    const auto [data, stride] = slots_[op.input].rows();
    for (const Span& span : batch.spans) {
        for (int row = 0; row < span.rows; ++row) {
            const int position = span.start + row;
            retained_->write(batch.pages[span.first_page + position / kPanel], position,
                             data + (span.first_row + row) * stride);
        }
    }
}

void Program::retained(std::span<const int> pages, int start, int count, float* rows) {
    if (start < 0 || count < 0 || size_t(start) + count > pages.size() * kPanel)
        throw std::out_of_range("the positions outrun their pages");
    for (int row = 0; row < count; ++row) {
        const int position = start + row, page = pages[position / kPanel];
        ready().cache().check(page);
        retained_.value().read(page, position, rows + size_t(row) * retained_width());
    }
}

void Program::copy_page(int source, int target) {
    ready().cache().copy(source, target, device_->pool);
    if (retained_) retained_->copy(source, target);
}

// Once the pages hold all that they keep, rows whose results nobody wants have nothing left to give.
void Program::keep_only(const std::vector<int>& rows) {
    for (const Slot& slot : slots_) {
        const auto [data, stride] = slot.rows();
        for (size_t index = 0; index < rows.size(); ++index) {
            if (size_t(rows[index]) != index)
                std::copy_n(data + rows[index] * stride, slot.width, data + index * stride);
        }
    }
    rows_ = int(rows.size());
}

Upcoming Program::weights_after(size_t op) const {
    while (++op < ops_.size()) {
        if (const auto* next = std::get_if<LinearOp>(&ops_[op])) return next->linear.weights();
    }
    return head_->linear.weights();
}

FloatRows Program::final_rows(int first, int count) {
    ready();
    if (first < 0 || count < 1 || count > rows_ - first)
        throw std::out_of_range("the rows are not among the last step's outputs");
    const auto [data, stride] = slots_[head_->input].rows();
    return {data + first * stride, stride};
}

FloatRows Program::logits(int first, int count) {
    lap("");
    const FloatRows input = final_rows(first, count);
    // Reserved at once for the usual most, so that an earlier view is stale at worst, never dangling.
    logits_.reserve(round_up(count, 256) * row_stride(vocab_size()) * 4);
    const FloatRows output{logits_.data<float>(), row_stride(vocab_size())};
    head_->linear.prepare(*device_, input, count, prepared_);
    lap("prepare");
    head_->linear.multiply(*device_, prepared_, output, weights_after(0));
    lap("head");
    return output;
}

void Program::hidden_states(int first, int count, float* states) {
    const FloatRows input = final_rows(first, count);
    const Preparation how{Arithmetic::f32, hidden_size(), head_->norm.data(), head_->epsilon.has_value(),
                          head_->epsilon.value_or(0)};
    device_->pool.run(count, [&](int row, int thread) {
        device_->kernels.normalize(how, input.data + row * input.stride, states + size_t(row) * how.width,
                                   device_->scratch(thread));
    });
}

void Program::raw_states(int first, int count, float* states) {
    const auto [data, stride] = final_rows(first, count);
    const size_t width = hidden_size();
    for (int row = 0; row < count; ++row) std::copy_n(data + row * stride, width, states + row * width);
}

// Books the time since the last lap under `name`; an empty name only restarts the clock.
void Program::lap(const std::string& name) {
    if (!timings_) return;
    const auto now = std::chrono::steady_clock::now();
    if (!name.empty()) (*timings_)[name] += std::chrono::duration<double>(now - lap_start_).count();
    lap_start_ = now;
}

std::map<std::string, double> Program::take_timings() {
    return std::exchange(timings_, std::map<std::string, double>{}).value_or(std::map<std::string, double>{});
}

}  // namespace tokenloom
