// Runs seeded, oddly shaped models through every usable instruction set and prints a digest of the bits
// of each. It needs no Python, so it also runs under sanitizers and in an emulator. Its arguments are the
// numbers of threads to try. Before them, --brief prints a dash for all but a few small models, and
// --isa=NAME tries one set alone, which may be the model of AMX.
#include <cstdio>

#include "coded.h"
#include "hybrid.h"
#include "medley.h"

namespace tokenloom {
Kernels amx_model_kernels();
}

using namespace tokenloom;

namespace {

struct Shape {
    int vocab, hidden, inner, heads, kv_heads, dim;
    KvFormat kv_format = KvFormat::bf16;
};

void build(Program& program, const std::shared_ptr<Device>& device, Format format, const Shape& shape,
           Random& random, Digest& digest) {
    const auto linear = [&](int outputs, int width, bool gated, bool adds) {
        const auto matrix = random_matrix(device, format, outputs, width, gated, random, digest);
        const auto gains = random.around(1, width), bias = random.around(0, adds ? 0 : outputs);
        return Linear(matrix, RowNorm(gains, adds ? std::nullopt : std::optional(1e-5f)), bias, adds,
                      gated ? Activation::silu : Activation::none);
    };
    const int qkv_width = (shape.heads + 2 * shape.kv_heads) * shape.dim,
              heads_width = shape.heads * shape.dim;
    const Value x = program.add_slot(shape.hidden), qkv = program.add_slot(qkv_width);
    const Value attended = program.add_slot(heads_width), inner = program.add_slot(shape.inner);
    const auto table = random_matrix(device, format, shape.vocab, shape.hidden, false, random, digest);
    program.add(LookupOp(Lookup(table, random.around(1, shape.hidden), LookupBy::token), x));
    for (int layer = 0; layer < 2; ++layer) {
        program.add(LinearOp("qkv", linear(qkv_width, shape.hidden, false, false), x, qkv));
        program.add(attention_op(layer, qkv, attended));
        program.add(LinearOp("out", linear(shape.hidden, heads_width, false, true), attended, x));
        program.add(LinearOp("gate/up", linear(2 * shape.inner, shape.hidden, true, false), x, inner));
        program.add(LinearOp("down", linear(shape.hidden, shape.inner, false, true), inner, x));
    }
    LayerHeads heads{shape.heads, shape.kv_heads, shape.dim, {random.around(0.3f, shape.dim / 2)}};
    heads.kv_format = shape.kv_format;
    program.set_attention(true, {heads, heads}, 16);
    const Linear head = linear(shape.vocab, shape.hidden, false, false);
    program.set_head(head, x, RowNorm(random.around(1, shape.hidden), 1e-5f));
}

void step(Program& program, Device& device, const std::vector<std::vector<int>>& tables, int start, int rows,
          Random& random, Digest& digest) {
    Batch batch;
    for (const auto& table : tables) {
        batch.spans.push_back({int(batch.tokens.size()), rows, start, int(batch.pages.size()), {}, {}});
        batch.pages.insert(batch.pages.end(), table.begin(), table.begin() + ceil_div(start + rows, kPanel));
        for (int row = 0; row < rows; ++row)
            batch.tokens.push_back(int(random.bits() % program.vocab_size()));
    }
    for (int row = 0; row < int(batch.tokens.size()); row += 1 + rows / 16) batch.outputs.push_back(row);
    program.forward(batch);

    const int count = int(batch.outputs.size()), vocab = program.vocab_size();
    std::vector<float> states(size_t(count) * program.hidden_size());
    program.hidden_states(0, count, states.data());
    digest.add(states.data(), int(states.size()));
    const FloatRows logits = program.logits(0, count);
    const FlushDenormals flush;
    device.reserve_scratch(round_up(vocab, 16) * 4);
    for (int row = 0; row < count; ++row) {
        const float* const values = logits.data + row * logits.stride;
        const float normalizer = device.kernels.log_normalizer(values, vocab);
        digest.add(values, vocab);
        digest.add(&normalizer, 1);
        for (Draw draw : {Draw{0, -1, 1, 0, 0, 0, 0}, Draw{1, -1, 1, 0, 0, 0, 0}, Draw{2, 7, 1, 0, 0, 1, 0},
                          Draw{0.7, -1, 0.6, 0.02, 0, 0, 9}}) {
            draw.seed = random.bits();
            digest.add(device.kernels.sample(values, vocab, draw, device.scratch(0)));
        }
    }
}

uint64_t run(const char* isa, int threads, Format format, const Shape& shape) {
    Random random;
    Digest digest;
    const auto device = std::make_shared<Device>(threads, isa);
    Program program(device);
    build(program, device, format, shape, random, digest);

    // Every tile height, then a chunk across a segment's end, then two sequences that share a segment.
    const std::vector<int> first{3, 1, 2, 0, 4, 5, 6, 7, 8, 9}, second{3, 1, 2, 0, 4, 5, 6, 7, 15, 10};
    int start = 0;
    for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 179})
        step(program, *device, {first}, std::exchange(start, start + rows), rows, random, digest);
    program.copy_page(8, 15);
    for (const int rows : {1, 3, 20})
        step(program, *device, {first, second}, std::exchange(start, start + rows), rows, random, digest);
    return digest.value;
}

}  // namespace

