#include "ops/linear.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace tokenloom {
namespace {

constexpr int kLocatedAhead = 4;   // panels
constexpr int kFinishedRows = 16;  // in a task: few enough streams for the hardware to prefetch

// An adapter's weights cannot be fetched before the entries that say where they are, so those go first.
// GCC deletes a call that only prefetches, unless it is inlined first.
[[gnu::always_inline]] inline void fetch_expansions(const Deltas& deltas, int panel, int panels) {
    if (panel >= panels) return;
    for (const Expansion* const up : deltas.ups) __builtin_prefetch(up + 2 * panel);
}

// An odd number of lines, to use every cache set.
size_t line_stride(const Matrix& matrix, int rows) {
    return round_up(size_t(rows) * matrix.input_chunk_bytes(), kLine) | kLine;
}

// Each section's outputs start at a whole panel. A lane of padding takes any column.
std::vector<int> section_columns(const Matrix& matrix) {
    std::vector<int> by_output, by_lane;
    for (int index = 0, first = 0; index < matrix.sections();
         first += matrix.section(index++).panels() * kPanel) {
        for (int output = 0; output < matrix.section(index).outputs(); ++output)
            by_output.push_back(first + output);
    }
    for (int index = 0; index < matrix.panels() * kPanel; ++index)
        by_lane.push_back(by_output[std::max(0, matrix.output_at(index / kPanel, index % kPanel))]);
    return by_lane;
}

bool sections_are_whole_panels(const Matrix& matrix) {
    for (int index = 0; index + 1 < matrix.sections(); ++index)
        if (matrix.section(index).outputs() % kPanel) return false;
    return !matrix.gated();
}

}  // namespace

void PreparedRows::reserve(size_t line_bytes, size_t row_count) {
    lines.reserve(line_bytes);
    scales.reserve(row_count * 4);
    sums.reserve(row_count * 4);
}

FloatRows PreparedRows::reserve_section_outputs(size_t row_count, int panels) {
    const size_t stride = row_stride(panels * kPanel);
    section_outputs.reserve(row_count * stride * 4);
    return {section_outputs.data<float>(), stride};
}

void PreparedRows::release() {
    for (Buffer* buffer : {&lines, &scales, &sums, &section_outputs}) buffer->release();
}

Linear::Linear(std::shared_ptr<Matrix> matrix, RowNorm norm, std::span<const float> bias, bool adds,
               Activation activation, std::optional<ClampedGate> clamped)
    : matrix_(std::move(matrix)),
      norm_(std::move(norm)),
      epilogue_(matrix_->gated() ? Epilogue::gate
                : adds           ? Epilogue::add
                                 : Epilogue::store),
      activation_(activation),
      clamped_(clamped) {
    if (clamped && (!matrix_->gated() || activation != Activation::none))
        throw std::invalid_argument("only a gated layer with no activation can be clamped");
    if (norm_.width() != matrix_->width())
        throw std::invalid_argument("a norm does not have its matrix's width");
    if (adds && matrix_->gated()) throw std::invalid_argument("a gated layer cannot add onto its output");
    for (int index = 0; index < matrix_->sections(); ++index)
        stored_panels_ += matrix_->section(index).panels();
    if (matrix_->joined() && !sections_are_whole_panels(*matrix_)) columns_ = section_columns(*matrix_);
    if (bias.empty()) return;
    if (bias.size() != size_t(matrix_->outputs()))
        throw std::invalid_argument("a bias does not have its matrix's length");
    for (int index = 0; index < matrix_->panels() * kPanel; ++index) {
        const int output = matrix_->output_at(index / kPanel, index % kPanel);
        bias_.push_back(output < 0 ? 0 : bias[output]);
    }
}

size_t Linear::line_bytes(int rows) const {
    size_t total = 0;
    for (int index = 0; index < matrix_->sections(); ++index)
        total += line_stride(matrix_->section(index), rows) * matrix_->section(index).chunks();
    return total;
}

