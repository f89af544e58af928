// The Python face of the core. Lists and buffers are checked here; the GIL is released for the work.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "program.h"

namespace nb = nanobind;
using namespace tokenloom;

namespace {

using Vector = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Embeds = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Logits = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
using RawRows = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using NumpyFloats = nb::ndarray<nb::numpy, float>;
using DrawFields = std::tuple<size_t, double, int64_t, double, double, uint64_t, uint64_t, uint64_t>;
using Released = nb::call_guard<nb::gil_scoped_release>;

std::span<const float> span_of(const Vector& vector) { return {vector.data(), vector.size()}; }

Rows rows_of(const RawRows& raw, Dtype dtype) {
    return {raw.data(), dtype, int(raw.shape(0)), int(raw.shape(1) / (dtype == Dtype::f32 ? 4 : 2))};
}

NumpyFloats to_numpy(std::vector<float> values, std::initializer_list<size_t> shape) {
    auto* const owned = new std::vector<float>(std::move(values));
    return {owned->data(), shape, nb::capsule(owned, [](void* vector) noexcept {
                delete static_cast<std::vector<float>*>(vector);
            })};
}

const float* logit_row(const Logits& logits, size_t row) {
    if (row >= logits.shape(0) || logits.shape(1) < 1 || logits.stride(1) != 1)
        throw std::out_of_range("there is no such row of logits");
    return logits.data() + int64_t(row) * logits.stride(0);
}

void forward(Program& program, nb::sequence spans, std::vector<int> outputs) {
    Batch batch;
    batch.outputs = std::move(outputs);
    std::vector<Embeds> held;
    for (const nb::handle item : spans) {
        const auto fields = nb::cast<nb::tuple>(item);
        const auto tokens = nb::cast<nb::list>(fields[0]), pages = nb::cast<nb::list>(fields[2]);
        Span span{int(batch.tokens.size()),
                  int(tokens.size()),
                  nb::cast<int>(fields[1]),
                  int(batch.pages.size()),
                  {},
                  {}};
        const size_t page_count = ceil_div(size_t(span.start) + span.rows, kPanel);
        if (span.rows < 1 || span.start < 0 || page_count > pages.size())
            throw std::out_of_range("a span is empty or outruns its pages");
        for (const nb::handle token : tokens) batch.tokens.push_back(nb::cast<int>(token));
        for (size_t index = 0; index < page_count; ++index)
            batch.pages.push_back(nb::cast<int>(pages[index]));
        const auto optional_rows = [&](size_t field) -> std::span<const float> {
            if (fields.size() <= field || nb::handle(fields[field]).is_none()) return {};
            held.push_back(nb::cast<Embeds>(fields[field]));
            return {held.back().data(), held.back().size()};
        };
        span.embeds = optional_rows(3);
        span.supplied = optional_rows(4);
        batch.spans.push_back(span);
    }
    const nb::gil_scoped_release released;
    program.forward(batch);
}

NumpyFloats logits(Program& program, int first, int count) {
    FloatRows rows;
    {
        const nb::gil_scoped_release released;
        rows = program.logits(first, count);
    }
    return {rows.data,
            {size_t(count), size_t(program.vocab_size())},
            nb::find(&program),
            {int64_t(rows.stride), 1}};
}

template <void (Program::*read)(int, int, float*)>
NumpyFloats final_states(Program& program, int first, int count) {
    std::vector<float> states(size_t(std::max(count, 0)) * program.hidden_size());
    (program.*read)(first, count, states.data());
    return to_numpy(std::move(states), {size_t(count), size_t(program.hidden_size())});
}

NumpyFloats retained(Program& program, const std::vector<int>& pages, int start, int count) {
    std::vector<float> rows(size_t(std::max(count, 0)) * program.retained_width());
    program.retained(pages, start, count, rows.data());
    return to_numpy(std::move(rows), {size_t(count), size_t(program.retained_width())});
}

std::vector<int> sample(Device& device, const Logits& logits, const std::vector<DrawFields>& draws) {
    for (const DrawFields& draw : draws) logit_row(logits, std::get<0>(draw));
    device.reserve_scratch(round_up(logits.shape(1), 16) * 4);
    std::vector<int> tokens(draws.size());
    device.pool.run(int(draws.size()), [&](int index, int thread) {
        const auto [row, temperature, top_k, top_p, min_p, seed, sample_index, position] = draws[index];
        const Draw draw{temperature, top_k, top_p, min_p, seed, sample_index, position};
        tokens[index] =
            device.kernels.sample(logit_row(logits, row), int(logits.shape(1)), draw, device.scratch(thread));
    });
    return tokens;
}

std::vector<float> log_normalizers(Device& device, const Logits& logits, const std::vector<size_t>& rows) {
    for (const size_t row : rows) logit_row(logits, row);
    std::vector<float> results(rows.size());
    device.pool.run(int(rows.size()), [&](int index, int) {
        results[index] = device.kernels.log_normalizer(logit_row(logits, rows[index]), int(logits.shape(1)));
    });
    return results;
}

// Both return the work done a second, on all threads.
template <class Work>
double rate(Device& device, int tasks, const Work& work) {
    std::vector<double> done(tasks);
    const auto start = std::chrono::steady_clock::now();
    device.pool.run(tasks, [&](int task, int) { done[task] = work(task); });
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    double total = 0;
    for (const double amount : done) total += amount;
    return total / seconds.count();
}

double read_rate(Device& device, const RawRows& memory, size_t prefetch_distance) {
    const size_t bytes = memory.shape(1) / kLine * kLine;
    return rate(device, int(memory.shape(0)), [&](int task) {
        device.kernels.read_memory(memory.data() + task * memory.shape(1), bytes, prefetch_distance);
        return double(bytes);
    });
}

double multiply_rate(Device& device, Format format) {
    return rate(device, 64 * device.pool.threads(),
                [&](int) { return device.kernels.multiply_only(arithmetic_of(format), 1 << 17); });
}

}  // namespace

