// Recording a program. Whatever a step relies on is checked here, once.
#include "runtime/program.h"

namespace tokenloom {

int Program::add_slot(int width) {
    if (width < 1) throw std::invalid_argument("a slot needs a width");
    device_->reserve_scratch(row_scratch_bytes(width));
    slots_.push_back({width, {}});
    return int(slots_.size()) - 1;
}

void Program::check_slot(int slot, int width) const {
    if (slots_.at(slot).width != width) throw std::invalid_argument("an op does not have its slot's width");
}

void Program::add(Op op, bool on_all_rows) {
    if (attention_ || head_) throw std::logic_error("ops come before the attention's shape and the head");
    if (on_all_rows) last_op_on_all_rows_ = ops_.size();
    ops_.push_back(std::move(op));
}

void Program::add_lookup(Lookup lookup, int output) {
    check_slot(output, lookup.width());
    device_->reserve_scratch(lookup.scratch_bytes());
    add(LookupOp{std::move(lookup), output}, true);
}

int Program::add_linear(std::string name, Linear linear, int input, int output) {
    check_slot(input, linear.input_width());
    check_slot(output, linear.output_width());
    add(LinearOp{std::move(name), std::move(linear), linears_, input, output}, false);
    return linears_++;
}

void Program::add_mixture(std::string name, Mixture mixture, int total) {
    check_slot(total, mixture.width());
    device_->reserve_scratch(mixture.scratch_bytes());
    add(MixtureOp{std::move(name), std::move(mixture), total}, false);
}

void Program::add_attention(int input, int output) {
    add(AttentionOp{layers_, input, output}, true);
    ++layers_;
}

void Program::add_supplied(int output) {
    if (size_t(output) >= slots_.size()) throw std::out_of_range("there is no such slot");
    add(SuppliedOp{output}, true);
}

void Program::add_copy(int input, int output, int column, RowNorm norm, bool adds) {
    check_slot(input, norm.width());
    if (column < 0 || column > slots_.at(output).width - norm.width())
        throw std::invalid_argument("a copy does not fit its slot");
    add(CopyOp{input, output, column, std::move(norm), adds}, false);
}

void Program::add_retain(int input) { add(RetainOp{input}, true); }

void Program::add_gather(Split split, int input, int output, bool adds) {
    check_slot(input, split.own());
    check_slot(output, split.whole());
    add(GatherOp{std::move(split), input, output, adds}, false);
}

void Program::set_attention(int heads, int kv_heads, int dim, bool causal, std::vector<LayerHeads> layers,
                            int pages) {
    if (attention_ || head_) throw std::logic_error("the attention's shape comes once, before the head");
    if (layers_ < 1 || layers.size() != size_t(layers_) || (causal && pages < 1))
        throw std::invalid_argument("attention needs heads for each of its layers, and a page");
    attention_.emplace(*device_, heads, kv_heads, dim, causal, std::move(layers), pages);
}

void Program::set_head(std::optional<Linear> head, int input, RowNorm norm, std::optional<Split> split) {
    if (head_) throw std::logic_error("a program has one head");
    if (ops_.empty()) throw std::logic_error("a program needs an op");
    check_slot(input, norm.width());
    if (head) check_slot(input, head->input_width());
    if (split && !(head && head->output_width() == split->own()))
        throw std::invalid_argument("a split does not fit its head");
    const RetainOp* retain = nullptr;
    for (const Op& any_op : ops_) {
        if (const auto* op = std::get_if<AttentionOp>(&any_op)) {
            check_slot(op->input, attention_.value().input_width());
            check_slot(op->output, attention_.value().output_width());
        } else if (const auto* op = std::get_if<RetainOp>(&any_op)) {
            if (std::exchange(retain, op) || !keeps_pages())
                throw std::invalid_argument("a program retains one value at most, and only in KV pages");
        }
    }
    if (retain) retained_.emplace(slots_.at(retain->input).width, attention_->cache().pages());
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
    std::vector<const Linear*> linears;
    for (const Op& any_op : ops_) {
        if (const auto* op = std::get_if<LinearOp>(&any_op)) linears.push_back(&op->linear);
    }
    adapters_.add(number, Adapter(linears, parts));
}

}  // namespace tokenloom