Activations Linear::section_input(int section, const PreparedRows::View& view, int first) const {
    uint8_t* lines = view.lines;
    for (int index = 0; index < section; ++index)
        lines += line_stride(matrix_->section(index), view.rows) * matrix_->section(index).chunks();
    const Matrix& matrix = matrix_->section(section);
    return {lines + size_t(first) * matrix.input_chunk_bytes(), line_stride(matrix, view.rows),
            view.scales + first, view.sums + first};
}

void Linear::prepare_row(Device& device, const float* row, const PreparedRows::View& into, int index,
                         uint8_t* bf16_copy, uint8_t* scratch) const {
    for (int section = 0; section < matrix_->sections(); ++section, bf16_copy = nullptr) {
        const Matrix& matrix = matrix_->section(section);
        const Preparation how = norm_.preparation(arithmetic_of(matrix.format()));
        const Activations lines = section_input(section, into, 0);
        if (is_block_scaled(matrix.format()))
            device.kernels.prepare_blocks(how, matrix.format(), matrix.order(), row, lines, index, bf16_copy,
                                          scratch);
        else device.kernels.prepare(how, row, lines, index, bf16_copy, scratch);
    }
}

bool Linear::prepares_like(const Linear& other) const {
    if (norm_ != other.norm_ || matrix_->sections() != other.matrix_->sections()) return false;
    for (int index = 0; index < matrix_->sections(); ++index) {
        const Matrix &ours = matrix_->section(index), &theirs = other.matrix_->section(index);
        if (ours.format() != theirs.format() || ours.order() || theirs.order()) return false;
    }
    return true;
}

void Linear::copy_row(const PreparedRows::View& from, int source, const PreparedRows::View& into,
                      int target) const {
    for (int section = 0; section < matrix_->sections(); ++section) {
        const Matrix& matrix = matrix_->section(section);
        const Activations row = section_input(section, from, source),
                          copy = section_input(section, into, target);
        for (int chunk = 0, chunks = matrix.chunks(); chunk < chunks; ++chunk)
            std::memcpy(copy.lines + chunk * copy.stride, row.lines + chunk * row.stride,
                        matrix.input_chunk_bytes());
    }
    into.scales[target] = from.scales[source];
    into.sums[target] = from.sums[source];
}

void Linear::prepare(Device& device, FloatRows input, int rows, PreparedRows& prepared, Deltas deltas) const {
    prepared.reserve(line_bytes(rows), rows);
    prepared.view = {prepared.lines.data(), prepared.scales.data<float>(), prepared.sums.data<int32_t>(),
                     rows};

    if (deltas.rows) return prepare_with_deltas(device, input, prepared, deltas);
    const int parts = row_parts(device, rows);
    const auto work = [&](int task, int thread) {
        const int row = task / parts;
        if (parts == 1)
            prepare_row(device, input.row(row), prepared.view, row, nullptr, device.scratch(thread));
        else
            prepare_part(device, input.row(row), prepared.view, row, task % parts, parts,
                         device.scratch(thread));
    };
    device.pool.run(rows * parts, work, weights());
}

// With no norm, the stretches of a block-scaled input do not depend on each other, so idle threads share a
// row.
int Linear::row_parts(const Device& device, int rows) const {
    constexpr int kLeastStretches = 4;  // fewer take less time than handing them over
    const Preparation how = norm_.preparation();
    if (matrix_->joined() || !is_block_scaled(matrix_->format()) || matrix_->order() || how.normalize ||
        how.center)
        return 1;
    return std::max(1, std::min(device.pool.threads() / rows, matrix_->chunks() / kLeastStretches));
}

void Linear::prepare_part(Device& device, const float* row, const PreparedRows::View& into, int index,
                          int part, int parts, uint8_t* scratch) const {
    const int stretch = matrix_->chunks() * part / parts, first = stretch * kStretch;
    Preparation how = norm_.preparation(arithmetic_of(matrix_->format()));
    how.width = std::min(how.width, matrix_->chunks() * (part + 1) / parts * kStretch) - first;
    how.gains += first;
    if (how.shifts) how.shifts += first;
    Activations lines = section_input(0, into, 0);
    lines.lines += stretch * lines.stride;
    device.kernels.prepare_blocks(how, matrix_->format(), nullptr, row + first, lines, index, nullptr,
                                  scratch);
}