NB_MODULE(_core, module) {
    using namespace nb::literals;
    module.attr("PAGE_TOKENS") = kPanel;
    module.def("usable_isas", [] {
        std::vector<std::string> names;
        for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->isa);
        return names;
    });
    module.def("head_page_bytes", [](int dim) { return head_page_bytes(int(round_up(dim, kPanel))); });

    nb::enum_<Dtype>(module, "Dtype")
        .value("f32", Dtype::f32)
        .value("f16", Dtype::f16)
        .value("bf16", Dtype::bf16);
    nb::enum_<Format>(module, "Format")
        .value("f32", Format::f32)
        .value("f16", Format::f16)
        .value("bf16", Format::bf16)
        .value("bf12", Format::bf12)
        .value("int8", Format::int8)
        .value("int4", Format::int4);

    nb::class_<Device>(module, "Device")
        .def(nb::init<int, const std::string&>(), "threads"_a, "isa"_a = "")
        .def_prop_ro("isa", [](const Device& device) { return device.kernels.isa; })
        .def_prop_ro("threads", [](const Device& device) { return device.pool.threads(); })
        .def("sample", sample)
        .def("log_normalizers", log_normalizers)
        .def("read_rate", read_rate)
        .def("multiply_rate", multiply_rate)
        .def("measure", [](Device& device, const RawRows& raw, Dtype dtype, const Vector& gains) {
            const Energies energies = measure(device, rows_of(raw, dtype), span_of(gains));
            return std::pair(to_numpy(energies.rows, {energies.rows.size()}),
                             to_numpy(energies.columns, {energies.columns.size()}));
        });

    nb::class_<Matrix>(module, "Matrix")
        .def(nb::init<std::shared_ptr<Device>, Format, int, int, bool>())
        .def_prop_ro("format", &Matrix::format)
        .def_prop_ro("outputs", &Matrix::outputs)
        .def_prop_ro("width", &Matrix::width)
        .def_prop_ro("bytes",
                     [](Matrix& matrix) {
                         return nb::ndarray<nb::numpy, uint8_t>(matrix.bytes().data(),
                                                                {matrix.bytes().size()});
                     })
        .def("pack", [](Matrix& matrix, const std::vector<RawRows>& parts, Dtype dtype, const Vector& gains) {
            std::vector<Rows> rows;
            for (const RawRows& part : parts) rows.push_back(rows_of(part, dtype));
            const nb::gil_scoped_release released;
            matrix.pack(rows, span_of(gains));
        });

    nb::class_<Linear>(module, "Linear")
        .def(
            "__init__",
            [](Linear* self, std::shared_ptr<Matrix> matrix, const Vector& gains,
               std::optional<float> epsilon, const Vector& bias, bool adds) {
                new (self) Linear(std::move(matrix), span_of(gains), epsilon, span_of(bias), adds);
            },
            "matrix"_a, "gains"_a, "epsilon"_a.none(), "bias"_a, "adds"_a);

    nb::class_<Program>(module, "Program")
        .def(nb::init<std::shared_ptr<Device>>())
        .def("add_slot", &Program::add_slot)
        .def("add_embedding",
             [](Program& program, std::shared_ptr<Matrix> table, const Vector& gains, int output) {
                 program.add_embedding(std::move(table), span_of(gains), output);
             })
        .def("add_linear", &Program::add_linear)
        .def("add_attention", &Program::add_attention)
        .def("add_supplied", &Program::add_supplied)
        .def(
            "add_copy",
            [](Program& program, int input, int output, int column, const Vector& gains,
               std::optional<float> epsilon) {
                program.add_copy(input, output, column, span_of(gains), epsilon);
            },
            "input"_a, "output"_a, "column"_a, "gains"_a, "epsilon"_a.none())
        .def("add_retain", &Program::add_retain)
        .def("set_attention", &Program::set_attention)
        .def(
            "set_head",
            [](Program& program, const Linear& head, int input, const Vector& norm,
               std::optional<float> epsilon) { program.set_head(head, input, span_of(norm), epsilon); },
            "head"_a, "input"_a, "norm"_a, "epsilon"_a.none())
        .def("forward", forward)
        .def("logits", logits, nb::rv_policy::reference)
        .def("hidden_states", final_states<&Program::hidden_states>)
        .def("raw_states", final_states<&Program::raw_states>)
        .def("retained", retained)
        .def("copy_page", &Program::copy_page, Released())
        .def("take_timings", &Program::take_timings);
}
