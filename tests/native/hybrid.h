// Recurrent layers, the window and state groups, and the ops that come with them, in one thin model.
#pragma once

#include <numeric>

#include "seeded.h"

namespace tokenloom {

class Hybrid {
  public:
    Hybrid(const char* isa, int threads)
        : device_(std::make_shared<Device>(threads, isa)), program_(device_) {
        const Value x = program_.add_slot(kHidden), y = program_.add_slot(kHidden);
        const auto table = random_matrix(device_, Format::f32, kVocab, kHidden, false, random_, digest_);
        program_.add(LookupOp(Lookup(table, random_.around(4, kHidden), LookupBy::token), x));
        program_.add(LookupOp(Lookup(table, random_.around(4, kHidden), LookupBy::id), y));
        program_.add(MultiplyOp({}, y, Activation::sigmoid, x.columns(3, 2), x, true));
        add_delta_net(x);
        add_attention(x);
        add_mixture(x, y);
        program_.set_groups({kPageBytes, kWindow, 2, kStatePages}, kPages);
        LayerHeads full{2, 1, kDim}, windowed{2, 1, kDim};
        full.sinks = random_.around(1, 2);
        windowed.window = kWindow;
        windowed.stored_in = CacheGroup::window;
        program_.set_attention(true, {windowed, full, windowed}, kPages);
        program_.bound_logits(1.5f, 3);
        const Linear head = linear(kVocab, kHidden);  // compilers differ in the order of arguments
        program_.set_head(head, x, norm(kHidden));
    }

    uint64_t run() {
        std::vector<int> state(kStatePages), snapshot(kStatePages);
        std::iota(state.begin(), state.end(), 30);
        std::iota(snapshot.begin(), snapshot.end(), 30 + kStatePages);
        step(0, 2, state, {}, false);
        step(2, 258, state, {{100, snapshot}}, false);
        step(260, 5, state, {}, true);
        program_.accept({{0, 3}});
        step(263, 1, state, {}, false);
        std::vector<float> row(program_.row_bytes(CacheGroup::state) / 4);
        program_.read_pages(snapshot, reinterpret_cast<uint8_t*>(row.data()), CacheGroup::state);
        digest_.add(row.data(), int(row.size()));
        program_.write_pages(state, reinterpret_cast<uint8_t*>(row.data()), CacheGroup::state);
        step(100, 3, state, {}, false);
        return digest_.value;
    }

  private:
    static constexpr int kVocab = 45, kHidden = 38, kInner = 21, kDim = 11, kExperts = 5;
    static constexpr int kKeyDim = 19, kValueDim = 37, kValues = 2 * kValueDim,
                         kMixed = 2 * kKeyDim + kValues;
    static constexpr int kWindow = 40, kStatePages = 4, kPages = 40, kPageBytes = 5120;

    RowNorm norm(int width) { return RowNorm(random_.around(1, width), 1e-5f); }

    Linear linear(int outputs, int width, bool adds = false) {
        const auto matrix = random_matrix(device_, Format::f32, outputs, width, false, random_, digest_);
        return Linear(matrix, norm(width), {}, adds, Activation::none);
    }

    void add_delta_net(Value x) {
        const Value in = program_.add_slot(kMixed + kValues + 4), mixed = program_.add_slot(kMixed);
        const Value read = program_.add_slot(kValues), gated = program_.add_slot(kValues);
        program_.add(LinearOp("in", linear(in.width, kHidden), x, in));
        const auto taps = random_.around(0.2f, 4 * kMixed), bias = random_.around(0, kMixed);
        program_.add(
            ConvolutionOp(Convolution(kMixed, taps, bias, Activation::silu), in.columns(0, kMixed), mixed));
        const auto rates = random_.around(-0.3f, 2), biases = random_.around(0, 2);
        program_.add(DeltaRuleOp(DeltaRule({1, kKeyDim, kValueDim, {0, 0}}, rates, biases),
                                 mixed.columns(2 * kKeyDim, kValues), mixed.columns(0, kKeyDim),
                                 mixed.columns(kKeyDim, kKeyDim), in.columns(in.width - 4, 2),
                                 in.columns(in.width - 2, 2), read));
        program_.add(
            MultiplyOp(norm(kValueDim), read, Activation::silu, in.columns(kMixed, kValues), gated, false));
        program_.add(LinearOp("out", linear(kHidden, kValues, true), gated, x));
    }