// A task takes a few neighbours in the adapters' order, unless that would leave a thread with nothing.
void Linear::prepare_with_deltas(Device& device, FloatRows input, const PreparedRows& prepared,
                                 Deltas deltas) const {
    const int rows = prepared.view.rows, each = rows >= kShrunkRows * device.pool.threads() ? kShrunkRows : 1;
    const size_t copy_bytes = round_up(input_width(), kInputMultiple) * 2;
    const auto work = [&](int task, int thread) {
        uint8_t *const scratch = device.scratch(thread), *const copies =
                                                             scratch + row_scratch_bytes(input_width());
        const int panels = matrix_->panels(), first = device.pool.first_task(thread, panels);
        for (int ahead = 0; ahead < kLocatedAhead; ++ahead) fetch_expansions(deltas, first + ahead, panels);
        const RowDelta* adapted[kShrunkRows];
        int count = 0;
        for (int index = task * each; index < std::min(rows, (task + 1) * each); ++index) {
            const int row = deltas.order[index];
            uint8_t* const copy = deltas.rows[row].ranks ? copies + count * copy_bytes : nullptr;
            prepare_row(device, input.row(row), prepared.view, row, copy, scratch);
            if (copy) adapted[count++] = deltas.rows + row;
        }
        device.kernels.shrink(adapted, count, copies, int(copy_bytes / kLine));
    };
    device.pool.run(int(ceil_div(rows, each)), work, weights());
}

// Every panel passes over a block of rows, so a block should stay in the second-level cache. Where that takes
// few more blocks, each thread gets its own: the rows that it prepared, and will prepare next. Otherwise a
// block is added only if evening out the threads' shares gains more than decoding every panel again costs.
int Linear::row_blocks(const Device& device, int rows) const {
    constexpr int kLeastRows = 48;     // below this, reading a panel again costs more than the cache saves
    constexpr int kDecodingRows = 12;  // that could be multiplied while a panel is read and decoded
    const Matrix& first = matrix_->section(0);
    const int threads = device.pool.threads(), most = std::max(1, rows / kLeastRows);
    const size_t bytes = size_t(rows) * first.input_chunk_bytes() * first.chunks();
    const int for_cache = std::min(int(ceil_div(bytes, device.row_block_bytes)), most);
    if (const int own = int(round_up(for_cache, threads)); own <= std::min(most, 2 * for_cache)) return own;

    const auto time = [&](int blocks) {
        return ceil_div(size_t(blocks) * stored_panels_, threads) * (ceil_div(rows, blocks) + kDecodingRows);
    };
    int best = for_cache;
    for (int blocks = best + 1; blocks <= std::min(rows / 8, for_cache + threads); ++blocks)
        if (time(blocks) < time(best)) best = blocks;
    return best;
}

Linear::Place Linear::locate(int stored_panel) const {
    Place place{0, stored_panel};
    while (matrix_->joined() && place.panel >= matrix_->section(place.section).panels())
        place.panel -= matrix_->section(place.section++).panels();
    return place;
}

std::span<const uint8_t> Linear::stored_panel(int panel) const {
    const Place place = locate(panel);
    const Matrix& matrix = matrix_->section(place.section);
    return matrix.bytes().subspan(place.panel * matrix.panel_bytes(), matrix.panel_bytes());
}

void Linear::set_epilogue(Product& product, int panel, FloatRows output) const {
    product.bias = bias_.empty() ? nullptr : &bias_[size_t(panel) * kPanel];
    product.panel_index = panel;
    product.epilogue = epilogue_;
    product.activation = activation_;
    product.clamped = clamped_ ? &*clamped_ : nullptr;
    product.output = output.data + panel * (matrix_->gated() ? kPanel / 2 : kPanel);
    product.output_stride = output.stride;
}

Product Linear::product(int stored_panel, const PreparedRows::View& input, int first, int end,
                        FloatRows output) const {
    const Place place = locate(stored_panel);
    const Matrix& matrix = matrix_->section(place.section);
    Product product{matrix.format(),
                    matrix.panel(place.panel),
                    matrix.chunks(),
                    section_input(place.section, input, first),
                    end - first,
                    nullptr,
                    nullptr,
                    stored_panel,
                    Epilogue::store,
                    Activation::none,
                    nullptr,
                    output.stride,
                    {}};
    if (needs_finishing()) product.output = output.row(first) + stored_panel * kPanel;
    else set_epilogue(product, stored_panel, output.from(first));
    return product;
}

