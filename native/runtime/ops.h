// The ops of a program: each connects a piece of native/ops to the values that it reads and writes.
#pragma once

#include "ops/indexer.h"
#include "ops/lookup.h"
#include "runtime/elementwise_ops.h"
#include "runtime/recurrent_ops.h"

namespace tokenloom {

class LookupOp : public Op {
  public:
    LookupOp(Lookup lookup, Value output) : lookup_(std::move(lookup)), output_(output) {}

    void join(Workspace& work) override {
        work.check_whole_slot(output_, lookup_.width());
        work.device->reserve_scratch(lookup_.scratch_bytes());
    }
    void run(Workspace& work, const Step& step) const override {
        lookup_.run(*work.device, step.batch, work[output_]);
        work.stopwatch.lap("embed");
    }
    bool needs_all_rows() const override { return true; }

  private:
    Lookup lookup_;
    Value output_;
};

class SuppliedOp : public Op {
  public:
    // If `optional`, a span may bring fewer rows than it has tokens, and the rest are zeros.
    explicit SuppliedOp(Value output, bool optional = false) : output_(output), optional_(optional) {}

    void join(Workspace& work) override { work.check(output_, output_.width); }
    void run(Workspace& work, const Step& step) const override {
        const size_t width = output_.width;
        for (const Span& span : step.batch.spans) {
            const size_t given = span.supplied.size() / width, rows = span.rows;
            if (span.supplied.size() % width || given > rows || (given < rows && !optional_))
                throw std::invalid_argument("supplied rows do not fit their span");
            const FloatRows output = work[output_].from(span.first_row);
            for (size_t row = 0; row < given; ++row)
                std::copy_n(&span.supplied[row * width], width, output.row(row));
            for (size_t row = given; row < rows; ++row) std::fill_n(output.row(row), width, 0.0f);
        }
        work.stopwatch.lap("copy");
    }
    bool needs_all_rows() const override { return true; }

  private:
    Value output_;
    bool optional_;
};

// Each token's id less `base`, in every column.
class TokenIdsOp : public Op {
  public:
    TokenIdsOp(int base, Value output) : base_(base), output_(output) {}

    void join(Workspace& work) override { work.check(output_, output_.width); }
    void run(Workspace& work, const Step& step) const override {
        for (int row = 0; row < step.rows; ++row)
            std::fill_n(work[output_].row(row), output_.width,
                        float(int64_t{step.batch.tokens[row]} - base_));
        work.stopwatch.lap("embed");
    }
    bool needs_all_rows() const override { return true; }

  private:
    int base_;
    Value output_;
};

// Has the program's maker compute a value, on the calling thread.
class CallOp : public Op {
  public:
    using Function = std::function<void(int rows, FloatRows input, FloatRows output)>;

    CallOp(std::string name, Function function, Value input, Value output)
        : name_(std::move(name)), function_(std::move(function)), input_(input), output_(output) {}

    void join(Workspace& work) override {
        for (const Value value : {input_, output_}) work.check(value, value.width);
    }
    void run(Workspace& work, const Step& step) const override {
        function_(step.rows, work[input_], work[output_]);
        work.stopwatch.lap(name_);
    }

  private:
    std::string name_;
    Function function_;
    Value input_, output_;
};

// A norm that is narrower than the value is applied to each run of its width, such as each head.
class CopyOp : public Op {
  public:
    CopyOp(RowNorm norm, Value input, Value output, bool adds)
        : norm_(std::move(norm)), input_(input), output_(output), adds_(adds) {}

    void join(Workspace& work) override {
        work.check(input_, int(round_up(input_.width, norm_.width())));
        work.check(output_, input_.width);
    }
    void run(Workspace& work, const Step& step) const override {
        norm_.apply(*work.device, work[input_], step.rows, work[output_], adds_,
                    input_.width / norm_.width());
        work.stopwatch.lap("copy");
    }

  private:
    RowNorm norm_;
    Value input_, output_;
    bool adds_;
};

// Adapters number a program's linear ops in the order in which they were added.
class LinearOp : public Op {
  public:
    LinearOp(std::string name, Linear linear, Value input, Value output)
        : name_(std::move(name)), linear_(std::move(linear)), input_(input), output_(output) {}

    void join(Workspace& work) override {
        work.check(input_, linear_.input_width());
        work.check_whole_slot(output_, linear_.output_width());
        number_ = int(work.linears.size());
        work.linears.push_back(&linear_);
    }
    void run(Workspace& work, const Step& step) const override {
        const Deltas deltas = work.adapters.deltas(number_);
        linear_.prepare(*work.device, work[input_], step.rows, work.prepared, deltas);
        work.stopwatch.lap("prepare");
        linear_.multiply(*work.device, work.prepared, work[output_], step.upcoming, deltas);
        work.stopwatch.lap(name_);
    }
    std::optional<Upcoming> weights() const override { return linear_.weights(); }

