// The Python face of the core. Lists and buffers are checked here; the GIL is released for the work.
#include "bindings.h"

using namespace tokenloom;

namespace {

using Logits = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
using Order = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using DrawFields = std::tuple<size_t, double, int64_t, double, double, uint64_t, uint64_t, uint64_t>;

const float* logit_row(const Logits& logits, size_t row) {
    if (row >= logits.shape(0) || logits.shape(1) < 1 || logits.stride(1) != 1)
        throw std::out_of_range("there is no such row of logits");
    return logits.data() + int64_t(row) * logits.stride(0);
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
    const auto start = Clock::now();
    device.pool.run(tasks, [&](int task, int) { done[task] = work(task); });
    const Seconds seconds = Clock::now() - start;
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
        for (const Kernels& kernels : usable_kernels()) names.push_back(kernels.isa);
        return names;
    });
    module.def("limit_threads", limit_threads);
    nb::enum_<KvFormat>(module, "KvFormat").value("bfloat16", KvFormat::bf16).value("int8", KvFormat::int8);
    module.def("head_page_bytes",
               [](int dim, KvFormat format) { return head_page_bytes(format, int(round_up(dim, kPanel))); });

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
        .value("int4", Format::int4)
        .value("fp8", Format::fp8)
        .value("q4_0", Format::q4_0)
        .value("q4_1", Format::q4_1)
        .value("q5_0", Format::q5_0)
        .value("q5_1", Format::q5_1)
        .value("mxfp4", Format::mxfp4)
        .value("q2_k", Format::q2_k)
        .value("q3_k", Format::q3_k)
        .value("q4_k", Format::q4_k)
        .value("q5_k", Format::q5_k)
        .value("q6_k", Format::q6_k)
        .value("grouped4", Format::grouped4)
        .value("grouped4_fine", Format::grouped4_fine)
        .value("q8_0", Format::q8_0)
        .value("iq4_nl", Format::iq4_nl)
        .value("iq4_xs", Format::iq4_xs)
        .value("grouped8", Format::grouped8)
        .value("grouped8_fine", Format::grouped8_fine);

    nb::class_<Device>(module, "Device")
        .def(
            "__init__",
            [](Device* self, int threads, const std::string& isa, std::vector<std::vector<int>> cpus,
               std::vector<int> nodes) {
                new (self) Device(threads, isa, {std::move(cpus), std::move(nodes)});
            },
            "threads"_a, "isa"_a = "", "cpus"_a = nb::tuple(), "nodes"_a = nb::tuple())
        .def_prop_rw(
            "row_block_bytes", [](const Device& device) { return device.row_block_bytes; },
            [](Device& device, size_t bytes) { device.row_block_bytes = std::max<size_t>(bytes, 1); })
        .def_prop_ro("isa", [](const Device& device) { return device.kernels.isa; })
        .def_prop_ro("threads", [](const Device& device) { return device.pool.all_threads(); })
        .def("sample", sample)
        .def("log_normalizers", log_normalizers)
        .def("read_rate", read_rate)
        .def("multiply_rate", multiply_rate)
        .def("job_seconds", [](Device& device) { return device.pool.measure_job_cost().count(); })
        .def("simulate", [](Device& device, uint16_t threads,
                            double job_seconds) { device.pool.simulate(threads, Seconds(job_seconds)); })
        .def("repeat_simulation", [](Device& device) { device.pool.repeat_simulation(); })
        .def("now",
             [](const Device& device) { return Seconds(device.pool.now().time_since_epoch()).count(); })
        .def("measure", [](Device& device, const RawRows& raw, Dtype dtype, const Vector& gains) {
            const Energies energies = measure(device, rows_of(raw, dtype), span_of(gains));
            return std::pair(to_numpy(energies.rows, {energies.rows.size()}),
                             to_numpy(energies.columns, {energies.columns.size()}));
        });

    nb::class_<Matrix>(module, "Matrix")
        .def(nb::init<std::shared_ptr<Device>, Format, int, int, bool>())
        .def("__init__",
             [](Matrix* self, std::shared_ptr<Device> device, Format format, int outputs, int width,
                bool gated, int group, Dtype scale, const Order& order) {
                 new (self) Matrix(std::move(device), format, outputs, width, gated,
                                   {group, scale, {order.data(), order.data() + order.size()}});
             })
        .def(nb::init<std::vector<std::shared_ptr<Matrix>>, bool>())
        .def_prop_ro("format", &Matrix::format)
        .def_prop_ro("outputs", &Matrix::outputs)
        .def_prop_ro("width", &Matrix::width)
        .def_prop_ro("stored_bytes", &Matrix::stored_bytes)
        .def_prop_ro("bytes",
                     [](Matrix& matrix) {
                         return nb::ndarray<nb::numpy, uint8_t>(matrix.bytes().data(),
                                                                {matrix.bytes().size()});
                     })
        .def("pack",
             [](Matrix& matrix, const std::vector<RawRows>& parts, Dtype dtype, const Vector& gains) {
                 std::vector<Rows> rows;
                 for (const RawRows& part : parts) rows.push_back(rows_of(part, dtype));
                 const nb::gil_scoped_release released;
                 matrix.pack(rows, span_of(gains));
             })
        .def(
            "pack_coded",
            [](Matrix& matrix, const std::vector<RawRows>& parts, const OnRows& on_rows) {
                std::vector<CodedRows> rows;
                for (const RawRows& part : parts)
                    rows.push_back({part.data(), int(part.shape(0)), part.shape(1)});
                const nb::gil_scoped_release released;
                return matrix.pack(rows, on_rows);
            },
            "parts"_a, "on_rows"_a = nb::none());

    bind_program(module);
}