void Linear::finish(Device& device, int panel, FloatRows sums, int rows, FloatRows output,
                    const RowDelta* deltas) const {
    constexpr int kRowsAtOnce = 16, kHalf = kPanel / 2;
    Product product{};
    set_epilogue(product, panel, output);
    product.deltas = deltas;
    for (int first = 0; first < rows; first += kRowsAtOnce) {
        const int count = std::min(kRowsAtOnce, rows - first);
        alignas(kLine) float values[kRowsAtOnce][kPanel];
        for (int lane = 0; lane < kPanel; lane += kHalf) {
            const int* const columns = &columns_[size_t(panel) * kPanel + lane];
            const bool adjacent = columns[kHalf - 1] - columns[0] == kHalf - 1;
            for (int row = 0; row < count; ++row) {
                const float* const source = sums.row(first + row);
                if (adjacent) std::memcpy(values[row] + lane, source + columns[0], kHalf * 4);
                for (int i = 0; !adjacent && i < kHalf; ++i) values[row][lane + i] = source[columns[i]];
            }
        }
        device.kernels.finish(product, first, count, &values[0][0]);
    }
}

void Linear::multiply(Device& device, PreparedRows& prepared, FloatRows output, Upcoming upcoming,
                      Deltas deltas) const {
    if (!needs_finishing()) return multiply_stored(device, prepared.view, output, upcoming, deltas);
    const int rows = prepared.view.rows;
    const FloatRows sums = prepared.reserve_section_outputs(rows, stored_panels_);
    multiply_stored(device, prepared.view, sums, upcoming, {});
    const int panels = matrix_->panels(), blocks = int(ceil_div(rows, kFinishedRows));
    const auto work = [&](int task, int) {
        const int first = task / panels * kFinishedRows;
        finish(device, task % panels, sums.from(first), std::min(kFinishedRows, rows - first),
               output.from(first), deltas.rows ? deltas.rows + first : nullptr);
    };
    device.pool.run(blocks * panels, work, upcoming);
}

void Linear::multiply_stored(Device& device, const PreparedRows::View& input, FloatRows output,
                             Upcoming upcoming, Deltas deltas) const {
    const Pool& pool = device.pool;
    const int panels = stored_panels_, blocks = row_blocks(device, input.rows), tasks = blocks * panels;
    const auto work = [&](int task, int thread) {
        const int panel = task % panels, block = task / panels;
        const int first = int(int64_t{input.rows} * block / blocks),
                  end = int(int64_t{input.rows} * (block + 1) / blocks);

        // Fetch the panel that this thread will most likely take next, here or in the next layer.
        const bool more_here =
            task >= pool.first_task(thread, tasks) && task + 1 < pool.first_task(thread + 1, tasks);
        const std::span<const uint8_t> next =
            more_here
                ? stored_panel((panel + 1) % panels)
                : std::span(upcoming.data + upcoming.task_bytes * pool.first_task(thread, upcoming.tasks),
                            upcoming.task_bytes);
        const uint8_t* const next_panel = next.data();

        Product piece = product(panel, input, first, end, output);
        piece.ahead = {&next_panel, 1, std::min(next.size(), stored_panel(panel).size())};
        if (deltas.rows) piece.deltas = deltas.rows + first;
        fetch_expansions(deltas, panel + kLocatedAhead, panels);
        // The adapters' share of the panel arrives while the first tile is multiplied.
        for (const Expansion* const up : deltas.ups) {
            const Expansion &low = up[2 * panel], &high = up[2 * panel + 1];
            for (int line = 0; line < (low.ranks + high.ranks) / 2; ++line)
                __builtin_prefetch(low.lines + line * kLine, 0, 2);
        }
        run_product(device, piece, thread);
    };
    device.pool.run(tasks, work, upcoming);
}

}  // namespace tokenloom
