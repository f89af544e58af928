// The Python face of a program and its ops.
#include "bindings.h"
#include "runtime/ops.h"
#include "runtime/program.h"

namespace tokenloom {
namespace {

using FloatMatrix = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using RopePositions =
    nb::ndarray<const int, nb::shape<-1, RopePosition::kAxes>, nb::c_contig, nb::device::cpu>;
using LowRankFields = std::tuple<int, int, FloatMatrix, FloatMatrix>;  // layer, first output, down, up
using Released = nb::call_guard<nb::gil_scoped_release>;

void add_pages(Batch& batch, const Span& span, const nb::list& pages) {
    const size_t count = ceil_div(span.start + span.rows, kPanel);
    if (count > pages.size()) throw std::out_of_range("a span outruns its pages");
    for (size_t index = 0; index < count; ++index) batch.pages.push_back(nb::cast<int>(pages[index]));
}

// Entries before the span's window are not even read.
void add_window_pages(Batch& batch, Span& span, const GroupSizes& sizes, const nb::list& pages) {
    const size_t first = size_t(sizes.first_seen_block(span)) * sizes.window_pages,
                 end = ceil_div(span.start + span.rows, kPanel) * sizes.window_pages;
    if (end > pages.size()) throw std::out_of_range("a span outruns its window's pages");
    span.first_window_page = batch.window_pages.size();
    batch.window_pages.resize(span.first_window_page + first, -1);
    for (size_t index = first; index < end; ++index)
        batch.window_pages.push_back(nb::cast<int>(pages[index]));
}

void add_groups(Batch& batch, Span& span, const GroupSizes& sizes, nb::handle groups) {
    using Snapshots = std::vector<std::pair<int, std::vector<int>>>;
    auto [window, state, snapshots, is_draft] =
        nb::cast<std::tuple<nb::list, std::vector<int>, Snapshots, bool>>(groups);
    if (sizes.window_pages) add_window_pages(batch, span, sizes, window);
    if (!sizes.state_pages) return;
    span.state = std::move(state);
    for (auto& [position, pages] : snapshots) span.snapshots.push_back({position, std::move(pages)});
    span.is_draft = is_draft;
}

CacheGroup group_named(const std::string& name) {
    if (name == "full") return CacheGroup::full;
    if (name == "window") return CacheGroup::window;
    if (name == "state") return CacheGroup::state;
    throw std::invalid_argument("there is no cache group named " + name);
}

void forward(Program& program, nb::sequence spans, std::vector<int> outputs) {
    Batch batch;
    batch.outputs = std::move(outputs);
    std::vector<FloatMatrix> held;
    std::vector<RopePositions> held_positions;
    for (const nb::handle item : spans) {
        const auto fields = nb::cast<nb::tuple>(item);
        if (fields.size() < 3) throw std::invalid_argument("a span needs tokens, a start and pages");
        const auto tokens = nb::cast<nb::list>(fields[0]);
        Span span{int(batch.tokens.size()), int(tokens.size()), nb::cast<int>(fields[1]),
                  int(batch.pages.size())};
        if (span.rows < 1 || span.start < 0 || span.start > INT_MAX - span.rows)
            throw std::out_of_range("a span is empty or has impossible positions");
        for (const nb::handle token : tokens) batch.tokens.push_back(nb::cast<int>(token));
        if (program.keeps_pages()) add_pages(batch, span, nb::cast<nb::list>(fields[2]));
        const auto given = [&](size_t field) {
            return field < fields.size() && !nb::handle(fields[field]).is_none();
        };
        if (given(3)) span.embeds = span_of(held.emplace_back(nb::cast<FloatMatrix>(fields[3])));
        if (given(4)) span.supplied = span_of(held.emplace_back(nb::cast<FloatMatrix>(fields[4])));
        if (given(5)) span.adapter = nb::cast<int64_t>(fields[5]);
        if (given(6)) span.second_segment = nb::cast<int>(fields[6]);
        if (const GroupSizes& sizes = program.group_sizes(); sizes.window_pages || sizes.state_pages) {
            if (!given(7))
                throw std::invalid_argument("a span needs its pages in the window and state groups");
            add_groups(batch, span, sizes, nb::object(fields[7]));
        }
        if (given(8)) {
            const RopePositions& positions = held_positions.emplace_back(nb::cast<RopePositions>(fields[8]));
            span.rope_positions = {positions.data(), positions.size()};
        }
        if (given(9)) span.rope_shift = nb::cast<int>(fields[9]);
        if (given(10)) span.mutual_rows = nb::cast<int>(fields[10]);
        if (span.rope_positions.size() > size_t(span.rows) * RopePosition::kAxes || span.mutual_rows < 0 ||
            span.mutual_rows > span.rows)
            throw std::invalid_argument("rope positions or mutual rows do not fit their span");
        batch.spans.push_back(std::move(span));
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
    program.final_rows(first, count);  // refuses a huge count before it takes memory
    std::vector<float> states(size_t(count) * program.hidden_size());
    {
        const nb::gil_scoped_release released;
        (program.*read)(first, count, states.data());
    }
    return to_numpy(std::move(states), {size_t(count), size_t(program.hidden_size())});
}

NumpyFloats retained(Program& program, const std::vector<int>& pages, int start, int count) {
    if (size_t(count) > pages.size() * kPanel) throw std::out_of_range("the positions outrun their pages");
    std::vector<float> rows(size_t(count) * program.retained_width());
    program.retained(pages, start, count, rows.data());
    return to_numpy(std::move(rows), {size_t(count), size_t(program.retained_width())});
}

auto read_pages(Program& program, const std::vector<int>& pages, const std::string& name) {
    const CacheGroup group = group_named(name);
    const size_t count = program.row_count(pages, group), bytes = program.row_bytes(group);
    std::vector<uint8_t> rows;
    {
        const nb::gil_scoped_release released;
        rows.resize(count * bytes);
        program.read_pages(pages, rows.data(), group);
    }
    return to_numpy(std::move(rows), {count, bytes});
}

void write_pages(Program& program, const std::vector<int>& pages, const RawRows& rows,
                 const std::string& name) {
    const CacheGroup group = group_named(name);
    if (rows.shape(0) != program.row_count(pages, group) || rows.shape(1) != program.row_bytes(group))
        throw std::invalid_argument("the rows do not have the size of the pages");
    const nb::gil_scoped_release released;
    program.write_pages(pages, rows.data(), group);
}

void add_adapter(Program& program, int64_t number, const std::vector<LowRankFields>& fields) {
    std::vector<LowRank> parts;
    for (const auto& [layer, first_output, down, up] : fields)
        parts.push_back(
            {layer, first_output, int(up.shape(0)), int(down.shape(0)), span_of(down), span_of(up)});
    const nb::gil_scoped_release released;
    program.add_adapter(number, parts);
}

// The arrays are views, which last only as long as the call.
void add_call(Program& program, std::string name, std::function<void(NumpyFloats, NumpyFloats)> function,
              Value input, Value output) {
    const auto call = [=](int rows, FloatRows from, FloatRows into) {
        const nb::gil_scoped_acquire acquired;
        const auto view = [&](FloatRows floats, Value value) {
            return NumpyFloats(floats.data, {size_t(rows), size_t(value.width)}, nb::capsule(floats.data),
                               {int64_t(floats.stride), 1});
        };
        function(view(from, input), view(into, output));
    };
    program.add(CallOp(std::move(name), call, input, output));
}

void bind_group(nb::module_& module) {
    using Memory = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
    const auto open = []<class Meeting>() {
        return [](Group* self, int shard, int size, const Memory& memory, Meeting meeting) {
            new (self) Group(shard, size, {memory.data(), memory.size()}, std::move(meeting));
        };
    };
    nb::class_<Group>(module, "Group")
        .def("__init__", open.operator()<double>(), nb::keep_alive<1, 4>())
        .def("__init__", open.operator()<Group::AllGather>(), nb::keep_alive<1, 4>());
    nb::class_<Split>(module, "Split").def(nb::init<std::shared_ptr<Group>, const std::vector<int>&>());
}

void bind_ops(nb::module_& module) {
    using namespace nb::literals;
    nb::enum_<Activation>(module, "Activation")
        .value("none", Activation::none)
        .value("silu", Activation::silu)
        .value("gelu", Activation::gelu)
        .value("gelu_tanh", Activation::gelu_tanh)
        .value("relu", Activation::relu)
        .value("tanh", Activation::tanh)
        .value("sigmoid", Activation::sigmoid);
    nb::enum_<LookupBy>(module, "LookupBy")
        .value("token", LookupBy::token)
        .value("position", LookupBy::position)
        .value("segment", LookupBy::segment)
        .value("id", LookupBy::id);

    nb::class_<RowNorm>(module, "RowNorm")
        .def(
            "__init__",
            [](RowNorm* self, const Vector& gains, std::optional<float> epsilon, bool centered,
               std::optional<Vector> shifts) {
                new (self) RowNorm(span_of(gains), epsilon, centered,
                                   shifts ? span_of(*shifts) : std::span<const float>{});
            },
            "gains"_a, "epsilon"_a = nb::none(), "centered"_a = false, "shifts"_a = nb::none());
    nb::class_<Table>(module, "Table")
        .def(
            "__init__",
            [](Table* self, std::shared_ptr<Device> device, const RawRows& raw, Dtype dtype,
               const OnRows& on_rows) { new (self) Table(std::move(device), rows_of(raw, dtype), on_rows); },
            "device"_a, "rows"_a, "dtype"_a, "on_rows"_a = nb::none());
    nb::class_<Lookup>(module, "Lookup")
        .def(
            "__init__",
            [](Lookup* self, Lookup::Source source, const Vector& gains, LookupBy by,
               std::optional<Split> split, bool adds) {
                new (self) Lookup(std::move(source), span_of(gains), by, std::move(split), adds);
            },
            "source"_a, "gains"_a, "by"_a, "split"_a = nb::none(), "adds"_a = true);
    nb::class_<ClampedGate>(module, "ClampedGate").def(nb::init<float, float>());
    nb::class_<Linear>(module, "Linear")
        .def("__init__", [](Linear* self, std::shared_ptr<Matrix> matrix, const RowNorm& norm,
                            const Vector& bias, bool adds, std::variant<ClampedGate, Activation> activation) {
            const auto* const clamped = std::get_if<ClampedGate>(&activation);
            if (clamped)
                new (self) Linear(std::move(matrix), norm, span_of(bias), adds, Activation::none, *clamped);
            else
                new (self)
                    Linear(std::move(matrix), norm, span_of(bias), adds, std::get<Activation>(activation));
        });
    nb::class_<Scoring>(module, "Scoring")
        .def(nb::init<bool, std::vector<float>, float, std::vector<float>>());
    nb::class_<Mixture>(module, "Mixture")
        .def(nb::init<Linear, std::vector<Linear>, std::vector<Linear>, int, bool, std::optional<Split>,
                      std::optional<Split>, Scoring>(),
             "router"_a, "ups"_a, "downs"_a, "chosen"_a, "renormalize"_a, "up_split"_a = nb::none(),
             "down_split"_a = nb::none(), "scoring"_a = Scoring{});
    nb::class_<Convolution>(module, "Convolution")
        .def("__init__",
             [](Convolution* self, const FloatMatrix& taps, const Vector& bias, Activation activation) {
                 new (self) Convolution(int(taps.shape(0)), span_of(taps), span_of(bias), activation);
             })
        .def_static("pieces", &Convolution::pieces);
    nb::class_<DeltaRule>(module, "DeltaRule")
        .def("__init__",
             [](DeltaRule* self, int key_heads, int key_dim, int value_dim, std::vector<int> key_head_of,
                const Vector& rates, const Vector& biases) {
                 new (self) DeltaRule({key_heads, key_dim, value_dim, std::move(key_head_of)}, span_of(rates),
                                      span_of(biases));
             })
        .def_static("pieces", &DeltaRule::pieces);
    nb::class_<Rotary>(module, "Rotary").def(nb::init<std::vector<float>, double, std::vector<int>>());
    nb::class_<Indexer>(module, "Indexer")
        .def(nb::init<int, int, int, int, Rotary>())
        .def_static("page_bytes", &Indexer::page_bytes);
    nb::class_<LayerHeads>(module, "LayerHeads")
        .def(
            "__init__",
            [](LayerHeads* self, int queries, int keys, int dim, Rotary rotary, std::optional<double> scale,
               std::optional<int> window, std::optional<RowNorm> query_norm, std::optional<RowNorm> key_norm,
               std::vector<float> distance_bias, std::optional<int> reads_layer, std::vector<float> sinks,
               const std::string& stored_in, bool mutual, KvFormat kv_format) {
                new (self) LayerHeads{queries,
                                      keys,
                                      dim,
                                      std::move(rotary),
                                      scale,
                                      window,
                                      query_norm,
                                      key_norm,
                                      std::move(distance_bias),
                                      reads_layer,
                                      std::move(sinks),
                                      group_named(stored_in),
                                      mutual,
                                      kv_format};
            },
            "queries"_a, "keys"_a, "dim"_a, "rotary"_a, "scale"_a.none(), "window"_a.none(),
            "query_norm"_a.none(), "key_norm"_a.none(), "distance_bias"_a, "reads_layer"_a.none(),
            "sinks"_a = std::vector<float>(), "stored_in"_a = "full", "mutual"_a = false,
            "kv_format"_a = KvFormat::bf16);
    nb::class_<Value>(module, "Value").def("columns", &Value::columns);
}

// A method of Program that takes what the op's constructor takes.
template <class Kind, class... Arguments>
void add(Program& program, Arguments... arguments) {
    program.add(Kind(std::move(arguments)...));
}

}  // namespace

void bind_program(nb::module_& module) {
    using namespace nb::literals;
    bind_group(module);
    bind_ops(module);
    module.def("pages_holding", pages_holding);
    nb::class_<Program>(module, "Program")
        .def(nb::init<std::shared_ptr<Device>>())
        .def("add_slot", &Program::add_slot)
        .def("add_lookup", add<LookupOp, Lookup, Value>)
        .def("add_supplied", add<SuppliedOp, Value, bool>, "output"_a, "optional"_a = false)
        .def("add_token_ids", add<TokenIdsOp, int, Value>)
        .def("add_call", add_call)
        .def("add_copy", add<CopyOp, RowNorm, Value, Value, bool>)
        .def("add_linear", add<LinearOp, std::string, Linear, Value, Value>)
        .def("add_mixture", add<MixtureOp, std::string, Mixture, Value, Value, bool, std::optional<Value>>,
             "name"_a, "mixture"_a, "input"_a, "output"_a, "adds"_a = true, "routed"_a = nb::none())
        .def("add_activate", add<ActivateOp, Activation, float, Value, Value>)
        .def("add_multiply", add<MultiplyOp, std::optional<RowNorm>, Value, Activation, Value, Value, bool>,
             "norm"_a.none(), "input"_a, "activation"_a, "factors"_a, "output"_a, "adds"_a)
        .def("add_scale_by_position", add<ScaleByPositionOp, int, double, Value, Value>)
        .def("add_clamp", add<ClampOp, float, float, Value, Value>)
        .def("add_similarity", add<SimilarityOp, Value, Value, Value>)
        .def("add_select", add<SelectOp, Indexer, Value, Value>)
        .def("add_rotate", add<RotateOp, int, Rotary, Value, Value>)
        .def("add_convolution", add<ConvolutionOp, Convolution, Value, Value>)
        .def("add_delta_rule", add<DeltaRuleOp, DeltaRule, Value, Value, Value, Value, Value, Value>)
        .def("add_attention", add<AttentionOp, int, Value, std::optional<Value>, std::optional<Value>, Value>,
             "layer"_a, "queries"_a, "keys"_a.none(), "values"_a.none(), "output"_a)
        .def("add_retain", add<RetainOp, Value>)
        .def("add_gather", add<GatherOp, Split, Value, Value, bool>)
        .def("set_groups",
             [](Program& program, size_t page_bytes, int window, int window_pages, int state_pages,
                int pages) { program.set_groups({page_bytes, window, window_pages, state_pages}, pages); })
        .def("bound_logits", &Program::bound_logits, "scale"_a, "cap"_a.none())
        .def("set_attention", &Program::set_attention)
        .def("set_head", &Program::set_head, "head"_a.none(), "input"_a, "norm"_a, "split"_a = nb::none())
        .def("add_adapter", add_adapter)
        .def("remove_adapter", &Program::remove_adapter)
        .def("forward", forward)
        .def("accept", &Program::accept, Released())
        .def("logits", logits, nb::rv_policy::reference)
        .def("hidden_states", final_states<&Program::hidden_states>)
        .def("raw_states", final_states<&Program::raw_states>)
        .def("retained", retained)
        .def("copy_page", &Program::copy_page, Released())
        .def("read_pages", read_pages, "pages"_a, "group"_a = "full")
        .def("write_pages", write_pages, "pages"_a, "rows"_a, "group"_a = "full")
        .def("release", &Program::release, Released())
        .def("take_timings", [](Program& program) { return program.stopwatch().take(); })
        .def("stop_timings", [](Program& program) { program.stopwatch().stop(); });
}

}  // namespace tokenloom
