// The ops that keep a state for each sequence.
#pragma once

#include "ops/convolution.h"
#include "ops/delta_rule.h"
#include "runtime/op.h"

namespace tokenloom {

class ConvolutionOp : public Op {
  public:
    ConvolutionOp(Convolution convolution, Value input, Value output)
        : convolution_(std::move(convolution)), input_(input), output_(output) {}

    void join(Workspace& work) override {
        work.check(input_, convolution_.width());
        work.check_whole_slot(output_, convolution_.width());
        convolution_.join(work.pages);
        kept_ = work.add_kept_rows();
    }
    void run(Workspace& work, const Step& step) const override {
        convolution_.run(*work.device, work.pages, step.batch, work.drafts, work[input_], work[output_],
                         work.kept_rows[kept_]);
        work.stopwatch.lap("convolution");
    }
    void accept(Workspace& work, std::span<const Draft> drafts) const override {
        convolution_.accept(*work.device, work.pages, drafts, work.kept_rows[kept_]);
        work.stopwatch.lap("convolution");
    }
    bool needs_all_rows() const override { return true; }

  private:
    Convolution convolution_;
    Value input_, output_;
    size_t kept_ = 0;
};

class DeltaRuleOp : public Op {
  public:
    DeltaRuleOp(DeltaRule rule, Value values, Value queries, Value keys, Value decays, Value writes,
                Value output)
        : rule_(std::move(rule)),
          values_(values),
          queries_(queries),
          keys_(keys),
          decays_(decays),
          writes_(writes),
          output_(output) {}

    void join(Workspace& work) override {
        for (const Value value : {values_, output_}) work.check(value, rule_.value_width());
        for (const Value value : {queries_, keys_}) work.check(value, rule_.key_width());
        for (const Value value : {decays_, writes_}) work.check(value, rule_.heads());
        rule_.join(*work.device, work.pages);
        kept_ = work.add_kept_rows();
    }
    void run(Workspace& work, const Step& step) const override {
        rule_.run(*work.device, work.pages, step.batch, work.drafts,
                  {work[values_], work[queries_], work[keys_], work[decays_], work[writes_]}, work[output_],
                  work.delta_rows, work.kept_rows[kept_], step.upcoming);
        work.stopwatch.lap("delta rule");
    }
    void accept(Workspace& work, std::span<const Draft> drafts) const override {
        rule_.accept(*work.device, work.pages, drafts, work.kept_rows[kept_]);
        work.stopwatch.lap("delta rule");
    }
    bool needs_all_rows() const override { return true; }

  private:
    DeltaRule rule_;
    Value values_, queries_, keys_, decays_, writes_, output_;
    size_t kept_ = 0;
};

}  // namespace tokenloom
