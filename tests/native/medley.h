// Every op that a Llama lacks, in one model. It has one thin layer of each, since the emulator is slow.
#pragma once

#include <array>

#include "seeded.h"

namespace tokenloom {

class Medley {
  public:
    Medley(const char* isa, int threads, Format format, bool causal)
        : device_(std::make_shared<Device>(threads, isa)),
          program_(device_),
          format_(format),
          causal_(causal) {
        const Value x = program_.add_slot(kHidden), y = program_.add_slot(kHidden),
                    qkv = program_.add_slot(kQkv);
        const Value attended = program_.add_slot(kHeads * kDim), inner = program_.add_slot(kInner);
        for (const LookupBy by : {LookupBy::token, LookupBy::position, LookupBy::segment}) add_lookup(by, x);
        program_.add(CopyOp(norm(kHidden, true), x, y, false));
        program_.add(CopyOp(norm(kHidden, false), y, x, true));
        program_.add(LinearOp("qkv", linear(kQkv, kHidden, false, false, Activation::none), x, qkv));
        for (int layer = 0; layer < 2; ++layer) {
            program_.add(attention_op(layer, qkv, attended));
            program_.add(
                LinearOp("out", linear(kHidden, kHeads * kDim, false, true, Activation::none), attended, x));
        }
        if (causal) program_.add(RetainOp(x));
        using enum Activation;
        for (const Activation activation : {gelu, silu, gelu_tanh, relu, tanh}) {
            const bool gated = (activation == silu || activation == gelu_tanh) == causal;
            program_.add(LinearOp(
                "up", linear(gated ? 2 * kInner : kInner, kHidden, gated, false, activation), x, inner));
            program_.add(LinearOp("down", linear(kHidden, kInner, false, true, none), inner, x));
        }
        add_mixture(x);
        LayerHeads first{kHeads, 1, kDim, {random_.around(0.3f, 4), 1.1}, 0.3}, second{kHeads, 1, kDim};
        first.query_norm = norm(kDim, false);
        first.key_norm = norm(kDim, false);
        if (causal) first.window = 70, second.window = 3;
        program_.set_attention(causal, {first, second}, 16);
        program_.set_head({}, x, norm(kHidden, true));
        add_adapters();
    }

    uint64_t run() {
        if (!causal_) {
            step({{0, 1, 0, 0}, {0, 260, 0, 0}, {0, 33, 0, 0}});
            program_.release();
            step({{0, 7, 0, 0}, {0, 2, 0, 0}, {0, 12, 0, 0}});
            return digest_.value;
        }
        // Windows that start before a segment's end and after it, both for long spans and for split ones.
        for (const auto& [start, rows] : {std::pair(0, 250), {250, 30}, {280, 2}, {282, 43}, {325, 2}})
            step({{0, rows, start, 0}});
        std::vector<uint8_t> page(program_.row_bytes());
        program_.read_pages(std::array{9}, page.data());
        for (const uint8_t byte : page) digest_.add(byte);
        program_.write_pages(std::array{15}, page.data());
        std::vector<float> retained(3 * kHidden);
        program_.retained(std::array{15}, 4, 3, retained.data());
        digest_.add(retained.data(), int(retained.size()));
        return digest_.value;
    }

  private:
    static constexpr int kHidden = 38, kInner = 21, kHeads = 2, kDim = 11, kQkv = (kHeads + 2) * kDim;
    static constexpr int kTableRows = 327, kExperts = 18;

    RowNorm norm(int width, bool layer_norm) {
        const auto gains = random_.around(1, width), shifts = random_.around(0, layer_norm ? width : 0);
        return RowNorm(gains, 1e-5f, layer_norm, shifts);
    }

    Linear linear(int outputs, int width, bool gated, bool adds, Activation activation) {
        const auto matrix = random_matrix(device_, format_, outputs, width, gated, random_, digest_);
        const auto bias = random_.around(0, outputs);
        return Linear(matrix, norm(width, !adds), bias, adds, activation);
    }

    void add_lookup(LookupBy by, Value output) {
        const auto values = random_.around(0, kTableRows * kHidden);
        const Rows rows{reinterpret_cast<const uint8_t*>(values.data()), Dtype::f32, kTableRows, kHidden};
        Lookup::Source source = std::make_shared<Table>(device_, rows);
        const auto gains = random_.around(1, kHidden);
        if (by == LookupBy::position) {  // rounds float32 to bfloat16 as it packs
            source = std::make_shared<Matrix>(device_, Format::bf16, kTableRows, kHidden, false);
            std::get<0>(source)->pack({rows}, gains);
        }
        program_.add(LookupOp(Lookup(source, gains, by), output));
    }

    void add_mixture(Value total) {
        std::vector<Linear> ups, downs;
        for (int expert = 0; expert < kExperts; ++expert) {
            ups.push_back(linear(2 * kInner, kHidden, true, false, Activation::silu));
            downs.push_back(linear(kHidden, kInner, false, false, Activation::none));
        }
        const Linear router = linear(kExperts, kHidden, false, false, Activation::none);
        program_.add(MixtureOp("experts", Mixture(router, ups, downs, 3, causal_), total, total));
    }

    // Parts that share a vector of lanes, an output that is added on, and both halves of a gated layer.
    void add_adapters() {
        const auto values = random_.around(0, 64 * 64);
        const auto part = [&](int layer, int width, int first, int outputs, int rank) {
            return LowRank{layer,
                           first,
                           outputs,
                           rank,
                           std::span(values).first(rank * width),
                           std::span(values).last(outputs * rank)};
        };
        const int gated = causal_ ? 5 : 3;
        program_.add_adapter(1, {part(0, kHidden, 0, 22, 3), part(0, kHidden, 33, 11, 17),
                                 part(1, kHeads * kDim, 0, kHidden, 8)});
        program_.add_adapter(2, {part(0, kHidden, 22, 11, 1), part(gated, kHidden, 0, kInner, 9),
                                 part(gated, kHidden, kInner, kInner, 16)});
    }

    void step(std::vector<Span> spans) {
        Batch batch;
        for (Span& span : spans) {
            span.first_row = int(batch.tokens.size());
            span.adapter = ++spans_run_ % 3;
            span.second_segment = 5;
            for (int row = 0; row < span.rows; ++row)
                batch.tokens.push_back(int(random_.bits() % kTableRows));
        }
        batch.spans = spans;
        if (causal_) batch.pages = {3, 1, 2, 0, 4, 5, 6, 7, 8, 9, 10};
        const int rows = int(batch.tokens.size());
        for (int row = 0; row < rows; row += 1 + rows / 16) batch.outputs.push_back(row);
        program_.forward(batch);
        std::vector<float> states(batch.outputs.size() * kHidden);
        program_.hidden_states(0, int(batch.outputs.size()), states.data());
        digest_.add(states.data(), int(states.size()));
    }

    Random random_;
    Digest digest_;
    std::shared_ptr<Device> device_;
    Program program_;
    Format format_;
    bool causal_;
    int spans_run_ = 0;
};

}  // namespace tokenloom