  private:
    std::string name_;
    Linear linear_;
    Value input_, output_;
    int number_ = 0;
};

// The router reads `routed` if that is given, and otherwise what the experts read.
class MixtureOp : public Op {
  public:
    MixtureOp(std::string name, Mixture mixture, Value input, Value output, bool adds = true,
              std::optional<Value> routed = {})
        : name_(std::move(name)),
          mixture_(std::move(mixture)),
          input_(input),
          routed_(routed.value_or(input)),
          output_(output),
          adds_(adds) {}

    void join(Workspace& work) override {
        work.check(routed_, mixture_.routed_width());
        for (const Value value : {input_, output_}) work.check(value, mixture_.width());
        work.device->reserve_scratch(mixture_.scratch_bytes());
    }
    void run(Workspace& work, const Step& step) const override {
        mixture_.run(*work.device, work[routed_], work[input_], work[output_], adds_, step.rows,
                     work.prepared, work.mixture, step.upcoming);
        work.stopwatch.lap(name_);
    }
    std::optional<Upcoming> weights() const override { return mixture_.weights(); }

  private:
    std::string name_;
    Mixture mixture_;
    Value input_, routed_, output_;
    bool adds_;
};

// Chooses the keys of the next attention op.
class SelectOp : public Op {
  public:
    SelectOp(Indexer indexer, Value queries, Value keys)
        : indexer_(std::move(indexer)), queries_(queries), keys_(keys) {}

    void join(Workspace& work) override {
        work.check(queries_, indexer_.query_width());
        work.check(keys_, indexer_.dim());
        if (!(work.attention && work.attention->causal()) || std::exchange(work.masks_next_attention, true))
            throw std::invalid_argument("each selection needs a layer of causal attention");
        indexer_.join(work.pages);
    }
    void run(Workspace& work, const Step& step) const override {
        indexer_.run(*work.device, work.pages, step.batch, work[queries_], work[keys_], work.masks);
        work.stopwatch.lap("select keys");
    }
    bool needs_all_rows() const override { return true; }

  private:
    Indexer indexer_;
    Value queries_, keys_;
};

// `layer` counts the layers that `Program::set_attention` was given. One that reads another's KV has no
// keys and values.
class AttentionOp : public Op {
  public:
    AttentionOp(int layer, Value queries, std::optional<Value> keys, std::optional<Value> values,
                Value output)
        : layer_(layer), queries_(queries), keys_(keys), values_(values), output_(output) {}

    void join(Workspace& work) override {
        if (!work.attention) throw std::logic_error("the attention's layers are not set");
        const LayerHeads& heads = work.attention->heads(layer_);
        if (bool(keys_) != !heads.reads_layer || bool(values_) != bool(keys_))
            throw std::invalid_argument("a layer has keys and values exactly if it stores them");
        for (const Value value : {queries_, output_}) work.check(value, heads.queries * heads.dim);
        if (keys_)
            for (const Value value : {*keys_, *values_}) work.check(value, heads.keys * heads.dim);
        is_masked_ = std::exchange(work.masks_next_attention, false);
        if (is_masked_ && (heads.window || heads.mutual || !heads.distance_bias.empty()))
            throw std::invalid_argument("a layer with a selection has no window, bias or mutual rows");
    }
    void run(Workspace& work, const Step& step) const override {
        work.attention->store(layer_, work[queries_], keys_ ? work[*keys_] : FloatRows{},
                              values_ ? work[*values_] : FloatRows{});
        work.stopwatch.lap("store kv");
        work.attention->attend(layer_, is_masked_ ? &work.masks : nullptr, work[output_], step.upcoming);
        work.stopwatch.lap("attention");
    }
    bool needs_all_rows() const override { return true; }

  private:
    int layer_;
    Value queries_;
    std::optional<Value> keys_, values_;
    Value output_;
    bool is_masked_ = false;
};

class RetainOp : public Op {
  public:
    explicit RetainOp(Value input) : input_(input) {}

    void join(Workspace& work) override {
        work.check(input_, input_.width);
        if (work.retained || !(work.attention && work.attention->causal()))
            throw std::invalid_argument("a program retains one value at most, and only in KV pages");
        work.retained.emplace(input_.width, work.pages.pages());
    }
    void run(Workspace& work, const Step& step) const override {
        for (const Span& span : step.batch.spans) {
            for (int row = 0; row < span.rows; ++row) {
                const int position = span.start + row;
                work.retained->write(step.batch.pages[span.first_page + position / kPanel], position,
                                     work[input_].row(span.first_row + row));
            }
        }
        work.stopwatch.lap("copy");
    }
    bool needs_all_rows() const override { return true; }

  private:
    Value input_;
};

class GatherOp : public Op {
  public:
    GatherOp(Split split, Value input, Value output, bool adds)
        : split_(std::move(split)), input_(input), output_(output), adds_(adds) {}

    void join(Workspace& work) override {
        work.check(input_, split_.own());
        work.check(output_, split_.whole());
    }
    void run(Workspace& work, const Step& step) const override {
        split_.gather(*work.device, work[input_], step.rows, work[output_], adds_);
        work.stopwatch.lap("gather");
    }

  private:
    Split split_;
    Value input_, output_;
    bool adds_;
};

}  // namespace tokenloom