int main(int count, char** arguments) {
    bool brief = false;
    std::string only;
    std::vector<int> thread_counts;
    for (const std::string argument : std::span(arguments, count).subspan(1)) {
        if (argument == "--brief") brief = true;
        else if (argument.starts_with("--isa=")) only = argument.substr(6);
        else thread_counts.push_back(std::stoi(argument));
    }
    if (only == "amx-model") usable_kernels().push_back(amx_model_kernels());
    const auto print = [&](Format format, bool small, const auto& digest) {
        if (brief && !(small && (format == Format::bf12 || format == Format::int8))) std::printf(" -");
        else std::printf(" %016llx", static_cast<unsigned long long>(digest()));
    };
    const Shape shapes[] = {{203, 128, 192, 3, 1, 64}, {77, 70, 41, 4, 2, 18}};
    for (const Kernels& kernels : usable_kernels()) {
        if (!only.empty() && only != kernels.isa) continue;
        for (const int threads : thread_counts) {
            std::printf("%s %d", kernels.isa, threads);
            for (const Format format :
                 {Format::f32, Format::f16, Format::bf16, Format::bf12, Format::int8, Format::int4}) {
                for (const Shape& shape : shapes)
                    print(format, shape.hidden < 100,
                          [&] { return run(kernels.isa, threads, format, shape); });
            }
            for (const auto& kind : {std::pair(Format::f32, false),
                                     {Format::int8, false},
                                     {Format::bf12, true},
                                     {Format::int4, true}})
                print(kind.first, true,
                      [&] { return Medley(kernels.isa, threads, kind.first, kind.second).run(); });
            print(Format::int8, true, [&] { return Hybrid(kernels.isa, threads).run(); });
            print(Format::int8, true, [&] { return CodedCheck(kernels.isa, threads).run_joined(); });
            for (int format = int(Format::fp8); format <= int(kLastFormat); ++format)
                print(Format(format), false,
                      [&] { return CodedCheck(kernels.isa, threads).run(Format(format)); });
            for (const Shape& shape : {Shape{77, 70, 41, 4, 1, 18, KvFormat::int8},
                                       {77, 70, 41, 1, 1, 96, KvFormat::int8},
                                       {77, 70, 41, 3, 1, 64, KvFormat::int8}})
                print(Format::int8, shape.dim < 32,
                      [&] { return run(kernels.isa, threads, Format::int8, shape); });
            std::printf("\n");
        }
    }
}