    void add_attention(Value x) {
        const Value qkv = program_.add_slot(4 * kDim), turned = program_.add_slot(4 * kDim);
        const Value attended = program_.add_slot(2 * kDim), activated = program_.add_slot(2 * kDim);
        for (int layer = 0; layer < 3; ++layer) {
            program_.add(LinearOp("qkv", linear(4 * kDim, kHidden), x, qkv));
            program_.add(RotateOp(kDim, {random_.around(0.3f, 4), 1.1}, qkv, turned));
            program_.add(ScaleByPositionOp(30, 0.1, turned, qkv));
            if (layer == 1) add_selection(qkv, turned);
            program_.add(attention_op(layer, qkv, attended));
            program_.add(
                ActivateOp(layer ? Activation::gelu : Activation::sigmoid, 1.3f, attended, activated));
            program_.add(LinearOp("out", linear(kHidden, 2 * kDim, true), activated, x));
        }
    }

    void add_selection(Value qkv, Value turned) {
        const Value keys = program_.add_slot(kDim), similarity = program_.add_slot(1);
        program_.add(SimilarityOp(qkv, turned, similarity));
        program_.add(MultiplyOp({}, qkv.columns(1, kDim), Activation::sigmoid, similarity, keys, false));
        const Indexer indexer(3, kDim, 4, 5, {random_.around(0.3f, 4)});
        program_.add(SelectOp(indexer, turned.columns(2, 3 * kDim), keys));
    }

    void add_mixture(Value x, Value y) {
        const RowNorm shared = norm(kHidden);
        std::vector<Linear> ups, downs;
        for (int expert = 0; expert < kExperts; ++expert) {
            const auto matrix =
                random_matrix(device_, Format::int8, 2 * kInner, kHidden, true, random_, digest_);
            ups.emplace_back(matrix, shared, random_.around(0, 2 * kInner), false, Activation::none,
                             ClampedGate{0.7f, 1.702f});
            downs.push_back(linear(kHidden, kInner));
        }
        const Scoring scoring{true, random_.around(0, kExperts), 1e-3f, random_.around(1, kExperts)};
        const Mixture mixture(linear(kExperts, kInner), ups, downs, 2, true, {}, {}, scoring);
        program_.add(MixtureOp("experts", mixture, x, y, false, x.columns(5, kInner)));
        program_.add(CopyOp(norm(kHidden), y, x, true));
    }

    void step(int start, int rows, const std::vector<int>& state, std::vector<Snapshot> snapshots,
              bool is_draft) {
        Batch batch;
        Span& span = batch.spans.emplace_back(Span{0, rows, start, 0});
        span.state = state;
        span.snapshots = std::move(snapshots);
        span.is_draft = is_draft;
        for (int row = 0; row < rows; ++row) batch.tokens.push_back(int(random_.bits() % kVocab));
        for (int block = 0; block * kPanel < start + rows; ++block) {
            batch.pages.push_back(9 - block);
            const bool is_seen = block >= program_.group_sizes().first_seen_block(span);
            for (const int page : {10 + block, 29 - block}) batch.window_pages.push_back(is_seen ? page : -1);
        }
        for (int row = 0; row < rows; row += 1 + rows / 16) batch.outputs.push_back(row);
        program_.forward(batch);
        const FloatRows logits = program_.logits(0, int(batch.outputs.size()));
        for (size_t row = 0; row < batch.outputs.size(); ++row) digest_.add(logits.row(row), kVocab);
    }

    Random random_;
    Digest digest_;
    std::shared_ptr<Device> device_;
    Program program_;
};

}  // namespace tokenloom
